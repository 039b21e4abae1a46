"""A dataset's pictures and frames, made small enough for a page."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from vltk.media.failures import BadMedia
from vltk.media.images import decode_image, encode_jpeg
from vltk.progress import format_bytes
from vltk.reports.page import Box, Picture
from vltk.store.artifact import Artifact
from vltk.store.members import open_tar, place_columns, read_range
from vltk.store.shards import BORROWED, MEMBERS, Shard

SIDE, FRAME_SIDE = 400, 200  # the most pixels along the longer side
QUALITY = 78
LARGEST_FILE = 256 << 20  # a video is read through once, and one on a store is copied first
FRAMES = 4


@dataclass(frozen=True)
class Stored:
    """A sample, by its row of the index."""

    shard: Shard
    row: dict[str, Any]

    @classmethod
    def find(cls, dataset: Artifact, keys: Collection[str]) -> dict[str, Self]:
        """By key. Memory holds one shard's index."""
        found: dict[str, Self] = {}
        is_wanted = pc.field("key").isin(pa.array(set(keys), pa.string()))
        for shard in dataset.shards:
            if len(found) < len(set(keys)) and dataset.stored_in(shard, ["key"]).filter(is_wanted):
                rows = dataset.stored_in(shard, shard.columns()).filter(is_wanted).to_pylist()
                found |= {row["key"]: cls(shard, row) for row in rows}
        return found

    @property
    def is_video(self) -> bool:
        return self.row.get(place_columns(MEMBERS["video"])[0]) is not None

    def member(self, extension: str) -> bytes:
        with open_tar(self._tar()) as tar:
            return read_range(tar, *self._place(extension))

    def pixels(self, short_side: int = SIDE) -> np.ndarray:
        return decode_image(self.member(MEMBERS["image"]), short_side)

    def frames(self, times: Sequence[float] | np.ndarray) -> list[np.ndarray]:
        from vltk.media.containers import FileRange
        from vltk.media.isolation import IsolatedVideo
        from vltk.media.videos import Video

        with IsolatedVideo(FileRange(self._tar(), *self._place(MEMBERS["video"]))) as video:
            return [frame.pixels for frame in video.each(Video.frames, times, FRAME_SIDE)]

    def even_times(self, count: int = FRAMES) -> np.ndarray:
        return (np.arange(count) + 0.5) * self.row["duration"] / count

    def pictures(
        self, boxes: Sequence[Box] = (), times: Sequence[float] | np.ndarray | None = None
    ) -> list[Picture]:
        """Its picture with `boxes`, or else its frames. One that cannot be shown is a blank that says why."""
        try:
            if not self.is_video:
                return [picture_of(self.pixels(), boxes)]
            times = self.even_times() if times is None else times
            frames = zip(self.frames(times), times, strict=True)
            return [picture_of(one, label=f"{time:.1f} s", side=FRAME_SIDE) for one, time in frames]
        except BadMedia as error:
            return [picture_of(np.full((3, 4, 3), 128, np.uint8), label=f"Not shown: {error}")]

    def _tar(self) -> Path:
        self.shard.require_loans()
        return self.shard.tar_of(self.row.get(BORROWED))

    def _place(self, extension: str) -> tuple[int, int]:
        offset, size = (self.row[name] for name in place_columns(extension))
        if size > LARGEST_FILE:
            raise BadMedia("too_large", f"its file has {format_bytes(size)}")
        return offset, size


def picture_of(pixels: np.ndarray, boxes: Sequence[Box] = (), label: str = "", side: int = SIDE) -> Picture:
    (image := Image.fromarray(pixels)).thumbnail((side, side))
    is_enlarged = max(image.size) < side / 2  # by the page, which would show every flaw
    jpeg = encode_jpeg(np.asarray(image), *(("444", 95) if is_enlarged else ("420", QUALITY)))
    return Picture(jpeg, *image.size, boxes, label)
