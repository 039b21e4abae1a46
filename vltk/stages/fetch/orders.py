"""What a worker is told about each shard: its rows, what they replace, and which need not be fetched."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from vltk.sources.source import TRAIN, Row
from vltk.stages.fetch.copies import Copy, Lenders
from vltk.stages.fetch.examples import shared_locations
from vltk.stages.fetch.holdout import VAL
from vltk.stages.fetch.places import Places
from vltk.stages.fetch.plan import pick_rows
from vltk.stages.fetch.records import Outcome, Recorder, key_of
from vltk.store.shards import SUCCESS, Shard


@dataclass(frozen=True)
class Order:
    shard: Shard
    rows: dict[int, Row]  # by position, as are the next two
    copies: dict[int, Copy] = field(default_factory=dict)
    replaces: dict[int, str | None] = field(default_factory=dict)  # each with any split that it is to keep
    keys: dict[str, str] = field(default_factory=dict)  # by location, for examples with several images

    def known_outcome(self, position: int, recorder: Recorder) -> Outcome | None:
        """That of a row whose file need not be read at all."""
        copy = self.copies.get(position)
        return recorder.outcome_from(self.rows[position], copy.row) if copy and copy.is_certain else None

    def locations_to_read(self, recorder: Recorder) -> Iterator[str]:
        for position, row in self.rows.items():
            if not (row.problem or self.known_outcome(position, recorder)):
                yield row.location


@dataclass
class Orders:
    shard: Callable[[int], Shard]
    rows: Callable[[], Iterator[Row]]  # all that the dataset has, in the order of their keys
    lenders: Lenders
    places: Places | None
    holds_out: bool
    copies_changed_rows: bool  # whose files are as they were, whatever has changed in them

    def of(self, rounds: Iterable[Mapping[int, Iterable[int]]], changed: Collection[int]) -> Iterator[Order]:
        """Each round has positions by shard number."""
        for tries in rounds:
            for number, rows in pick_rows(self.rows(), tries):
                order = Order(self.shard(number), rows)
                for position, row in rows.items():
                    if self.places and position in changed:
                        self._replace(order, position, self.places)
                    if copy := self.lenders.find(row):
                        order.copies[position] = copy
                    if row.examples:
                        order.keys.update(
                            (at, self._keys[at]) for at in shared_locations(row) if at in self._keys
                        )
                yield order

    def _replace(self, order: Order, position: int, places: Places) -> None:
        (shard, earlier), row = places.earlier(position), order.rows[position]
        # Its hash would choose afresh, and a retouched photo must not cross from one split to the other.
        is_drawn = (
            self.holds_out and row.split == TRAIN and not row.group and earlier["split"] in (TRAIN, VAL)
        )
        order.replaces[position] = (
            earlier["split"] if is_drawn and places.changes[position].has_new_file else None
        )
        if self.copies_changed_rows and earlier["status"] == SUCCESS:
            order.copies[position] = Copy(shard, earlier, self.lenders.recorder.extension or "")

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {row.location: key_of(position) for position, row in enumerate(self.rows())}
