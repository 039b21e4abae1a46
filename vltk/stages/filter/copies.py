"""The rules that compare samples with one another: duplicates, and other datasets' held-out images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.identity import COLUMNS, origins_of
from vltk.errors import UsageError
from vltk.stages.filter.likeness import Likeness
from vltk.stages.filter.notes import Notes
from vltk.stages.filter.rules import Verdicts
from vltk.stages.filter.shards import HASHES, Hashing
from vltk.store.artifact import Artifact
from vltk.store.parquet import concat, read_parquet
from vltk.store.shards import Shard
from vltk.store.splits import TRAINING, resolve_splits

OWN_HASHES = "hashes"


def is_held_out(dataset: Artifact, shard: Shard, splits: Sequence[str] = ()) -> np.ndarray:
    """For each stored sample, whether it or an example of it is in `splits`, or else out of training."""

    def is_chosen(rows: pa.Table) -> pa.ChunkedArray:
        names = rows["split"].cast(pa.string())
        if splits:
            return pc.is_in(names, pa.array(splits))
        return pc.invert(pc.match_substring_regex(names, TRAINING.pattern, ignore_case=True)).fill_null(False)

    rows = dataset.stored_in(shard, ["key", "split"])
    found = is_chosen(rows).to_numpy()
    for name in shard.table_names():
        examples = shard.table(name, ["media", "split"])
        found = (
            found
            | pc.is_in(rows["key"], pc.list_flatten(examples["media"].filter(is_chosen(examples)))).to_numpy()
        )
    return found


def own_hashings(dataset: Artifact, verdicts: dict[Shard, Verdicts], notes: Notes) -> Iterator[Hashing]:
    """A held-out image is hashed even if it is dropped, so that its copies are found."""
    for shard, each in verdicts.items():
        keys = each.keys.filter(each.is_kept | is_held_out(dataset, shard))
        yield Hashing(shard, keys, notes.path(OWN_HASHES, shard))


def _with_hashes(rows: pa.Table, notes: Notes, topic: str, shard: Shard) -> pa.Table:
    path = notes.path(topic, shard)
    hashes = read_parquet(path) if path.exists() else HASHES.empty_table()
    hashes = hashes.take(pc.index_in(rows["key"], hashes["key"]))
    return rows.append_column("phash", hashes["phash"]).append_column("colours", hashes["colours"])


def _ids(rows: pa.Table) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Names that mean one picture in every dataset, each with the number of its row."""
    yield origins_of(rows)
    urls = rows["url"].cast(pa.string()).combine_chunks()
    numbers = np.flatnonzero(pc.match_substring_regex(urls, "^https?://").fill_null(False))
    yield numbers, urls.take(numbers)


class Excluded:
    """Another dataset's held-out images."""

    def __init__(self, dataset: Artifact, split: str | None, topic: str) -> None:
        self.dataset, self._topic = dataset, topic
        tables = [dataset.table(name, ["split"]) for name in dataset.table_names()] if split else []
        available = concat([dataset.stored(["split"]), *tables])["split"].unique().drop_null().to_pylist()
        splits = resolve_splits(split, available) if split else ()
        self._parts = {
            shard: dataset.stored_in(shard, ["key", *COLUMNS]).filter(is_held_out(dataset, shard, splits))
            for shard in dataset.shards
        }
        self.count = sum(map(len, self._parts.values()))
        if not self.count:
            raise UsageError(
                f"{dataset.path} holds nothing out: name some of {', '.join(available)} with --exclude-split."
            )

    def hashings(self, notes: Notes) -> Iterator[Hashing]:
        for shard, rows in self._parts.items():
            if len(rows):
                yield Hashing(shard, rows["key"], notes.path(self._topic, shard))

    def rows(self, notes: Notes) -> pa.Table:
        return concat(_with_hashes(rows, notes, self._topic, shard) for shard, rows in self._parts.items())


