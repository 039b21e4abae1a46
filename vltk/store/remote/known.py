"""What this process knows of a store's shards, which spares it many round trips for each.

Shards never change, so a listing speaks for those in it until their folder is listed again. About any other
file, and about a shard that was not there, the store itself is asked.
"""

import math
import os
import re
import threading
import time
from contextlib import suppress
from functools import cache
from tempfile import TemporaryFile

from vltk.store.remote import service
from vltk.store.remote.service import Entry

INDEX = re.compile(r"/\d{5,}\.parquet$")  # or a part of a table
TAR = ".tar"
UNLISTED_SECONDS = 10  # a worker, which lists nothing, opens one tar for sample after sample

_entries: dict[str, tuple[Entry, float]] = {}  # each with the time at which it expires
_surveys: dict[str, object] = {}  # by folder, the state in which it was last surveyed


class _Copies:
    """Indexes on the local disk, in a file with no name, so that a kill leaves nothing."""

    def __init__(self) -> None:
        self._file, self._lock = TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        self.places: dict[tuple[str, str], int] = {}  # by URL and version

    def read(self, url: str, entry: Entry) -> bytes:
        if (place := self.places.get((url, entry.version))) is not None:
            return os.pread(self._file.fileno(), entry.st_size, place)
        data = service.read_whole(url)
        with self._lock:
            place = self._file.tell()
            if self._file.write(data) == entry.st_size == len(data):
                self.places[url, entry.version] = place
        return data


@cache
def _copies(process: int) -> _Copies:
    return _Copies()


def entry(url: str) -> Entry:
    found, expiry = _entries.get(url, (None, 0))
    if found is None or time.monotonic() > expiry:
        found = service.entry(url)
        if url.endswith(TAR):
            _entries[url] = found, time.monotonic() + UNLISTED_SECONDS
    return found


def read_whole(url: str) -> bytes:
    return _copies(os.getpid()).read(url, entry(url)) if INDEX.search(url) else service.read_whole(url)


def listing(folder: str, deep: bool = False) -> dict[str, Entry]:
    found, inside = service.listing(folder, deep), f"{folder}/"
    for url in list(_entries):
        if url.startswith(inside) and (deep or "/" not in url[len(inside) :]):
            forget(url)
    for url, one in found.items():
        if url.endswith(TAR) or (deep and INDEX.search(url)):
            _entries[url] = one, math.inf
    return found


def survey(folder: str, state: object = None) -> None:
    """List an artifact and fetch its indexes, unless that was last done in this same `state` of it."""
    if state is not None and _surveys.get(folder) == state:
        return
    copies = _copies(os.getpid())
    found = listing(folder, deep=True)

    def fetch(url: str) -> None:
        with suppress(FileNotFoundError):  # its writer has deleted it since
            copies.read(url, found[url])

    wanted = [url for url in found if INDEX.search(url) and (url, found[url].version) not in copies.places]
    service.together(fetch, wanted)
    _surveys[folder] = state


def forget(url: str) -> None:
    _entries.pop(url, None)
    _surveys.pop(url, None)


def is_listed(url: str) -> bool:
    return url in _entries
