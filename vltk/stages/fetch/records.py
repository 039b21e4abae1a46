"""What is kept of one row, whatever its medium: its file and its row of the index."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from vltk.download.policy import Body, Failed
from vltk.errors import UsageError, VltkError
from vltk.sources.cells import HASH_BY_LENGTH
from vltk.sources.source import Row
from vltk.store.members import place_columns
from vltk.store.shards import BORROWED, SUCCESS, Shard

INDEX = (
    [(name, pa.string()) for name in ("key", "url", "caption", "status", "error_message")]
    + [(name, pa.int32()) for name in ("width", "height", "original_width", "original_height")]
    + [(name, pa.string()) for name in ("sha256", "source_id", "split", "group", "failure")]
    + [(name, pa.string()) for name in ("final_url", "row_hash")]
)
VIDEO_INDEX = [(name, pa.float64()) for name in ("duration", "fps", "start", "end")] + [
    ("has_sound", pa.bool_()),
    ("span", pa.list_(pa.float64())),
]
SOURCE_SHA256 = "source_sha256"  # of the whole video that a row was cut from
OPTIONAL = {"origins": pa.list_(pa.string()), BORROWED: pa.string()}  # only in the shards that use them
ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
NOT_VIDEO = "not_video"  # the class of a page that was downloaded as if it were the video on it
REMOVED = "removed"  # the status and class of a row that was stored, and that its source has since dropped

Outcome = dict[str, Any]  # what became of a row: columns of the index, and what else its medium needs
Prepared = tuple[bytes | Path | None, Outcome]  # with the file to store, if there is one


@dataclass(frozen=True, kw_only=True)
class Recorder:
    """A subclass for each medium says how its files are stored."""

    noun: ClassVar[str]  # for its samples, in the plural
    typical_seconds: ClassVar[float] = 0.0001  # to download and convert one, on one core
    columns: ClassVar[list[tuple[str, pa.DataType]]] = INDEX
    rows_worth_a_process: ClassVar[int] = 50
    most_shard_rows: ClassVar[int] = 2000

    other_hash: str | None = None  # besides SHA-256
    keep_mismatches: bool = False
    extra_types: Mapping[str, type] = field(default_factory=dict)

    @property
    def extension(self) -> str | None:
        """Of the files that it stores, if it stores any."""
        return None

    def convert(self, row: Row, data: bytes) -> tuple[bytes | None, Outcome]:
        """The file to store, and an outcome whose `status` says whether the row succeeded."""
        raise NotImplementedError

    def typical_bytes(self) -> float:
        """Of a stored file, as far as can be told before any is seen."""
        return 0

    def measure(self, row: Row, received: Body) -> tuple[float, float] | None:
        """The bytes and seconds that a row will take, unless it fails."""
        started = time.perf_counter()
        file, _ = self.convert(row, received.data)
        return (len(file), time.perf_counter() - started) if file else None

    def outcome_from(self, row: Row, stored: Mapping[str, Any]) -> Outcome | None:
        """What `prepare` would give, if the index row of an earlier copy of the file is enough to tell."""
        return None

    def fitted(self, table: str, example: dict[str, Any], outcome: Outcome) -> dict[str, Any]:
        """An example that was written for the file as received, made to suit it as stored."""
        return example

    def identity(self) -> dict[str, Any]:
        """The choices that differ from the defaults, as a dataset's manifest lists them."""
        hashing = {"compute_hash": self.other_hash, "keep_mismatches": self.keep_mismatches}
        return {name: value for name, value in hashing.items() if value}

    @property
    def members(self) -> tuple[str, ...]:
        return (self.extension, "txt", "json") if self.extension else ()

    @cached_property
    def schema(self) -> pa.Schema:
        columns = self.columns + [(self.other_hash, pa.string())] * bool(self.other_hash)
        columns += [("hash_matches", pa.bool_())] * self.keep_mismatches
        return pa.schema(columns + [(name, ARROW_TYPES[kind]) for name, kind in self.extra_types.items()])

    @cached_property
    def _names(self) -> list[str]:
        return self.schema.names

    def check_extra_names(self, names: Iterable[str]) -> None:
        places = (name for member in self.members for name in place_columns(member))
        for name in {*self._names, *OPTIONAL, "captions", *places}.intersection(names):
            raise UsageError(
                f"The index has its own {name!r}: rename that column of the list, or leave it out of "
                "--save-additional-columns."
            )

    def refuse_other_types(self, earlier: Shard) -> None:
        for column in earlier.index(list(self.extra_types)).schema:
            if (now := self.schema.field(column.name).type) != column.type:
                raise VltkError(
                    f"The column {column.name!r} holds {now} now, but {column.type} in {earlier.folder}: "
                    "make a new dataset, without --update."
                )

    def prepare_all(self, rows: Sequence[Row], received: Body | Failed, scratch: Path) -> Iterator[Prepared]:
        """For each of the rows that share a file. A path holds only until the next is drawn."""
        return (self.prepare(row, received) for row in rows)

    def prepare(self, row: Row, received: Body | Failed) -> tuple[bytes | None, Outcome]:
        """The file to store, if there is one."""
        if isinstance(received, Failed):
            status = REMOVED if received.failure == REMOVED else "failed_to_download"
            return None, failure(status, received.failure, str(received))
        if "status" in (outcome := self.checked(row, received)):
            return None, outcome
        file, converted = self.convert(row, received.data)
        return file, outcome | converted

    def checked(self, row: Row, received: Body) -> Outcome:
        """Its hashes, with a `status` if they make it fail."""
        listed = HASH_BY_LENGTH.get(len(row.hash))
        hashes = {name: hash_of(received, name) for name in {"sha256", self.other_hash, listed} if name}
        matches = hashes[listed] == row.hash if listed else None
        outcome = {**hashes, "hash_matches": matches, "final_url": received.final_url}
        if matches is False and not self.keep_mismatches:
            message = f"its {listed} is not the list's"
            return outcome | failure("failed_to_download", "hash_mismatch", message)
        return outcome

    def record(self, key: str, row: Row, split: str, outcome: Outcome) -> dict[str, Any]:
        known = outcome | {
            "key": key,
            "url": valid(row.location),
            "caption": valid(row.captions[0]) if row.captions else None,
            "source_id": valid(row.source_id or row.location),
            "split": valid(split),
            "row_hash": row_hash(row),
            "group": valid(row.group) or None,
        }
        for name, kind in self.extra_types.items():
            value = (row.extra or {}).get(name)
            known[name] = value if value is None else valid(str(value)) if kind is str else kind(value)
        record = {name: known.get(name) for name in self._names}
        return record | {"origins": list(map(valid, row.origins))} if row.origins else record


