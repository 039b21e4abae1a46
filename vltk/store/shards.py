"""A shard: a WebDataset tar, a Parquet index with each member's place in it, and its part of each table."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.store.files import atomic, sha256_of
from vltk.store.loans import Loan, stamp_of, survey_tars
from vltk.store.members import ShardWriter, open_tar, place_columns, read_range
from vltk.store.parquet import column_names, read_parquet, write_parquet
from vltk.store.paths import follow, is_remote
from vltk.store.remote import known
from vltk.store.remote.service import StoreError

SUCCESS = "success"  # the `status` of a row that has members in the tar
FILTERED = "filtered"  # that of a row that `vltk filter` dropped; its `failure` is the reason
REPLACED = "replaced"  # the reason, where an update had already put another row in its place
# In an index's metadata.
CHECKSUMS_KEY, SOURCE_KEY, LOANS_KEY = b"vltk.sha256", b"vltk.source", b"vltk.borrowed"
REPLACES_KEY, RECIPE_KEY = b"vltk.replaces", b"vltk.recipe"

# The index column that names the tar with a row's members, as `reference` does. Null is the shard's own.
BORROWED = "tar"
MEMBERS = {"image": "jpg", "video": "mp4"}  # where a dataset keeps each kind of media

# Every table starts with these columns, and adds its task's own.
EXAMPLE_FIELDS = [("id", pa.string()), ("media", pa.list_(pa.string())), ("split", pa.string())]
CARRIER = "key"  # in a table, the index row that brought an example, where that is not its one medium
EXTRA = "extra"  # in a table, the other cells of a user's row that were to be kept, by column and as text


def is_place(column: str, columns: Collection[str]) -> bool:
    """Whether this one of an index's columns says where a member lies. A user's `shoe_size` does not."""
    places = place_columns(column.rpartition("_")[0])
    return column == BORROWED or (column in places and all(name in columns for name in places))


@dataclass(frozen=True)
class Shard:
    folder: Path
    number: int

    @property
    def tar_path(self) -> Path:
        return self.folder / f"{self.number:05d}.tar"

    @property
    def index_path(self) -> Path:
        return self.folder / f"{self.number:05d}.parquet"

    def tar_of(self, borrowed: str | None) -> Path:
        """The tar with the members of a row that has this in its BORROWED column."""
        return follow(self.folder, borrowed) if borrowed else self.tar_path

    def table_path(self, name: str) -> Path:
        return self.folder / "tables" / name / self.index_path.name

    def table_names(self) -> list[str]:
        return sorted(name.split("/")[1] for name in self.checksums() if name.startswith("tables/"))

    def is_finished(self) -> bool:
        """The index is written last, so it vouches for the rest, unless a file has since been deleted."""
        return (
            self.index_path.exists()
            and all((self.folder / name).exists() for name in self.checksums())
            and not any(self.broken_loans())
        )

    def digest(self) -> str:
        """Of the content as it is now. The index holds the tar's checksum, and so stands for it."""
        paths = [self.index_path, *map(self.table_path, self.table_names())]
        if not all(path.is_file() for path in paths):
            raise VltkError(
                f"{self.folder} has lost files: `vltk verify` lists them, and how to get them back."
            )
        if recipe := self._metadata(RECIPE_KEY):
            # Its samples are the same wherever they lie, so what was made from them outlives a lender.
            rows = self.index(["key", "status", "split", "sha256", "row_hash"]).to_pydict()
            content = hashlib.sha256(recipe + json.dumps(rows).encode()).hexdigest()
            return content + "".join(map(sha256_of, paths[1:]))
        return "".join(map(sha256_of, paths))

    def delete(self) -> None:
        """Only for a shard that is in no revision."""
        for path in (self.index_path, self.tar_path, *self.folder.glob(f"tables/*/{self.index_path.name}")):
            path.unlink(missing_ok=True)

    def index(self, columns: Sequence[str] | None = None) -> pa.Table:
        return read_parquet(self.index_path, columns)

    def columns(self) -> list[str]:
        return column_names(self.index_path)

    def stored(self, columns: Sequence[str]) -> pa.Table:
        """The index rows of the samples that it stored, even those that a later shard has replaced."""
        index = self.index(list(dict.fromkeys(["status", *columns])))
        return index.filter(pc.field("status") == SUCCESS).select(columns)

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        return read_parquet(self.table_path(name), columns)

    def checksums(self) -> dict[str, str]:
        """The SHA-256 that the tar and each table part had when written, by path within the artifact."""
        return json.loads(self._metadata(CHECKSUMS_KEY))

    def replaces(self) -> list[str]:
        """The keys whose rows and examples in earlier shards no longer count."""
        return json.loads(self._metadata(REPLACES_KEY) or "[]")

    def was_made_from(self, source: "Shard") -> bool:
        """From it as it is now. This spares checking a whole input for the sake of a few samples."""
        return self._metadata(SOURCE_KEY).decode() == source.digest()

    def loans(self) -> dict[Path, Loan]:
        recorded = json.loads(self._metadata(LOANS_KEY) or "{}")
        return {self.tar_of(name): Loan(*loan) for name, loan in recorded.items()}

    def broken_loans(self) -> Iterator[str]:
        """A sentence for each borrowed tar that is gone or plainly changed."""
        for tar, loan in self.loans().items():
            if (stamp := stamp_of(tar)) != loan.stamp:
                yield self.loan_fault(tar, "has changed" if stamp else "is gone")

    def loan_fault(self, tar: Path, what: str, cure: str = "put it back, or") -> str:
        return (
            f"{self.folder} borrows from {tar}, which {what}: {cure} run the command that made "
            f"{self.folder.name} again."
        )

    def require_loans(self) -> None:
        for fault in self.broken_loans():
            raise VltkError(fault)

    def _metadata(self, key: bytes) -> bytes:
        return (self.index([]).schema.metadata or {}).get(key, b"")

    def members(self, extension: str) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Each stored sample's index row, with the bytes of one of its members."""
        self.require_loans()
        offset, size = place_columns(extension)
        stored = (row for row in self.index().to_pylist() if row["status"] == SUCCESS)
        for borrowed, rows in groupby(stored, lambda row: row.get(BORROWED)):
            with open_tar(self.tar_of(borrowed)) as tar:
                for row in rows:
                    yield row, read_range(tar, row[offset], row[size])

    @contextmanager
    def writer(
        self, schema: pa.Schema, extensions: Sequence[str], source: "Shard | None" = None
    ) -> Iterator[ShardWriter]:
        """Write this shard, whose index has the columns in `schema` and the places of `extensions`.

        The `source` that it is made from becomes part of its identity: equal photos with other captions
        have equal features, but must not be taken for the same training data. It also replaces the keys
        that its source does, so the two artifacts agree on what is current.
        """
        with atomic(self.tar_path) as partial, partial.open("wb") as tar:
            writer = ShardWriter(tar)
            yield writer
            writer.end_tar()
        checksums = {self.tar_path.name: writer.digest.hexdigest()}
        for name, table in writer.tables.items():
            path = self.table_path(name)
            write_parquet(table, path)
            checksums[path.relative_to(self.folder).as_posix()] = sha256_of(path)
        places = [(column, pa.int64()) for extension in extensions for column in place_columns(extension)]
        loans = self._loans_of(writer, source)
        replaces = source.replaces() if source else writer.replaces
        metadata = {
            CHECKSUMS_KEY: json.dumps(checksums),
            SOURCE_KEY: source and source.digest(),
            LOANS_KEY: loans and json.dumps(loans),
            REPLACES_KEY: replaces and json.dumps(replaces),
            RECIPE_KEY: writer.recipe,
        }
        schema = pa.schema([*schema, *places], {key: value for key, value in metadata.items() if value})
        rows = sorted(writer.rows, key=lambda row: row["key"])
        write_parquet(pa.Table.from_pylist(rows, schema), self.index_path)

    def _loans_of(self, writer: ShardWriter, source: "Shard | None") -> dict[str, Loan]:
        tars = {
            name: self.tar_of(name)
            for name in sorted({row.get(BORROWED) or "" for row in writer.rows})
            if name
        }
        inherited = source.loans() if source and tars else {}
        return {
            name: writer.loans.get(name) or inherited.get(tar) or _loan_of(tar) for name, tar in tars.items()
        }


