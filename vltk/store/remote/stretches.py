"""Reading shuffled samples from a store in few requests.

A batch's samples lie far apart, but training soon wants their neighbours too. So the whole stretch of tar
around a sample is fetched, and kept on the local disk. Where that turns out not to pay, because the order is
fully random or the room too small, only the bytes that are asked for are fetched.
"""

import math
import os
import shutil
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from tempfile import TemporaryFile, gettempdir

from vltk.errors import UsageError
from vltk.store.remote import known, service

STRETCH_BYTES, GAP_BYTES = 2**20, 2**16
ROOM_VARIABLE, USUAL_GB = "VLTK_READ_AHEAD_GB", 16
SHARE_OF_DISK = 0.25  # of what is free
ALLOWANCE = 1.25  # bytes that may be fetched ahead for each that is used, once the room has been filled

Range = tuple[str, int, int]  # a URL, an offset and a size
Stretch = tuple[str, int]  # a URL and a number
Part = tuple[memoryview, int]  # bytes to fill, and where they start in their file


def _room_bytes() -> float:
    try:
        return max(int(float(os.environ.get(ROOM_VARIABLE) or USUAL_GB) * 1e9), 0)
    except (ValueError, OverflowError):
        raise UsageError(f"{ROOM_VARIABLE} must be a number of gigabytes: correct it, or unset it.") from None


def _neighbours(parts: list[Part]) -> list[list[Part]]:
    """In groups that one request serves with little waste."""
    groups: list[list[Part]] = []
    reached = -math.inf
    for target, start in sorted(parts, key=lambda part: part[1]):
        if start - reached > GAP_BYTES:
            groups.append([])
        groups[-1].append((target, start))
        reached = max(reached, start + len(target))
    return groups


class Stretches:
    """For one process, and any number of its threads."""

    def __init__(self) -> None:
        free = shutil.disk_usage(gettempdir()).free
        self._room = self._credit = min(_room_bytes(), SHARE_OF_DISK * free)
        self._least_free = (1 - 2 * SHARE_OF_DISK) * free  # other ranks share the disk
        self._file, self._lock = TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        # Each one's slot in the file, and its length. The least recently used comes first.
        self._kept: OrderedDict[Stretch, tuple[int, int]] = OrderedDict()

    def read(self, ranges: Sequence[Range]) -> list[memoryview]:
        """Raises `EOFError`, with the URL, for a range that goes past the end of its file."""
        results = [memoryview(bytearray(size)) for _, _, size in ranges]
        wanted: dict[Stretch, list[Part]] = defaultdict(list)
        for (url, start, size), result in zip(ranges, results, strict=True):
            for number in range(start // STRETCH_BYTES, -(-(start + size) // STRETCH_BYTES)):
                first = max(start, number * STRETCH_BYTES)
                wanted[url, number].append(
                    (result[first - start : (number + 1) * STRETCH_BYTES - start], first)
                )
        with self._lock:
            self._credit = min(self._credit + ALLOWANCE * sum(map(len, results)), self._room)
            missing = [stretch for stretch, parts in wanted.items() if not self._copy(stretch, parts)]
            whole = set(missing[: int(self._credit // STRETCH_BYTES)])
            self._credit -= len(whole) * STRETCH_BYTES
        requests = [
            (stretch, parts, stretch in whole)
            for stretch in missing
            for parts in ([wanted[stretch]] if stretch in whole else _neighbours(wanted[stretch]))
        ]
        service.together(lambda request: self._fetch(*request), requests)
        return results

    def _copy(self, stretch: Stretch, parts: list[Part]) -> bool:
        if stretch not in self._kept:
            return False
        self._kept.move_to_end(stretch)
        slot, length = self._kept[stretch]
        for target, start in parts:
            if (within := start % STRETCH_BYTES) + len(target) > length:
                raise EOFError(stretch[0])
            os.preadv(self._file.fileno(), [target], slot * STRETCH_BYTES + within)
        return True

    def _fetch(self, stretch: Stretch, parts: list[Part], is_whole: bool) -> None:
        url, number = stretch
        first, stop = min(start for _, start in parts), max(start + len(target) for target, start in parts)
        if stop > (size := known.entry(url).st_size):
            raise EOFError(url)
        start = number * STRETCH_BYTES if is_whole else first
        data = memoryview(service.read(url, start, min(start + STRETCH_BYTES, size) if is_whole else stop))
        if start + len(data) < stop:
            raise EOFError(url)
        for target, offset in parts:
            target[:] = data[offset - start : offset - start + len(target)]
        if is_whole:
            self._keep(stretch, data)

    def _keep(self, stretch: Stretch, data: memoryview) -> None:
        with self._lock:
            if stretch in self._kept:  # another thread wanted it too
                return
            slot = len(self._kept)
            is_full = (slot + 1) * STRETCH_BYTES > self._room
            if slot and (is_full or shutil.disk_usage(gettempdir()).free < self._least_free):
                slot, _ = self._kept.popitem(last=False)[1]
            self._kept[stretch] = slot, os.pwrite(self._file.fileno(), data, slot * STRETCH_BYTES)
