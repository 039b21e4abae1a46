"""A place on a store, which acts as much like a `pathlib.Path` as vltk needs."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from vltk.errors import VltkError
from vltk.store.remote import known, service
from vltk.store.remote.reading import RangedFile
from vltk.store.remote.service import Entry, Refused

OUSTED = ".ousted"  # ends the name of the mark that a writer's claim has passed to another


@dataclass(frozen=True, order=True, repr=False)
class StorePath:
    root: str  # such as s3://bucket
    key: PurePosixPath  # absolute
    # The URL of the claim under which it is written. It travels with the path, to workers too.
    claim: str = field(default="", compare=False)
    listed: Entry | None = field(default=None, compare=False)  # if it came from a listing

    @classmethod
    def parse(cls, url: str) -> "StorePath":
        protocol, _, rest = url.partition("://")
        host, _, key = rest.partition("/")
        return cls(f"{protocol.lower()}://{host}", PurePosixPath("/")) / key.lstrip("/")

    def __str__(self) -> str:
        return f"{self.root}{self.key}".removesuffix("/") if self.key.name else self.root

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def _at(self, key: PurePosixPath) -> "StorePath":
        return StorePath(self.root, key, self.claim)

    def __truediv__(self, name: str) -> "StorePath":
        return self._at(PurePosixPath(posixpath.normpath(self.key / name)))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "StorePath":
        return self._at(self.key.parent)

    def with_name(self, name: str) -> "StorePath":
        return self._at(self.key.with_name(name))

    def with_suffix(self, suffix: str) -> "StorePath":
        return self._at(self.key.with_suffix(suffix))

    def relative_to(self, folder: "StorePath") -> PurePosixPath:
        return self.key.relative_to(folder.key)

    def resolve(self) -> "StorePath":
        return self

    absolute = resolve

    def stat(self) -> Entry:
        return self.listed or known.entry(str(self))

    def _found(self) -> Entry | None:
        with suppress(FileNotFoundError):
            return self.stat()
        return None

    def exists(self) -> bool:
        return self._found() is not None

    def is_file(self) -> bool:
        return (found := self._found()) is not None and not found.is_dir

    def is_dir(self) -> bool:
        return (found := self._found()) is not None and found.is_dir

    def _listing(self, deep: bool) -> Iterator["StorePath"]:
        for url, entry in known.listing(str(self), deep).items():
            yield StorePath(self.root, PurePosixPath(url[len(self.root) :]), self.claim, entry)

    def iterdir(self) -> Iterator["StorePath"]:
        return self._listing(deep=False)

    def rglob(self, pattern: str) -> Iterator["StorePath"]:
        """Only files."""
        return (path for path in self._listing(deep=True) if fnmatchcase(path.name, pattern))

    def glob(self, pattern: str) -> Iterator["StorePath"]:
        """As on a disk, a folder that the user may not look into counts as empty."""
        first, _, rest = pattern.partition("/")

        def within(path: StorePath) -> list[StorePath]:
            return list(path.glob(rest))

        found = []
        with suppress(Refused):
            if has_magic(first):
                found = [path for path in self.iterdir() if fnmatchcase(path.name, first)]
                if rest:
                    folders = [path for path in found if path.is_dir()]
                    found = [path for paths in service.together(within, folders) for path in paths]
            elif rest:
                found = within(self / first)
            elif entry := (self / first)._found():
                found = [StorePath(self.root, self.key / first, self.claim, entry)]
        return iter(found)

    def open(self, mode: str, buffering: int = -1) -> BinaryIO:
        if mode != "rb":
            raise ValueError(f"{self} can be opened only as 'rb'.")
        if known.INDEX.search(url := str(self)):
            return io.BytesIO(self.read_bytes())
        return io.BufferedReader(RangedFile(url))

    def read_bytes(self) -> bytes:
        return known.read_whole(str(self))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder comes with its first file."""

    def upload(self, file: Path) -> None:
        self._require_claim()
        service.write(str(self), file)
        known.forget(str(self))

    def unlink(self, missing_ok: bool = True) -> None:
        self._require_claim()
        service.remove(str(self))
        known.forget(str(self))

    def _require_claim(self) -> None:
        with suppress(FileNotFoundError):
            if self.claim and service.read_whole(self.claim + OUSTED) is not None:
                raise VltkError(
                    f"This run was silent for so long that another took over {self.parent}: "
                    "let that one finish, or run the same command again."
                )
