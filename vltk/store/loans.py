"""Tars that an artifact reads but does not own, and how it knows that they are as they were."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from vltk.store.paths import is_remote
from vltk.store.remote.service import Entry, together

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
    return _stamp(tar, found.st_size, found.version if isinstance(found, Entry) else found.st_mtime_ns)


def survey_tars(tars: Iterable[Path]) -> None:
    """Stamp those that lie on a store all at once, so that asking about each takes no round trip."""
    remote = set(filter(is_remote, tars))
    together(lambda folder: list(folder.glob("*")), {tar.parent for tar in remote})
    together(stamp_of, (tar for tar in remote if tar.suffix == ".tar"))


@lru_cache(maxsize=65_536)  # many shards borrow from the same few tars
def _stamp(tar: Path, size: int, version: int | str) -> str:
    with tar.open("rb") as file:
        head = file.read(STAMPED_BYTES)
        file.seek(max(size - STAMPED_BYTES, 0))
        return f"{size}:{hashlib.sha256(head + file.read()).hexdigest()[:16]}"