@dataclass(frozen=True, kw_only=True)
class TextRecorder(Recorder):
    """A corpus has no files. What its rows say stands for their bytes, so equal texts share a split."""

    noun = "texts"

    def prepare(self, row: Row, received: Body | Failed) -> tuple[bytes | None, Outcome]:
        if isinstance(received, Body):
            said = [{**example, "id": None, "split": None} for _, example in row.examples]
            received = Body(json.dumps([*row.captions, *said], sort_keys=True).encode())
        return super().prepare(row, received)

    def convert(self, row: Row, data: bytes) -> tuple[bytes | None, Outcome]:
        return None, {"status": SUCCESS}


def hash_of(body: Body, name: str) -> str:
    digest = hashlib.new(name, body.data)
    if body.file:
        body.file.seek(0)
        while block := body.file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def key_of(position: int) -> str:
    return f"{position:09d}"


def row_hash(row: Row) -> str:
    """Of all that the source says about an image, by which an update notices a change."""
    said = {name: value for name, value in row._asdict().items() if value and name != "origins"}
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()[:16]


def failure(status: str, kind: str, message: str) -> Outcome:
    """img2dataset's status, and our own class."""
    return {"status": status, "failure": kind, "error_message": valid(message)}


def valid(text: str) -> str:
    """JSON escapes and file names can hold lone surrogates, which Parquet cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
