"""What is particular to videos in a fetch: checking them, cutting clips and aligning subtitles."""

import io
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO, Any

import pyarrow as pa

from vltk.download.policy import Body, Failed
from vltk.media.containers import BadVideo
from vltk.media.cutting import cut_video
from vltk.media.isolation import IsolatedVideo, call_isolated
from vltk.media.subtitles import BadSubtitles, Cue, read_subtitles, within
from vltk.media.videos import Video, VideoInfo, check_video, probe_video
from vltk.sources.files import DAMAGED_MEMBER
from vltk.sources.source import Row
from vltk.stages.fetch.records import (
    INDEX,
    SOURCE_SHA256,
    VIDEO_INDEX,
    Outcome,
    Prepared,
    Recorder,
    failure,
    hash_of,
)
from vltk.store.shards import SUCCESS

WEB_BYTES = 3e6  # of a stock clip
# Rough, for estimates: on one core, and of H.264 as `cut_video` writes it.
BYTES_A_SECOND, PIXELS_A_SECOND, SECONDS_A_CUT, BYTES_A_PIXEL = 200e6, 25e6, 0.1, 0.012


@dataclass(frozen=True, kw_only=True)
class VideoRecorder(Recorder):
    noun = "videos"
    typical_seconds = 0.5
    columns = [*INDEX, *VIDEO_INDEX, (SOURCE_SHA256, pa.string())]  # noqa: RUF012
    rows_worth_a_process = 16
    most_shard_rows = 200

    # Caps: a video within them is stored as it came.
    image_size: int | None = None
    fps: float | None = None

    @property
    def extension(self) -> str:
        return "mp4"

    def identity(self) -> dict[str, Any]:
        caps = {"image_size": self.image_size, "fps": self.fps}
        return {"media": "video"} | {name: cap for name, cap in caps.items() if cap} | super().identity()

    def typical_bytes(self) -> float:
        return WEB_BYTES

    def measure(self, row: Row, received: Body) -> tuple[float, float] | None:
        """From the header, since one trial could take minutes."""
        try:
            with _on_disk(received, None) as path:
                call_isolated(probe_video, path)  # which may have to start a process
                started = time.perf_counter()
                info, size = call_isolated(probe_video, path), path.stat().st_size
        except (BadVideo, Failed):
            return None
        seconds = time.perf_counter() - started
        if not self._must_convert(row, info):
            return size, seconds + size / BYTES_A_SECOND
        start, end = row.span or (0, info.duration)
        pixels = info.width * info.height * info.rate * max(min(end, info.duration) - start, 0)
        scale = min((self.image_size or info.width) / min(info.width, info.height), 1)
        kept = scale**2 * min((self.fps or info.rate) / info.rate, 1)
        return pixels * kept * BYTES_A_PIXEL, SECONDS_A_CUT + pixels / PIXELS_A_SECOND

    def prepare_all(self, rows: Sequence[Row], received: Body | Failed, scratch: Path) -> Iterator[Prepared]:
        with ExitStack() as stack:
            known: Outcome = {}
            try:
                if isinstance(received, Failed):
                    raise received
                path = stack.enter_context(_on_disk(received, scratch))
                known = self.checked(
                    rows[0], Body(b"", received.final_url, stack.enter_context(path.open("rb")))
                )
                known[SOURCE_SHA256] = known["sha256"]
                if "status" not in known:
                    cues = read_subtitles(received.subtitles)
                    video = stack.enter_context(IsolatedVideo(path))
            except Failed as error:
                known = self.prepare(rows[0], error)[1]
            except (BadVideo, BadSubtitles) as error:
                known |= failure("failed_to_subsample", error.failure, str(error))
            for row in rows:
                if "status" in known:
                    yield None, known
                    continue
                with TemporaryDirectory(dir=scratch) as folder:
                    try:
                        file, outcome = self._converted(row, video, path, Path(folder, "clip"))
                    except BadVideo as error:
                        yield None, known | failure("failed_to_subsample", error.failure, str(error))
                        continue
                    said = [Cue(*cue) for cue in row.subtitles] or cues
                    aligned = within(said, outcome["start"], outcome["end"])
                    yield file, known | outcome | {"examples": [("subtitles", c._asdict()) for c in aligned]}

    def _converted(self, row: Row, video: IsolatedVideo, path: Path, target: Path) -> tuple[Path, Outcome]:
        original, start, end = video.info, 0.0, video.duration
        if self._must_convert(row, original):
            span = (row.span[0], row.span[1]) if row.span else None
            start, end, _ = video.call(cut_video, target, span, self.image_size, self.fps)
            path, stored = target, call_isolated(check_video, target)
        else:
            stored = video.call(Video.check)
        outcome = described(stored) | {"status": SUCCESS, "start": start, "end": end}
        outcome |= {"original_width": original.width, "original_height": original.height}
        if row.span:  # samples with one hash are taken for one sample
            with path.open("rb") as clip:
                outcome["sha256"] = hash_of(Body(b"", file=clip), "sha256")
        return path, outcome | {"extension": stored.extension}

    def _must_convert(self, row: Row, info: VideoInfo) -> bool:
        is_larger = self.image_size and min(info.width, info.height) > self.image_size
        return bool(row.span or is_larger or (self.fps and info.rate > self.fps * 1.001))

    def record(self, key: str, row: Row, split: str, outcome: Outcome) -> dict[str, Any]:
        return super().record(key, row, split, outcome | {"span": row.span and list(row.span)})


@dataclass(frozen=True, kw_only=True)
class ClipRecorder(VideoRecorder):
    noun = "clips"
    rows_worth_a_process = 4


def described(info: VideoInfo) -> Outcome:
    """As columns of the index."""
    names = ("width", "height", "duration", "has_sound")
    return {name: getattr(info, name) for name in names} | {"fps": info.rate}


@contextmanager
def _on_disk(received: Body, scratch: Path | None) -> Iterator[Path]:
    """ffmpeg needs a name, which a download or an archive's member does not have."""
    file: IO[bytes] = received.file or io.BytesIO(received.data)
    with file:
        if isinstance(getattr(file, "raw", None), io.FileIO) and isinstance(file.name, str):
            yield Path(file.name)
            return
        with NamedTemporaryFile(dir=scratch) as copy:
            try:
                shutil.copyfileobj(file, copy)
            except DAMAGED_MEMBER as error:
                raise Failed("unreadable", str(error)) from error
            copy.flush()
            file.close()
            yield Path(copy.name)
