"""Reading parts of a file that is still on its server."""

import hashlib
import io
import json
import shutil
import struct
import time
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPResponse
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.error import URLError

from vltk.download.policy import Policy
from vltk.download.transfer import NETWORK_ERRORS, failure, request
from vltk.errors import VltkError
from vltk.progress import ProgressBar
from vltk.sources.downloads import Download
from vltk.sources.files import MAX_FILE_BYTES, visible
from vltk.sources.source import Unreadable
from vltk.store.files import atomic, write_text

PAUSES = (0, 0.5, 2)  # seconds before each try
LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields before a member's data


def ranged_size(download: Download) -> int | None:
    """The file's size, if its server sends parts of it."""
    try:
        with request(download, Range="bytes=0-0") as response:
            size = response.headers.get("Content-Range", "").partition("/")[2]
    except NETWORK_ERRORS as error:
        raise failure(download, error) from None
    return int(size) if size.isdigit() else None


class RangeFile(io.RawIOBase):
    """A file of `size` bytes, as far as `stop`. Reading on takes no new request unless the last was cut."""

    def __init__(self, download: Download, size: int, stop: int) -> None:
        self._download, self._size, self._stop = download, size, stop
        self._position = 0
        self._response: HTTPResponse | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = max(offset + (0, self._position, self._size)[whence], 0)
        if position != self._position:
            self._hang_up()
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._stop:
            return 0
        cause: object = "the transfer was cut short"
        for pause in PAUSES:
            time.sleep(pause)
            try:
                if count := self._connected().readinto(buffer):
                    self._position += count
                    return count
            except NETWORK_ERRORS as error:
                cause = error
            self._hang_up()
        raise failure(self._download, cause)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _connected(self) -> HTTPResponse:
        if self._response is None:
            span = f"{self._position}-{self._stop - 1}"
            self._response = request(self._download, Range=f"bytes={span}")
            if not (sent := self._response.headers.get("Content-Range", "")).endswith(f"/{self._size}"):
                self._hang_up()
                raise FileChanged(failure(self._download, "it has changed"))
            if sent != f"bytes {span}/{self._size}":
                raise URLError("the server sent another part of it")
        return self._response

    def _hang_up(self) -> None:
        if self._response:
            self._response.close()
        self._response = None


class FileChanged(VltkError):
    """The server no longer has, or no longer sends in parts, the file that it had."""


class Member(NamedTuple):
    start: int
    stop: int
    method: int
    packed_size: int
    size: int
    crc: int


@dataclass(frozen=True)
class RemoteZip:
    """Its directory, and each member once it has been read, are kept in the cache."""

    download: Download

    @property
    def _directory(self) -> Path:
        return Path(f"{self.download.path}.members") / "directory"

    def list_members(self) -> bool:
        """False if the server sends only the whole file."""
        if self._directory.exists():
            return True
        if not (size := ranged_size(self.download)):
            return False
        try:
            with io.BufferedReader(RangeFile(self.download, size, size)) as file:
                entries = sorted(zipfile.ZipFile(file).infolist(), key=lambda entry: entry.header_offset)
        except (zipfile.BadZipFile, FileChanged):
            raise failure(self.download, "it is not a whole zip file") from None
        spans = pairwise([*(entry.header_offset for entry in entries), size])
        members = {
            entry.filename: (*span, entry.compress_type, entry.compress_size, entry.file_size, entry.CRC)
            for entry, span in zip(entries, spans, strict=True)
        }
        write_text(self._directory, json.dumps([size, members]))
        return True

    def receive(self, names: Sequence[str]) -> None:
        """As many at once as a host is asked for photos."""
        pool = ThreadPoolExecutor(Policy.per_host)
        try:
            with ProgressBar(f"Downloading from {self.download.path.name}", len(names), "files") as bar:
                for _ in pool.map(lambda name: self.open(name).close(), names):
                    bar.advance()
        finally:
            pool.shutdown(cancel_futures=True)

    def names(self) -> list[str]:
        return visible(self._listed()[1])

    def size(self, name: str) -> int:
        return Member(*self._listed()[1][name]).size

    def open(self, name: str) -> IO[bytes]:
        size, members = self._listed()
        member = Member(*members[name])
        # Not under its own name, which could lead anywhere.
        path = self._directory.with_name(hashlib.sha256(f"{name!a}{member.crc}".encode()).hexdigest()[:32])
        if not path.exists():
            try:
                self._receive(member, size, path)
            except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, FileChanged):
                self._directory.unlink(missing_ok=True)
                raise failure(self.download, f"{name} in it is damaged, or it has changed") from None
        return path.open("rb")

    def read(self, name: str) -> bytes:
        if self.size(name) > MAX_FILE_BYTES:
            raise Unreadable("larger than 1 GiB")
        with self.open(name) as file:
            return file.read()

    def _listed(self) -> tuple[int, dict[str, list[int]]]:
        try:
            return _load(self._directory, self._directory.stat().st_mtime_ns)
        except FileNotFoundError:  # another worker found it out of date
            raise failure(self.download, "it has changed") from None

    def _receive(self, member: Member, size: int, path: Path) -> None:
        entry = zipfile.ZipInfo()
        entry.compress_type, entry.compress_size, entry.file_size, entry.CRC = member[2:]
        with io.BufferedReader(RangeFile(self.download, size, member.stop)) as packed:
            packed.seek(member.start)
            packed.read(sum(LOCAL_HEADER.unpack(packed.read(LOCAL_HEADER.size))))
            with atomic(path) as partial, partial.open("wb") as file:
                shutil.copyfileobj(zipfile.ZipExtFile(packed, "r", entry), file)  # which checks the CRC


@lru_cache(8)
def _load(directory: Path, version: int) -> tuple[int, dict[str, list[int]]]:
    return json.loads(directory.read_bytes())
