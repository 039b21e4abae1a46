"""The files in a folder or an archive, and which of them a row means. Nothing is ever unpacked."""

import hashlib
import io
import os
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from vltk.errors import VltkError
from vltk.sources.cells import as_id
from vltk.sources.locations import IMAGE_NAME, URL, VIDEO_NAME
from vltk.sources.source import Row, Unreadable
from vltk.store.manifest import MANIFEST

MAX_FILE_BYTES = 1 << 30
DAMAGED_MEMBER = (zipfile.BadZipFile, zlib.error, EOFError)  # what reading one raises


@dataclass(frozen=True)
class Folder:
    path: Path

    def names(self) -> list[str]:
        """Every file below it, but for hidden ones and vltk's own output."""
        names, visited = [], set()
        for parent, folders, files in os.walk(self.path, onerror=_raise, followlinks=True):
            real = os.path.realpath(parent)
            if real in visited or MANIFEST in files:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(filter(_is_visible, folders))
            prefix = "".join(f"{part}/" for part in Path(parent).relative_to(self.path).parts)
            names += [prefix + name for name in files if _is_visible(name)]
        return sorted(names)

    def fingerprint(self, names: Iterable[str]) -> str:
        """From sizes and times, since reading every image would take as long as fetching it."""
        digest = hashlib.sha256()
        for name in names:
            path = self.path / name
            status = path.stat() if path.is_symlink() and path.exists() else path.lstat()
            digest.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        return digest.hexdigest()[:16]

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str) -> IO[bytes]:
        try:
            if not (self.path / name).is_file():  # a pipe or a device may never end
                raise Unreadable("not a regular file")
            return (self.path / name).open("rb")
        except OSError as error:
            raise Unreadable(error.strerror) from error

    def read(self, name: str) -> bytes:
        path = self.path / name
        try:
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                raise Unreadable("not a regular file of at most 1 GiB")
            return path.read_bytes()
        except OSError as error:
            raise Unreadable(error.strerror) from error


@dataclass(frozen=True)
class Archive:
    """A zip file."""

    path: Path

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Archive, (self.path,)  # each worker opens its own

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        try:
            return _open_zip(self.path, _version(self.path))
        except zipfile.BadZipFile:
            raise VltkError(f"{self.path} is not a whole zip file: delete it and get it again.") from None

    def names(self) -> list[str]:
        return visible(self._zip.namelist())

    def size(self, name: str) -> int:
        return self._zip.getinfo(name).file_size

    def open(self, name: str) -> IO[bytes]:
        try:
            return self._zip.open(name)
        except (*DAMAGED_MEMBER, RuntimeError) as error:  # the last: a password, or rare compression
            raise Unreadable(f"{error}; unpack its archive") from error

    def read(self, name: str) -> bytes:
        try:
            if self._zip.getinfo(name).file_size > MAX_FILE_BYTES:
                raise Unreadable("larger than 1 GiB")
            return self._zip.read(name)
        except (*DAMAGED_MEMBER, RuntimeError) as error:  # the last: a password
            raise Unreadable(str(error)) from error


@dataclass(frozen=True)
class Tar:
    """A tar file that is not compressed."""

    path: Path

    @property
    def _members(self) -> dict[str, tuple[int, int]]:
        try:
            return _tar_members(self.path, _version(self.path))
        except tarfile.TarError:
            raise VltkError(f"{self.path} is not a whole tar file: delete it and get it again.") from None

    def names(self) -> list[str]:
        return visible(self._members)

    def size(self, name: str) -> int:
        return self._members[name][1]

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_Member(self.path, *self._members[name]))

    def read(self, name: str) -> bytes:
        offset, size = self._members[name]
        if size > MAX_FILE_BYTES:
            raise Unreadable("larger than 1 GiB")
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


class _Member(io.RawIOBase):
    def __init__(self, tar: Path, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = tar.open("rb", buffering=0), offset, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)])
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


# A worker is sent an archive with every shard, and listing a large one takes a second.
@lru_cache(4)
def _open_zip(path: Path, version: object) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


@lru_cache(4)
def _tar_members(path: Path, version: object) -> dict[str, tuple[int, int]]:
    with tarfile.open(path, "r:") as tar:
        return {file.name.removeprefix("./"): (file.offset_data, file.size) for file in tar if file.isfile()}


def _version(path: Path) -> object:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def visible(names: Iterable[str]) -> list[str]:
    """An archive's files, but for hidden ones and those that claim to lie outside it."""
    return sorted(name for name in names if all(map(_is_visible, name.split("/"))))


def _is_visible(name: str) -> bool:
    return bool(name) and not name.startswith((".", "__MACOSX"))


def _raise(error: OSError) -> None:
    raise error


class Matcher:
    """Finds the file that a row names. Only listed files can be found, so a row cannot reach outside."""

    def __init__(self, names: Iterable[str], media: str = "image") -> None:
        self._names, self._media = set(names), media
        self._ending = VIDEO_NAME if media == "video" else IMAGE_NAME
        self._longer_paths: dict[str, str] = {}  # by file, the path of a row that leads to it from elsewhere
        self.unclaimed = {name for name in self._names if self._ending.search(name)}

    def locate(self, row: Row) -> Row:
        """The row with its file's own name as its location, or with a problem."""
        wanted = re.sub(r"#\d+$", "", row.location) if IMAGE_NAME.search(row.location) else row.location
        if row.problem:
            return row
        found = [wanted] if wanted in self._names else self._candidates(wanted)
        if len(found) == 1:
            self.unclaimed.discard(found[0])
            return row._replace(location=found[0])
        if found:
            return row._replace(location=wanted, problem=("bad_row", f"it could be {found[0]} or {found[1]}"))
        return row._replace(location=wanted, problem=("missing_file", "there is no such file"))

    def _candidates(self, wanted: str) -> list[str]:
        """Files whose path ends as `wanted` does, or the reverse, with or without the extension."""
        wanted = _loose(unquote(wanted.partition("?")[0]) if URL.match(wanted) else wanted).removeprefix("./")
        wanted = wanted if wanted in self._by_ending else as_id(wanted)
        if wanted in self._by_ending:
            return self._by_ending[wanted]
        for ending in _endings(wanted):
            whole = [name for name in self._by_ending.get(ending, ()) if _loose(name) == ending]
            if not whole:
                continue
            if (other := self._longer_paths.setdefault(whole[0], wanted)) != wanted:
                raise VltkError(
                    f"The rows for {other} and {wanted} could both mean {whole[0]}: fetch the folder that "
                    "their paths start from, or leave out the rows for other folders."
                )
            return whole
        return []

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        table: dict[str, list[str]] = {}
        for name in sorted(filter(self._ending.search, self._names)):
            for ending in _endings(_loose(name)):
                stem = ending.rpartition(".")[0]
                for key in {ending, stem, stem.lstrip("0") if stem.isdigit() else stem}:  # COCO pads its ids
                    table.setdefault(key, []).append(name)
        return table

    def notes(self) -> list[str]:
        if not self.unclaimed:
            return []
        count, example = len(self.unclaimed), min(self.unclaimed)
        return [f"Left out, because no row names them: {count:,} {self._media}s, such as {example}."]


def _loose(name: str) -> str:
    """Windows and macOS ignore these differences."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def _endings(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[at:]) for at in range(len(parts)))
