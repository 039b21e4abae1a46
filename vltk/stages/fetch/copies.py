"""Files that are already stored, by a dataset in the same folder or by an earlier revision of this one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from vltk.errors import VltkError
from vltk.sources.source import Row, Source
from vltk.stages.fetch.records import Recorder
from vltk.store.artifact import Artifact
from vltk.store.manifest import MANIFEST
from vltk.store.members import open_tar, place_columns, read_range
from vltk.store.shards import BORROWED, SUCCESS, Shard

LENDS = "lends"  # in the details of a dataset that draws on a shared collection: `Lenders.terms`


@dataclass(frozen=True)
class Copy:
    shard: Shard
    row: dict[str, Any]  # in that shard's index
    extension: str
    is_certain: bool = True  # that the source would give the same bytes. If not, they are read and compared
    is_borrowed: bool = False  # left where it is, and not written again

    @property
    def tar(self) -> Path:
        return self.shard.tar_of(self.row.get(BORROWED))

    @property
    def place(self) -> dict[str, int]:
        return {name: self.row[name] for name in place_columns(self.extension)}

    def read(self) -> bytes:
        with open_tar(self.tar) as tar:
            return read_range(tar, *self.place.values())


class _Stock(NamedTuple):
    shard: Shard
    index: pa.Table
    is_certain: bool
    is_borrowed: bool


@dataclass
class Lenders:
    """The datasets beside `folder` that store shared collections' files by the same recipe.

    A file is known by its first origin and its location. Only its owner lends it, so loans never chain.
    """

    folder: Path
    source: Source
    recorder: Recorder
    is_published: bool  # the files come from their publisher, and are not the user's own, which may differ
    self_contained: bool

    @property
    def terms(self) -> dict[str, Any]:
        """On which this dataset lends in its turn."""
        return {
            "collection": self.source.collection,
            "recipe": self.recorder.identity(),
            "published": self.is_published,
        }

    def could_spare(self) -> int:
        """At most how many files need no room, as far as can be told before their rows are known."""
        manifests = [dataset.manifest for dataset in self._datasets if self._may_depend_on(dataset)]
        alike = [
            manifest
            for manifest in manifests
            if manifest.details[LENDS]["collection"] == self.source.collection
        ]
        return max((manifest.counts[SUCCESS] for manifest in alike), default=0)

    def find(self, row: Row) -> Copy | None:
        if not (row.origins and self.recorder.extension) or row.problem or row.blur or row.hash:
            return None
        if not (found := self._files.get((row.origins[0], row.location))):
            return None
        stock, at = found
        [stored] = stock.index.slice(at, 1).to_pylist()
        return Copy(stock.shard, stored, self.recorder.extension, stock.is_certain, stock.is_borrowed)

    def _may_depend_on(self, dataset: Artifact) -> bool:
        """Another fetch of the same source is copied from: the user may well mean to delete it."""
        return (
            not self.self_contained
            and dataset.manifest.options.get("source") != self.source.identity["source"]
        )

    @cached_property
    def _datasets(self) -> list[Artifact]:
        found: list[Artifact] = []
        if not self.source.collection:
            return found
        for manifest in sorted(self.folder.parent.glob(f"*/{MANIFEST}")):
            with suppress(VltkError, OSError):
                dataset = Artifact.peek(manifest.parent)
                recipe = dataset.manifest.details.get(LENDS, {}).get("recipe")
                if dataset.path != self.folder and dataset.revision and recipe == self.recorder.identity():
                    found.append(dataset)
        return found

    @cached_property
    def _files(self) -> dict[tuple[str, str], tuple[_Stock, int]]:
        files = {}
        for stock in sorted(self._stocks(), key=lambda stock: (stock.is_borrowed, stock.is_certain)):
            named = stock.index.select(["origins", "url", BORROWED]).to_pydict().values()
            for at, (origins, location, borrowed) in enumerate(zip(*named, strict=True)):
                if origins and not borrowed:
                    files[origins[0], location] = stock, at
        return files

    def _stocks(self) -> Iterator[_Stock]:
        places = place_columns(self.recorder.extension or "")
        columns = [*self.recorder.schema.names, *places, "origins", BORROWED]
        for dataset in self._datasets:
            is_certain = self.is_published and dataset.manifest.details[LENDS]["published"]
            for shard in dataset.shards:
                with suppress(VltkError):  # a damaged neighbour only costs a download
                    index = dataset.stored_in(shard, columns)
                    ends = index[places[0]].to_numpy() + index[places[1]].to_numpy()
                    ends = ends[index[BORROWED].is_null()]
                    if shard.tar_path.is_file() and shard.tar_path.stat().st_size > ends.max(initial=0):
                        yield _Stock(shard, index, is_certain, self._may_depend_on(dataset))
