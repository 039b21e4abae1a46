"""A named dataset's files, wherever they are: under --from, loose or in archives, or still to download."""

import codecs
import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

import ijson

from vltk.errors import VltkError
from vltk.sources.downloads import Download, Obtain, Place
from vltk.sources.files import Archive, Folder, Tar
from vltk.sources.locations import IMAGE_NAME, MEDIA_NAME
from vltk.sources.text import lines_of

ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE)
# A log or a note beside the dataset's files is not one of them.
ANNOTATIONS = re.compile(r"\.(jsonl?|gz|xml|p|csv|h5|en|de|fr|cs)$|(^|/)(\d+|train|val|test\w*)\.txt$", re.I)
OF_VIDEOS = re.compile(r"\.(csd|pt|srt|vtt)$|(^|/)(segments|tasks_\w+\.txt)$", re.I)
LARGE = 100e6  # bytes; a smaller file is downloaded whole even under a limit, which lets its checksum be used

Result = TypeVar("Result")


@dataclass(frozen=True)
class File:
    """A file of annotations. It is also found gzipped, in any folder and in any letter case."""

    name: str
    download: Download | None = None  # the file itself, or an archive that holds it
    pattern: str = ""  # for the end of its path, if it has other names or is in several parts

    @cached_property
    def ending(self) -> re.Pattern[str]:
        return re.compile(rf"(?:^|/)(?:{self.pattern or re.escape(self.name)})(?:\.gz)?$", re.IGNORECASE)


def published(url: str, folder: str, size: float = 0, sha256: str | None = None) -> Download:
    """It keeps its own name, in a folder of the cache."""
    return Download(url, f"{folder}/{url.partition('?')[0].rpartition('/')[2]}", sha256=sha256, size=size)


def loose(url: str, folder: str, size: float = 0, pattern: str = "") -> File:
    """A file that is published by itself."""
    download = published(url, folder, size)
    return File(download.name.rpartition("/")[2].removesuffix(".gz"), download, pattern)


class Entry(NamedTuple):
    prefix: str  # the name of its archive and a slash, if it is in one
    place: Place
    name: str

    @property
    def location(self) -> str:
        return self.prefix + self.name

    @property
    def size(self) -> int:
        return self.place.size(self.name)


@dataclass(frozen=True)
class Reader:
    """Gives a worker the bytes at an entry's location."""

    places: Mapping[str, Place]  # by prefix

    def __call__(self, location: str) -> bytes:
        place, name = self._find(location)
        return place.read(name)

    def open(self, location: str) -> IO[bytes]:
        place, name = self._find(location)
        return place.open(name)

    def _find(self, location: str) -> tuple[Place, str]:
        prefixes = (location[: slash.end()] for slash in re.finditer("/", location))
        prefix = next((prefix for prefix in prefixes if prefix in self.places), "")
        return self.places[prefix], location.removeprefix(prefix)


class OwnCopy:
    """What --from names: a folder, an archive or one file."""

    def __init__(self, path: Path, media: str = "image") -> None:
        path = path.absolute()
        kinds = [ANNOTATIONS, ARCHIVE, *([MEDIA_NAME, OF_VIDEOS] if media == "video" else [IMAGE_NAME])]
        self.folder = Folder(path if path.is_dir() else path.parent)
        self.names = [
            name
            for name in (self.folder.names() if path.is_dir() else [path.name])
            if any(kind.search(name) for kind in kinds)
        ]

    def fingerprint(self) -> str:
        return self.folder.fingerprint(self.names)