def survey(folder: Path) -> None:
    """Call before reading many of a folder's indexes: on a store, they are then fetched together."""
    if is_remote(folder):
        known.survey(str(folder))


def finished(shards: Iterable[Shard]) -> list[Shard]:
    """Those of one artifact's shards that are. On a store, this takes one listing for them all."""
    shards = list(shards)
    if shards and is_remote(shards[0].folder):
        survey(shards[0].folder)
        shards = [shard for shard in shards if known.is_listed(str(shard.index_path))]
    survey_loans(shards)
    return [shard for shard in shards if shard.is_finished()]


def survey_loans(shards: Sequence[Shard]) -> None:
    """Call before checking the loans of many shards. The first tells whether a store may be their lender."""

    def tars(shard: Shard) -> Iterable[Path]:
        try:
            return shard.loans()
        except StoreError:
            raise
        except VltkError:  # its index is missing or damaged, which is for the caller to report
            return ()

    if shards and any(map(is_remote, [shards[0].folder, *tars(shards[0])])):
        survey_tars(tar for shard in shards for tar in tars(shard))


def replaced_by(shards: Iterable[Shard]) -> dict[str, int]:
    """For each key that an update has replaced, the number of the first shard whose rows of it count."""
    return {key: shard.number for shard in shards for key in shard.replaces()}


def _loan_of(tar: Path) -> Loan:
    if not (stamp := stamp_of(tar)):
        raise VltkError(f"{tar} has gone while it was being borrowed from: run the same command again.")
    with suppress(VltkError, ValueError, KeyError):  # a tar of vltk's own need not be read
        return Loan(stamp, Shard(tar.parent, int(tar.stem)).checksums()[tar.name])
    return Loan(stamp, sha256_of(tar))
