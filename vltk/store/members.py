"""The members of a tar: writing them, and reading them at the places that an index gives."""

import hashlib
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from vltk.errors import VltkError
from vltk.store.loans import Loan

# A picture's place is in the `jpg` columns, and a video's in the `mp4` columns, whatever its encoding.
PLACED_AS = dict.fromkeys(("jpeg", "png", "webp"), "jpg") | dict.fromkeys(
    ("webm", "mkv", "mov", "avi", "flv", "ts", "mpg", "ogv", "wmv", "gif"), "mp4"
)


def place_columns(extension: str) -> tuple[str, str]:
    """The index columns with a member's byte offset and size: `jpg_offset`, `boxes_size`, and so on."""
    name = extension.partition(".")[0]
    name = PLACED_AS.get(name, name)
    return f"{name}_offset", f"{name}_size"


def is_gone(tar: Path | str) -> VltkError:
    return VltkError(f"{tar} is gone: put it back, or run the command that needs it again.")


def ends_early(tar: Path | str) -> VltkError:
    return VltkError(f"{tar} ends early: delete it and run the command that made it again.")


def open_tar(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise is_gone(path) from None


def read_range(tar: BinaryIO, offset: int, size: int) -> bytes:
    tar.seek(offset)
    data = tar.read(size)
    if len(data) < size:
        raise ends_early(tar.name)
    return data


@dataclass(frozen=True)
class Blocks:
    """A member that is too large to hold in memory."""

    size: int
    blocks: Iterable[bytes]


class ShardWriter:
    def __init__(self, tar: BinaryIO) -> None:
        self.rows: list[dict[str, Any]] = []
        self.tables: dict[str, pa.Table] = {}  # this shard's examples, by table name
        self.replaces: list[str] = []  # see `Shard.replaces`
        self.loans: dict[str, Loan] = {}  # by BORROWED name, any that are known, to spare reading their tars
        self.recipe = ""  # how its samples were made from their sources, if they may be borrowed
        self.digest = hashlib.sha256()
        self._tar = tar

    def add(self, row: Mapping[str, Any], members: Mapping[str, bytes | Blocks] | None = None) -> None:
        """Add a row, which has at least `key` and `status`, and its members by extension.

        A row whose members are in another tar brings its BORROWED and place columns instead.
        """
        row = dict(row)
        for extension, data in (members or {}).items():
            header = tarfile.TarInfo(f"{row['key']}.{extension}")
            header.size = size = data.size if isinstance(data, Blocks) else len(data)
            self._write(header.tobuf(tarfile.USTAR_FORMAT if size < 8**11 else tarfile.GNU_FORMAT))
            row.update(zip(place_columns(extension), (self._tar.tell(), size), strict=True))
            for block in data.blocks if isinstance(data, Blocks) else [data]:
                self._write(block)
            self._write(bytes(-size % tarfile.BLOCKSIZE))
        self.rows.append(row)

    def end_tar(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))

    def _write(self, data: bytes) -> None:
        self._tar.write(data)
        self.digest.update(data)