@dataclass
class Comparison:
    """All of a dataset's samples in one row, with those of `excluded` behind them.

    The shards that have no `verdicts` were settled by an earlier run, and come first.
    """

    dataset: Artifact
    verdicts: dict[Shard, Verdicts]
    excluded: Sequence[Excluded]
    notes: Notes
    distance: int

    def __post_init__(self) -> None:
        parts = [
            _with_hashes(
                self.dataset.stored_in(shard, ["key", "sha256", "split"]), self.notes, OWN_HASHES, shard
            )
            for shard in self.dataset.shards
        ]
        self._theirs = [other.rows(self.notes) for other in self.excluded]
        self._rows = concat([*parts, *(rows.select(["key", "sha256", "phash"]) for rows in self._theirs)])
        edges = np.cumsum([0, *map(len, parts), *map(len, self._theirs)])
        spans = list(map(slice, edges, edges[1:]))
        self._spans = dict(zip(self.dataset.shards, spans, strict=False))
        self._their_spans = spans[len(parts) :]
        self._is_held_out, self._was_kept = self._nobody(), self._nobody()
        for (shard, span), part in zip(self._spans.items(), parts, strict=True):
            self._is_held_out[span] = is_held_out(self.dataset, shard)
            self._was_kept[span] = shard not in self.verdicts and self.notes.were_kept(shard, part["key"])

    def exclude(self) -> None:
        for other, rows, span in zip(self.excluded, self._theirs, self._their_spans, strict=True):
            # A dataset that excludes itself keeps its held-out images, and loses their copies.
            is_spared = self._is_held_out & (other.dataset.path == self.dataset.path)
            theirs = self._nobody()
            theirs[span] = True
            found = {
                "excluded_id": self._matches_by_id(rows, span.start),
                "excluded_content": self._contents.matches(theirs),
                "excluded_look": self._looks.matches(theirs),
            }
            for reason, matches in found.items():
                self._drop(
                    np.where(is_spared, -1, matches),
                    reason,
                    f"it is held out in {other.dataset.path.name} as",
                )

    def drop_duplicates(self, near: bool) -> None:
        kinds = {"duplicate": self._contents} | ({"near_duplicate": self._looks} if near else {})
        is_held_out = self._is_held_out
        for reason, likeness in kinds.items():
            # Even a held-out image that is dropped here may be scored from the unfiltered dataset.
            copies = np.where(is_held_out, -1, likeness.matches(is_held_out))
            self._drop(copies, "held_out_copy", "it is like the held-out")
            # Shards never change, so a latecomer that was already let into training cannot be held out.
            latecomers = np.where(is_held_out, likeness.matches(self._was_kept & ~is_held_out), -1)
            self._drop(latecomers, reason, "it is like the earlier training sample")
        splits = pc.dictionary_encode(self._rows["split"].combine_chunks()).indices.fill_null(0).to_numpy()
        groups = np.where(is_held_out, splits, -1)  # a test split does not lose images to a validation split
        for reason, likeness in kinds.items():
            self._drop(likeness.repeats(self._is_kept(), groups), reason, "it is like")

    @cached_property
    def _contents(self) -> Likeness:
        return Likeness.of_contents(self._rows["sha256"])

    @cached_property
    def _looks(self) -> Likeness:
        return Likeness.of_looks(self._rows["phash"], self._rows["colours"], self.distance)

    def _matches_by_id(self, theirs: pa.Table, first: int) -> np.ndarray:
        their_numbers, their_ids = zip(*_ids(theirs), strict=True)
        numbers, ids = first + np.concatenate(their_numbers), pa.concat_arrays(their_ids)
        found = np.full(len(self._rows), -1)
        for shard in self.verdicts:
            for own_numbers, own_ids in _ids(self.dataset.stored_in(shard, COLUMNS)):
                places = pc.index_in(own_ids, ids).fill_null(-1).to_numpy()
                found[self._spans[shard]][own_numbers[places >= 0]] = numbers[places[places >= 0]]
        return found

    def _nobody(self) -> np.ndarray:
        return np.zeros(len(self._rows), bool)

    def _is_kept(self) -> np.ndarray:
        is_kept = self._was_kept.copy()
        for shard, verdicts in self.verdicts.items():
            is_kept[self._spans[shard]] = verdicts.is_kept
        return is_kept

    def _drop(self, matches: np.ndarray, reason: str, phrase: str) -> None:
        keys = self._rows["key"].combine_chunks()
        for shard, verdicts in self.verdicts.items():
            own = matches[self._spans[shard]]
            details = np.full(len(own), None)
            details[own >= 0] = [f"{phrase} {key}" for key in keys.take(own[own >= 0]).to_pylist()]
            verdicts.drop(own >= 0, reason, details)
