"""What a named dataset asks to have downloaded. `vltk.download.cache` does it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol
from urllib.parse import quote


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vltk"
    return Path(os.environ.get("VLTK_CACHE") or default).expanduser()


def hub() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@dataclass(frozen=True)
class Download:
    """A file that a named dataset needs."""

    url: str
    name: str  # within the cache
    md5: str | None = None  # where one is published
    sha256: str | None = None
    size: float = 0  # in bytes, roughly

    @property
    def path(self) -> Path:
        return cache_folder() / self.name

    @property
    def address(self) -> str:
        """A mirror is laid out as the cache is."""
        mirror = os.environ.get("VLTK_MIRROR")
        return f"{mirror.rstrip('/')}/{quote(self.name)}" if mirror else self.url


class Place(Protocol):
    """A folder or an archive. It is sent to the workers."""

    def names(self) -> list[str]: ...

    def size(self, name: str) -> int: ...

    def open(self, name: str) -> IO[bytes]: ...

    def read(self, name: str) -> bytes:
        """Raises `Unreadable`."""


class Obtain(Protocol):
    def __call__(self, download: Download) -> Path:
        """The whole file."""

    def members(self, download: Download, needed: Sequence[str] = ()) -> Place:
        """A zip file. If its server allows, only the members that are needed or read are downloaded."""

    def stream(self, download: Download) -> IO[bytes]:
        """A file that is downloaded only as far as it is read, if its server allows."""

    def decompressed(self, path: Path) -> Path:
        """A plain copy of a gzipped file, which can be read in any order."""
