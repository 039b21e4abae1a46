"""Reading an artifact, and following it back to the artifacts it was made from."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.store.files import sha256_of
from vltk.store.manifest import MANIFEST, SHARDED_KINDS, UNNAMED_INPUT, Input, Kind, Manifest
from vltk.store.parquet import concat
from vltk.store.paths import PathLike as PathLike
from vltk.store.paths import follow, for_artifact, is_remote, locate
from vltk.store.remote import known
from vltk.store.shards import CARRIER, SUCCESS, Shard, replaced_by

KIND_PHRASES = {
    "dataset": "a dataset",
    "features": "features",
    "model": "a model",
    "scores": "scores",
    "comparison": "a comparison",
}


def describe_kinds(kinds: Sequence[Kind]) -> str:
    return " or ".join(KIND_PHRASES[kind] for kind in kinds)


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest
    revision: int

    @classmethod
    def open(cls, path: PathLike, *kinds: Kind) -> "Artifact":
        """A complete artifact of one of `kinds` (of any kind, if none is named), at its latest revision."""
        artifact = cls.peek(path)
        if kinds and artifact.kind not in kinds:
            found = KIND_PHRASES[artifact.kind]
            raise UsageError(f"{artifact.path} holds {found}, but this needs {describe_kinds(kinds)}.")
        if not artifact.manifest.complete:
            raise VltkError(f"{artifact.path} is incomplete: {artifact.how_to_finish}")
        return artifact

    @classmethod
    def peek(cls, path: PathLike) -> "Artifact":
        """The artifact as it stands, complete or not."""
        folder = for_artifact(locate(path))
        if not (folder / MANIFEST).is_file():
            if not folder.exists():
                raise VltkError(f"{path} does not exist: `vltk list artifacts` shows those in the workspace.")
            raise UsageError(f"{path} is not an artifact (it has no {MANIFEST}): `vltk fetch` makes one.")
        manifest = Manifest.read(folder)
        return cls(folder, manifest, len(manifest.revisions))

    @property
    def kind(self) -> Kind:
        return self.manifest.kind

    @property
    def media(self) -> str:
        """What a dataset holds: "image", "video" or "text"."""
        return self.manifest.details.get("media", "image")

    @property
    def how_to_finish(self) -> str:
        if not (command := self.manifest.command):
            return "repeat the call that began it."
        if command.endswith(UNNAMED_INPUT):
            command = command.removesuffix(UNNAMED_INPUT) + shlex.quote(
                str(self.input_path(self.manifest.inputs[0]))
            )
        return f"finish it with `{command}`."

    @property
    def shards(self) -> list[Shard]:
        count = self.manifest.revisions[self.revision - 1] if self.revision else 0
        return self._shards[:count]

    @cached_property
    def _shards(self) -> list[Shard]:
        """On a store, their indexes are fetched together. Whoever changes one writes the manifest too."""
        if self.manifest.revisions and is_remote(self.path):
            known.survey(str(self.path), state=(self.path / MANIFEST).stat())
        return [Shard(self.path, number) for number in range(max(self.manifest.revisions, default=0))]

    def afresh(self) -> "Artifact":
        """The same, with no trust in what this process has seen of a store before."""
        if is_remote(self.path):
            known.forget(str(self.path))
        return replace(self)

    def at(self, revision: int) -> "Artifact":
        return self if revision == self.revision else replace(self, revision=revision)

    def index(self, columns: Sequence[str] | None = None) -> pa.Table:
        """A row for each try at a sample, but for those that an update has replaced."""
        return concat([self.index_in(shard, columns) for shard in self.shards])

    def index_in(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table:
        """One shard's part of `index`."""
        return self._current(shard, shard.index(columns))

    def stored(self, columns: Sequence[str]) -> pa.Table:
        """The index rows of the samples that it has at this revision. A sample's number is its row here."""
        return concat([self.stored_in(shard, columns) for shard in self.shards])

    def stored_in(self, shard: Shard, columns: Sequence[str]) -> pa.Table:
        """One shard's part of `stored`."""
        index = self.index_in(shard, list(dict.fromkeys(["status", *columns])))
        return index.filter(pc.field("status") == SUCCESS).select(columns)

    def table_names(self) -> list[str]:
        return sorted({name for shard in self.shards for name in shard.table_names()})

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """The examples that it has at this revision. All the media of each are among `stored`."""
        parts = [self.table_in(shard, name, columns) for shard in self.shards if name in shard.table_names()]
        if not parts:
            raise VltkError(f"{self.path} has no {name} table: fetch it from a source that has {name}.")
        return concat(parts)

    def table_in(self, shard: Shard, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """One shard's part of `table`."""
        table = shard.table(name, columns and list(dict.fromkeys(["media", *columns])))
        is_kept = np.ones(len(table), bool)
        media = table["media"].combine_chunks()
        if replaced := self._replaced(shard):
            carriers = shard.table(name, [CARRIER])[CARRIER].to_pylist()
            is_kept[:] = [
                (key or keys[0]) not in replaced
                for key, keys in zip(carriers, media.to_pylist(), strict=True)
            ]
        if (pc.max(pc.list_value_length(media)).as_py() or 0) > 1:  # the others may have failed
            is_kept &= [self._stored_keys.issuperset(keys) for keys in media.to_pylist()]
        return (table if is_kept.all() else table.filter(is_kept)).select(columns or table.column_names)

    def _current(self, shard: Shard, index: pa.Table) -> pa.Table:
        if not (replaced := self._replaced(shard)):
            return index
        return index.filter([key not in replaced for key in shard.index(["key"])["key"].to_pylist()])

    def _replaced(self, shard: Shard) -> set[str]:
        """Those of its keys for which a later shard speaks."""
        keys = shard.index(["key"])["key"].to_pylist() if self._replaced_by else ()
        return {key for key in keys if self._replaced_by.get(key, 0) > shard.number}

    @cached_property
    def _replaced_by(self) -> dict[str, int]:
        return replaced_by(self.shards)

    @cached_property
    def _stored_keys(self) -> frozenset[str]:
        return frozenset(self.stored(["key"])["key"].to_pylist())

    @cached_property
    def fingerprint(self) -> str:
        digests = [*self.manifest.files.values(), *(shard.digest() for shard in self.shards)]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]

    def file(self, name: str) -> Path:
        """The path of one of a model's or scores' files, once it is known to be as it was written."""
        path = self.path / name
        if not path.is_file() or sha256_of(path) != self.manifest.files[name]:
            raise VltkError(
                f"{path} is missing or has changed: restore it, or delete its folder and make that again."
            )
        return path

    def is_or_grew_from(self, record: Input) -> bool:
        return record.revision <= self.revision and self.at(record.revision).fingerprint == record.fingerprint

    def disk_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())

    def input_path(self, record: Input) -> Path:
        return follow(self.path, record.path).resolve()

    def unchecked_input(self, record: Input) -> "Artifact":
        path = self.input_path(record)
        if not (path / MANIFEST).is_file():
            raise VltkError(f"{self.path} was made from {path}, which is gone: put it back there.")
        return Artifact.peek(path)

    def changed(self, path: Path) -> VltkError:
        return VltkError(f"{path} has changed since {self.path} was made from it: run that stage again.")

    def input(self, record: Input) -> "Artifact":
        """The artifact that `record` names, exactly as this one read it."""
        found = self.unchecked_input(record)
        if not found.is_or_grew_from(record):
            raise self.changed(found.path)
        if self.kind in SHARDED_KINDS and len(self.shards) in found.manifest.revisions:
            return found.at(found.manifest.revisions.index(len(self.shards)) + 1)  # shard for shard
        return found.at(record.revision)

    def inputs(self) -> list["Artifact"]:
        return [self.input(record) for record in self.manifest.inputs]

    @cached_property
    def first_input(self) -> "Artifact":
        """Checked once, since that reads the index of every shard."""
        return self.input(self.manifest.inputs[0])

    def models_behind(self) -> Iterator["Artifact"]:
        """This model, and then those that it started from. Raises if one has gone or changed."""
        yield self
        for record in self.manifest.inputs:
            if record.kind == "model":
                yield from self.input(record).models_behind()

    def lineage(self) -> Iterator["Artifact"]:
        """This artifact and those of its ancestors that still exist, nearest first, unchecked."""
        queue = [self]
        for artifact in queue:
            yield artifact
            paths = map(artifact.input_path, artifact.manifest.inputs)
            queue += [Artifact.peek(path) for path in paths if (path / MANIFEST).is_file()]
