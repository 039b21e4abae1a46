"""Videos that are given out as folders of numbered JPEG frames."""

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

from vltk.sources.catalogue.holdings import Entry
from vltk.sources.downloads import Place
from vltk.sources.source import Unreadable

FRAME = re.compile(r"(.+)/(\d+)\.jpg")
PREFIX, ENDING = "frames:", ".mp4"


@dataclass(frozen=True)
class FrameFolders:
    """A place with a video for each such folder in another."""

    place: Place
    rate: int
    numbers: dict[str, tuple[int, int, int]]  # by video: its first frame, its last, and their digits

    def names(self) -> list[str]:
        return list(self.numbers)

    def size(self, name: str) -> int:
        return sum(map(self.place.size, self._frames(name)))

    def open(self, name: str) -> IO[bytes]:
        return io.BytesIO(self.read(name))

    def read(self, name: str) -> bytes:
        from vltk.media.joining import join_frames  # PyAV is slow to import

        try:
            return join_frames(map(self.place.read, self._frames(name)), self.rate)
        except (KeyError, OSError) as error:
            raise Unreadable(f"a frame is missing or damaged ({error})") from error

    def _frames(self, name: str) -> list[str]:
        first, last, digits = self.numbers[name]
        return [f"{name.removesuffix(ENDING)}/{number:0{digits}d}.jpg" for number in range(first, last + 1)]


def frame_folders(entries: Iterable[Entry], rate: int) -> dict[str, Place]:
    """By a prefix of their own."""
    places: dict[str, FrameFolders] = {}
    for entry in entries:
        if found := FRAME.fullmatch(entry.name):
            prefix = PREFIX + (entry.prefix or "/")
            name = found[1] + ENDING
            number = int(found[2])
            digits = len(found[2])
            numbers = places.setdefault(prefix, FrameFolders(entry.place, rate, {})).numbers
            first, last, fewest = numbers.get(name, (number, number, digits))
            numbers[name] = min(first, number), max(last, number), min(fewest, digits)
    return dict(places)