class Holdings:
    """The user's own files come first, and one that is needed but missing is downloaded."""

    def __init__(self, own: OwnCopy | None, obtain: Obtain, is_limited: bool) -> None:
        self._obtain, self._is_limited = obtain, is_limited
        self.places: dict[str, Place] = {}
        self.notes: list[str] = []
        self.downloads_extras = True  # not for a user who has brought the annotations
        self.last_opened = ""
        self._photo_archives: dict[str, Download] = {}
        self._results: dict[object, Any] = {}
        entries = self._own_entries(own) if own else []
        self.own_photos = [entry for entry in entries if MEDIA_NAME.search(entry.name)]
        self.own_files = [entry for entry in entries if not MEDIA_NAME.search(entry.name)]

    def owns(self, file: File) -> bool:
        return any(file.ending.search(entry.name) for entry in self.own_files)

    def has(self, file: File) -> bool:
        """For a file that the dataset can do without."""
        return (self.downloads_extras and file.download is not None) or self.owns(file)

    def parts(self, file: File) -> list[Entry]:
        """An archive and what was unpacked from it count once."""
        found = [entry for entry in self.own_files if file.ending.search(entry.name)]
        if not found and file.download:
            found = self._downloaded(file, file.download)
        if not found:
            raise VltkError(f"The dataset's files lack {file.name}: put it beside them, and give --from all.")
        by_name: dict[str, Entry] = {}
        for entry in found:
            first = by_name.setdefault(_file_name(entry).removesuffix(".gz"), entry)
            if first is not entry and _file_name(first) == _file_name(entry) and first.size != entry.size:
                raise VltkError(
                    f"{first.location} and {entry.location} differ: give --from only one of them."
                )
        return [by_name[name] for name in sorted(by_name)]

    def photos_in(self, archive: Download) -> list[Entry]:
        """Only the archive's directory is downloaded, until `download_photos` says what else is needed."""
        self._photo_archives[prefix := f"{archive.path.name}/"] = archive
        return self._entries(prefix, self._obtain.members(archive))

    def download_photos(self, locations: Iterable[str]) -> None:
        needed: dict[str, list[str]] = {}
        for location in locations:
            archive_name, _, name = location.partition("/")
            needed.setdefault(f"{archive_name}/", []).append(name)
        for prefix, names in needed.items():
            archive = self._photo_archives[prefix]
            if self._is_limited or 2 * len(names) < len(self.places[prefix].names()):
                self.places[prefix] = self._obtain.members(archive, names)
            else:
                self.places[prefix] = Archive(self._obtain(archive))

    def once(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(self, *arguments)`, kept for the other splits."""
        if (key := (function, arguments)) not in self._results:
            self._results[key] = function(self, *arguments)
        return self._results[key]

    @contextmanager
    def open(self, file: File | Entry, *, only_start: bool = False) -> Iterator[IO[bytes]]:
        """Its bytes, unzipped and without a byte-order mark. With `only_start`, a limit stops the reading."""
        download = file.download if isinstance(file, File) and only_start and not self.owns(file) else None
        if download and self._is_limited:
            self.last_opened, raw = download.address, self._obtain.stream(download)
        else:
            entry = self.parts(file)[0] if isinstance(file, File) else file
            self.last_opened = entry.location
            raw = entry.place.open(entry.name)
        with io.BufferedReader(cast(io.RawIOBase, raw)) as stored:
            plain: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
            if plain.peek(3).startswith(codecs.BOM_UTF8):
                plain.read(3)
            yield plain

    def items(self, file: File | Entry, path: str = "") -> Iterator[Any]:
        """Those of the JSON array at `path` ("data.dialogs"), one at a time."""
        with self.open(file) as opened:
            yield from ijson.items(opened, f"{path}.item".lstrip("."), use_float=True)

    def pairs(self, file: File | Entry) -> Iterator[tuple[str, Any]]:
        """The keys and values of a JSON object, one at a time."""
        with self.open(file) as opened:
            yield from ijson.kvitems(opened, "", use_float=True)

    def value(self, file: File | Entry, path: str = "") -> Any:
        """The JSON value at `path`. The file is read no further."""
        with self.open(file) as opened:
            for value in ijson.items(opened, path, use_float=True):
                return value
        raise KeyError(path)

    def lines(self, file: File | Entry, *, only_start: bool = False) -> Iterator[str]:
        with self.open(file, only_start=only_start) as opened:
            yield from (line.strip() for _, line in lines_of(io.TextIOWrapper(opened, encoding="utf-8")))

    def json_lines(self, file: File | Entry) -> Iterator[Any]:
        return map(json.loads, filter(None, self.lines(file)))

    def csv_rows(self, file: File | Entry, *, only_start: bool = False) -> Iterator[list[str]]:
        return filter(any, csv.reader(self.lines(file, only_start=only_start)))

    def csv_records(self, file: File | Entry) -> Iterator[dict[str, str]]:
        """Of a file with a header, whose cells may hold line breaks."""
        with self.open(file) as opened:
            rows = filter(any, csv.reader(io.TextIOWrapper(opened, encoding="utf-8", newline="")))
            names = [name.strip() for name in next(rows, ())]
            yield from (dict(zip(names, map(str.strip, cells), strict=False)) for cells in rows)

    def _downloaded(self, file: File, download: Download) -> list[Entry]:
        name = download.path.name
        if not ARCHIVE.search(name):
            return [Entry("", Folder(self._obtain(download).parent), name)]
        in_parts = self._is_limited and download.size > LARGE
        place = self._obtain.members(download) if in_parts else self._archive(self._obtain(download))
        return [Entry(f"{name}/", place, member) for member in place.names() if file.ending.search(member)]

    def _own_entries(self, own: OwnCopy) -> list[Entry]:
        self.places[""] = own.folder
        entries = [Entry("", own.folder, name) for name in own.names if not ARCHIVE.search(name)]
        for name in filter(ARCHIVE.search, own.names):
            entries += self._entries(f"{name}/", self._archive(own.folder.path / name))
        return entries

    def _archive(self, path: Path) -> Place:
        if path.suffix.lower() == ".zip":
            return Archive(path)
        return Tar(path if path.suffix.lower() == ".tar" else self._obtain.decompressed(path))

    def _entries(self, prefix: str, place: Place) -> list[Entry]:
        self.places[prefix] = place
        return [Entry(prefix, place, name) for name in place.names()]


def _file_name(entry: Entry) -> str:
    return entry.name.rpartition("/")[2]
