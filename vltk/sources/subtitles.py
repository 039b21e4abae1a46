"""Giving rows the subtitles that lie beside their videos."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePosixPath

from vltk.media.cutting import SNAP_SECONDS
from vltk.media.subtitles import BadSubtitles, pair_subtitles, read_subtitles
from vltk.sources.source import NO_SUBTITLES, Cue, Request, Row, Unreadable


def subtitles_beside(names: Iterable[str], request: Request) -> dict[str, str]:
    """By the name of their video."""
    if request.subtitles == NO_SUBTITLES:
        return {}
    pairs = pair_subtitles(map(PurePosixPath, names), request.subtitles)
    return {str(video): str(subtitles) for video, subtitles in pairs.items()}


def with_subtitles(
    rows: Iterable[Row], files: dict[str, str], read: Callable[[str], bytes], request: Request
) -> Iterator[Row]:
    """Subtitles that cannot be read cost their video, which must not pass for one without speech."""
    encoding = request.subtitle_encoding or request.encoding
    cues_in = lru_cache(256)(lambda name: read_subtitles(read(name), encoding))
    for row in rows:
        if (name := files.get(row.location)) and not row.problem:
            try:
                row = row._replace(subtitles=near(cues_in(name), row.span))
            except (BadSubtitles, Unreadable) as error:
                row = row._replace(problem=(BadSubtitles.failure, f"{name}: {error}"))
        yield row


def near(cues: Sequence[Cue], span: tuple[float, float] | None) -> Sequence[Cue]:
    """Those that a clip may turn out to hold, once its bounds have moved to frames."""
    if not span:
        return cues
    return [cue for cue in cues if cue[1] >= span[0] and cue[0] <= span[1] + SNAP_SECONDS]
