"""Tars that an artifact reads but does not own, and how it knows that they are as they were."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

STAMPED_BYTES = 16_384


class Loan(NamedTuple):
    stamp: str  # compared before any reading
    sha256: str  # compared by `verify`


def stamp_of(tar: Path) -> str | None:
    """A hash of the file's length and its two ends. Unlike its time, that survives a copy."""
    try:
        found = tar.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _stamp(tar, found.st_size, found.st_mtime_ns)


@lru_cache(maxsize=4096)  # many shards borrow from the same few tars
def _stamp(tar: Path, size: int, changed_ns: int) -> str:
    with tar.open("rb") as file:
        head = file.read(STAMPED_BYTES)
        file.seek(max(size - STAMPED_BYTES, 0))
        return f"{size}:{hashlib.sha256(head + file.read()).hexdigest()[:16]}"
