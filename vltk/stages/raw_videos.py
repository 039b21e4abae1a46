"""A user's own videos as one shard of a dataset, checked and converted as `fetch` would."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vltk.download.policy import Body
from vltk.errors import VltkError
from vltk.media.subtitles import BadSubtitles, read_subtitles
from vltk.sources.source import Request, Row
from vltk.sources.subtitles import subtitles_beside
from vltk.stages.fetch.examples import Tables
from vltk.stages.fetch.records import key_of
from vltk.stages.fetch.shards import BLOCK
from vltk.stages.fetch.videos import VideoRecorder
from vltk.store.artifact import Artifact
from vltk.store.members import Blocks
from vltk.store.shards import MEMBERS, SUCCESS


def store_videos(paths: Sequence[Path], dataset: Artifact, options: Mapping[str, Any]) -> None:
    """`options` are those of `fetch`. A video that cannot be read is an error."""
    recorder = VideoRecorder(image_size=options.get("image_size"), fps=options.get("fps"))
    files = (str(one) for folder in {path.parent for path in paths} for one in folder.iterdir())
    beside = subtitles_beside(files, Request(subtitles=options.get("subtitles")))
    tables, member = Tables(recorder, {}), MEMBERS["video"]
    with dataset.shards[0].writer(recorder.schema, [member]) as writer:
        for number, path in enumerate(paths):
            key, row = key_of(number), Row(str(path))
            said = _checked_subtitles(Path(beside[str(path)])) if str(path) in beside else b""
            for file, outcome in recorder.prepare_all(
                [row], Body(b"", None, path.open("rb"), said), dataset.path
            ):
                if outcome["status"] != SUCCESS or not isinstance(file, Path):
                    raise VltkError(
                        f"{path} cannot be read as a video ({outcome['error_message']}): leave it out."
                    )
                with file.open("rb") as opened:
                    blocks = Blocks(file.stat().st_size, iter(partial(opened.read, BLOCK), b""))
                    writer.add(recorder.record(key, row, "", outcome), {member: blocks})
                tables.add(key, row, "", outcome)
        writer.tables = tables.parts()


def _checked_subtitles(file: Path) -> bytes:
    try:
        read_subtitles(data := file.read_bytes())
    except BadSubtitles as error:
        cause = str(error).partition(":")[0]  # its cure is an option of `fetch`
        raise VltkError(
            f"The subtitles {file} cannot be read ({cause}): save them as UTF-8 text, or move them away."
        ) from None
    return data
