"""Media that datasets share is extracted once: its rows borrow the features that a sibling already holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.features import MODEL_NAMES
from vltk.features.interface import Row
from vltk.store import workspace
from vltk.store.artifact import Artifact
from vltk.store.manifest import MANIFEST
from vltk.store.members import place_columns
from vltk.store.paths import reference, store_of
from vltk.store.shards import BORROWED, MEMBERS, SUCCESS, Shard, finished

Place = tuple[Path, int, int, str | None]  # a tar, an offset and a size in it, and the source's SHA-256


def siblings(source: Artifact, output: Path, options: dict[str, Any]) -> Iterator[Artifact]:
    """Features of other datasets, made with these options, in the workspace or beside the input or output."""
    near = dict.fromkeys([output.parent, source.path.parent, workspace.home()])
    # What is put on a store must not come to depend on one machine's disk, nor the reverse.
    folders = [folder for folder in near if store_of(folder) == store_of(output)]
    for manifest in (path for folder in folders for path in sorted(folder.glob(f"*/{MANIFEST}"))):
        with suppress(VltkError, OSError):
            found = Artifact.open(manifest.parent, "features")
            if (
                meaning_of(found.manifest.options) == meaning_of(options)
                and found.path != output
                and source.path not in map(found.input_path, found.manifest.inputs)
            ):
                yield found


def meaning_of(options: dict[str, Any]) -> dict[str, Any]:
    """Without those for which the details speak: they have the weights' hash, and the precision used."""
    return {name: value for name, value in options.items() if name not in (*MODEL_NAMES, "precision")}


class Lenders:
    """Features artifacts, by the tars in which their media lie."""

    def __init__(self, artifacts: Iterable[Artifact], media: str) -> None:
        self.media_columns = ["key", BORROWED, *place_columns(MEMBERS[media]), "sha256"]
        # Pairs of a dataset's shard and its features.
        self.by_tar: dict[Path, list[tuple[Shard, Shard]]] = defaultdict(list)
        for features in artifacts:
            with suppress(VltkError):  # its dataset is gone, or is no longer the one that it read
                [dataset] = features.inputs()
                whole = {*finished(dataset.shards), *finished(features.shards)}
                for shard, made in zip(dataset.shards, features.shards, strict=True):
                    if shard in whole and made in whole:
                        for name in set(shard.stored([BORROWED])[BORROWED].to_pylist()):
                            self.by_tar[shard.tar_of(name)].append((shard, made))

    def rows_for(self, source: Shard, target: Shard) -> pa.Table:
        """Index rows for `target`, for those of its source's samples whose very bytes have been extracted."""
        wanted: dict[Place, list[str]] = defaultdict(list)
        for key, place in self.places(source) if self.by_tar else ():
            wanted[place].append(key)
        tars = sorted({place[0] for place in wanted})
        offsets = pa.array([place[1] for place in wanted], pa.int64())
        rows: list[Row] = []
        for shard, made in dict.fromkeys(pair for tar in tars for pair in self.by_tar.get(tar, ())):
            shared = {key: place for key, place in self.places(shard, offsets) if place in wanted}
            for row in made.index().filter(pc.field("key").isin(pa.array(shared, pa.string()))).to_pylist():
                tar = made.tar_of(row.get(BORROWED))
                if row["status"] == SUCCESS and tar.parent != target.folder:
                    loan = {BORROWED: reference(tar, target.folder)}
                    rows += [
                        {"tags": None} | row | loan | {"key": key}
                        for key in wanted.pop(shared[row["key"]], ())
                    ]
        return pa.Table.from_pylist(rows) if rows else pa.table({"key": pa.array([], pa.string())})

    def places(self, shard: Shard, offsets: pa.Array | None = None) -> Iterator[tuple[str, Place]]:
        index = shard.stored(self.media_columns)
        if offsets is not None:
            index = index.filter(pc.field(self.media_columns[2]).isin(offsets))
        for key, name, offset, size, sha256 in zip(*index.to_pydict().values(), strict=True):
            yield key, (shard.tar_of(name), offset, size, sha256)
