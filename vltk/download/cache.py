"""The lists and archives of named datasets, downloaded once for all the datasets that use them."""

import gzip
import hashlib
import io
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from vltk.download.ranges import RangeFile, RemoteZip, ranged_size
from vltk.download.transfer import MEGABYTE, Transfer
from vltk.errors import VltkError
from vltk.progress import say
from vltk.sources.downloads import Download, Place, cache_folder
from vltk.sources.files import Archive
from vltk.store.files import atomic


class Cache:
    """What `vltk.sources.downloads.Obtain` describes."""

    def __call__(self, download: Download) -> Path:
        path = cache_folder() / download.name
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            say(f"Waiting for another process, which is downloading {path.name}.")
            held = lock.acquire()
        with held:
            if not path.exists():
                Transfer(download, path).complete()
        return path

    def members(self, download: Download, needed: Sequence[str] = ()) -> Place:
        if not download.path.exists() and (remote := RemoteZip(download)).list_members():
            remote.receive(needed)
            return remote
        return Archive(self(download))

    def stream(self, download: Download) -> IO[bytes]:
        if not download.path.exists() and (size := ranged_size(download)):
            return io.BufferedReader(RangeFile(download, size, size), 1 << 16)
        return self(download).open("rb")

    def decompressed(self, path: Path) -> Path:
        status = path.stat()
        version = hashlib.sha256(f"{path.resolve()!a} {status.st_size} {status.st_mtime_ns}".encode())
        copy = cache_folder() / "decompressed" / version.hexdigest()[:32]
        if not copy.exists():
            say(f"Decompressing {path.name} into {copy.parent}.")
            try:
                with gzip.open(path) as packed, atomic(copy) as partial, partial.open("wb") as file:
                    shutil.copyfileobj(packed, file, MEGABYTE)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise VltkError(f"{path} is damaged or cut short ({error}): get a whole copy.") from None
        return copy


obtain = Cache()
