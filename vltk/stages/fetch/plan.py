"""Which rows of a source go into which shard.

A row's key is its position in `ordered_rows`, which no limit changes. Each raise of the limit adds a block of
rows, cut into shards. The shards outside the blocks hold second tries.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import accumulate, groupby, islice
from typing import NamedTuple, Self

from vltk.sources.source import TRAIN, Listing, Row
from vltk.stages.fetch.examples import carried_by_last
from vltk.store.output import Output

TRAINING_ROWS_A_ROUND = 9
# Enough shards to keep many workers busy here and in later stages, and few enough to be read in long runs.
SHARDS_WANTED, FEWEST_ROWS = 32, 16


def ordered_rows(listing: Listing, splits: Mapping[str, str]) -> Iterator[Row]:
    """One row of each other split to nine of the training split, so that any limit leaves something held out.

    `splits` maps those of the listing that are wanted to their names in the dataset.
    """
    return carried_by_last(lambda: _interleaved(listing, splits))


def _interleaved(listing: Listing, splits: Mapping[str, str]) -> Iterator[Row]:
    in_order = sorted(splits.items(), key=lambda s: (s[1] != TRAIN, s))
    streams = {name: _by_file(listing.rows(split), listing.has_clips) for split, name in in_order}
    while streams:
        for name in [*streams, *[TRAIN] * (TRAINING_ROWS_A_ROUND - 1)]:
            if name in streams and (rows := next(streams[name], None)):
                yield from (row._replace(split=name) for row in rows)
            else:
                streams.pop(name, None)


def _by_file(rows: Iterator[Row], has_clips: bool) -> Iterator[list[Row]]:
    if not has_clips:
        return ([row] for row in rows)
    return (list(clips) for _, clips in groupby(rows, lambda row: row.location))


def shard_rows(rows: int, most: int) -> int:
    return min(max(math.ceil(rows / SHARDS_WANTED), FEWEST_ROWS), most)


class Block(NamedTuple):
    start: int
    stop: int
    first_shard: int
    shard_rows: int


@dataclass
class Plan:
    """Kept in the manifest, and saved before any of its shards is written."""

    blocks: list[Block]
    shards: int = 0
    is_whole_source: bool = False
    was_updated: bool = False  # if so, `Places` gives the rows their keys
    splits_by_clip: bool = False  # if not, its keys were given with each video's clips in one split

    @classmethod
    def of(cls, out: Output) -> Self:
        saved = out.manifest.details.get("plan", {"splits_by_clip": True})
        return cls(**saved | {"blocks": [Block(*block) for block in saved.get("blocks", ())]})

    def save(self, out: Output) -> None:
        out.manifest.details["plan"] = asdict(self)
        out.save()

    @property
    def rows(self) -> int:
        return self.blocks[-1].stop if self.blocks else 0

    def grow_to(self, rows: int, is_whole_source: bool, most: int, clips: Iterator[Row] | None) -> None:
        """Given the rows of `clips`, each shard is a block that ends with a video, which one worker reads."""
        self.is_whole_source = is_whole_source
        if (added := rows - self.rows) <= 0:
            return
        size = shard_rows(added, most)
        if clips is None:
            self.blocks.append(Block(self.rows, rows, self.shards, size))
            self.shards += math.ceil(added / size)
            return
        for stop in accumulate(map(len, _by_file(islice(clips, self.rows, rows), True)), initial=self.rows):
            if stop == rows or stop - self.rows >= size:
                self.blocks.append(Block(self.rows, stop, self.shards, stop - self.rows))
                self.shards += 1

    def first_tries(self) -> dict[int, range]:
        """The positions in each shard of the blocks."""
        return {
            number: range(start, min(start + block.shard_rows, block.stop))
            for block in self.blocks
            for number, start in enumerate(
                range(block.start, block.stop, block.shard_rows), block.first_shard
            )
        }

    def second_tries(
        self, positions: list[int], finished: Collection[int], after: int, most: int
    ) -> dict[int, list[int]]:
        """Share `positions` among the shards that an interrupted run left unwritten, and new ones.

        A row must follow any that it replaces, so the shards up to `after` are left empty.
        """
        taken = {*finished, *self.first_tries()}
        free = [number for number in range(self.shards) if number not in taken]
        numbers = [number for number in free if number > after]
        added = max(math.ceil(len(positions) / shard_rows(len(positions), most)) - len(numbers), 0)
        numbers += range(self.shards, self.shards + added)
        self.shards += added
        size = math.ceil(len(positions) / max(len(numbers), 1))
        shares = {number: positions[at * size : (at + 1) * size] for at, number in enumerate(numbers)}
        return {number: [] for number in free} | shares


def pick_rows(
    rows: Iterator[Row], wanted: Mapping[int, Iterable[int]]
) -> Iterator[tuple[int, dict[int, Row]]]:
    """Each shard's number with its rows by position. Positions must ascend from one shard to the next."""
    passed = 0
    for number, positions in wanted.items():
        picked = {}
        for position in positions:
            picked[position] = next(islice(rows, position - passed, None))
            passed = position + 1
        yield number, picked
