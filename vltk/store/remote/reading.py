"""A store's file as one that can be read and sought in. Reading on makes it read further ahead."""

import io
import os
import threading
from collections import OrderedDict
from functools import cache
from itertools import count, islice, takewhile
from typing import Any

from vltk.store.remote import known, service

BLOCK_BYTES = 2**16
PIECE_BLOCKS = 32  # in one request, which is the most that a broken connection loses
MOST_BLOCKS = 8 * PIECE_BLOCKS  # in one go
KEPT_BLOCKS = 4 * MOST_BLOCKS

Key = tuple[str, str, int]  # a URL, its version and a block's number


@cache
def _kept(process: int) -> tuple[OrderedDict[Key, bytes], threading.Lock]:
    """Shared by all open files, since a tar is often opened anew for each of its members."""
    return OrderedDict(), threading.Lock()


class RangedFile(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self.name, self._entry, self._position = url, known.entry(url), 0
        self._blocks, self._lock = _kept(os.getpid())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._entry.st_size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        if self._position >= self._entry.st_size:
            return 0
        number, within = divmod(self._position, BLOCK_BYTES)
        block = self._blocks.get(self._key(number)) or self._fetch(number, within + len(target))
        part = memoryview(block)[within : within + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _key(self, number: int) -> Key:
        return self.name, self._entry.version, number

    def _fetch(self, first: int, wanted_bytes: int) -> bytes:
        """As many blocks as have just been read, so that a run of them doubles with each round trip."""
        behind = takewhile(lambda number: self._key(number) in self._blocks, count(first - 1, -1))
        blocks = max(len(list(islice(behind, MOST_BLOCKS))), -(-wanted_bytes // BLOCK_BYTES), 1)
        ahead = range(first + 1, first + min(blocks, MOST_BLOCKS))
        end = next((number for number in ahead if self._key(number) in self._blocks), ahead.stop)
        stop, piece = min(end * BLOCK_BYTES, self._entry.st_size), PIECE_BLOCKS * BLOCK_BYTES

        def fetch_piece(start: int) -> bytes:
            data = service.read(self.name, start, min(start + piece, stop))
            with self._lock:
                for at in range(0, len(data), BLOCK_BYTES):
                    self._blocks[self._key((start + at) // BLOCK_BYTES)] = data[at : at + BLOCK_BYTES]
                while len(self._blocks) > KEPT_BLOCKS:
                    self._blocks.popitem(last=False)
            return data[:BLOCK_BYTES]

        return service.together(fetch_piece, range(first * BLOCK_BYTES, stop, piece))[0]
