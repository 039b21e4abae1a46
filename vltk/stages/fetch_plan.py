"""Which rows of a source go into which shard, and what has become of each so far.

A row's key is its position in `ordered_rows`, which no limit changes. Each raise of the limit adds a block of
rows, cut into shards. Shards outside the blocks hold second tries, and a key's last row counts.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from vltk.sources.source import TRAIN, Listing, Row
from vltk.store.shards import SUCCESS, Shard

TRAINING_ROWS_A_ROUND = 9
# Enough shards to keep many workers busy here and in later stages, and few enough to be read in long runs.
SHARDS_WANTED, FEWEST_ROWS, MOST_ROWS = 32, 16, 2000


def ordered_rows(listing: Listing, splits: Mapping[str, str]) -> Iterator[Row]:
    """One row of each other split to nine of the training split, so that any limit leaves something held out.

    `splits` maps those of the listing that are wanted to their names in the dataset.
    """
    streams = {
        name: listing.rows(split) for split, name in sorted(splits.items(), key=lambda s: s[1] != TRAIN)
    }
    while streams:
        for name in [*streams, *[TRAIN] * (TRAINING_ROWS_A_ROUND - 1)]:
            if name in streams and (row := next(streams[name], None)):
                yield row._replace(split=name)
            else:
                streams.pop(name, None)


def shard_rows(rows: int) -> int:
    return min(max(math.ceil(rows / SHARDS_WANTED), FEWEST_ROWS), MOST_ROWS)


class Block(NamedTuple):
    start: int
    stop: int
    first_shard: int
    shard_rows: int


@dataclass
class Plan:
    """Kept in the manifest, and saved before any of its shards is written."""

    blocks: list[Block] = field(default_factory=list)
    shards: int = 0
    is_whole_source: bool = False

    def __post_init__(self) -> None:
        self.blocks = [Block(*block) for block in self.blocks]

    @property
    def rows(self) -> int:
        return self.blocks[-1].stop if self.blocks else 0

    def grow_to(self, rows: int) -> None:
        if (added := rows - self.rows) > 0:
            self.blocks.append(Block(self.rows, rows, self.shards, shard_rows(added)))
            self.shards += math.ceil(added / shard_rows(added))

    def first_tries(self) -> dict[int, range]:
        """The positions in each shard of the blocks."""
        return {
            number: range(start, min(start + block.shard_rows, block.stop))
            for block in self.blocks
            for number, start in enumerate(
                range(block.start, block.stop, block.shard_rows), block.first_shard
            )
        }

    def second_tries(self, positions: list[int], finished: Collection[int]) -> dict[int, list[int]]:
        """Share `positions` among the shards that an interrupted run left unwritten, and new ones."""
        taken = {*finished, *self.first_tries()}
        numbers = [number for number in range(self.shards) if number not in taken]
        while len(numbers) * MOST_ROWS < len(positions) or len(numbers) < min(len(positions) // 100, 8):
            numbers.append(self.shards)
            self.shards += 1
        size = math.ceil(len(positions) / max(len(numbers), 1))
        return {number: positions[at * size : (at + 1) * size] for at, number in enumerate(numbers)}


class Ledger:
    """The outcome of every row in the finished shards, in a byte a row."""

    def __init__(self, shards: Iterable[Shard], rows: int) -> None:
        self.finished: set[int] = set()
        self.examples: dict[str, str] = {}  # a failure of each class
        self.held_out: set[str] = set()  # see `Holdout`
        self.splits: Counter[str] = Counter()  # stored images
        self._classes = ["", SUCCESS]
        self._codes = bytearray(rows)
        for shard in shards:
            if shard.is_finished():
                self._read(shard)

    def _read(self, shard: Shard) -> None:
        self.finished.add(shard.number)
        columns = ["key", "failure", "split", "group", "sha256", "url", "error_message"]
        for key, failure, split, group, sha256, url, message in zip(
            *shard.index(columns).to_pydict().values(), strict=True
        ):
            if failure is None:
                self.splits[split] += 1
                if split == "val":
                    self.held_out.add(group or sha256)
            elif failure not in self._classes:
                self._classes.append(failure)
                self.examples[failure] = f"{url[:100]}: {message[:200]}"
            self._codes[int(key)] = self._classes.index(failure or SUCCESS)

    @property
    def stored(self) -> int:
        return self.splits.total()

    @property
    def failures(self) -> dict[str, int]:
        """Rows by failure class, the commonest first."""
        counts = Counter(
            {name: self._codes.count(code) for code, name in enumerate(self._classes) if code > 1}
        )
        return dict((+counts).most_common())

    def is_stored(self, position: int) -> bool:
        return self._codes[position] == 1

    def failed_with(self, classes: Collection[str]) -> list[int]:
        codes = {code for code, name in enumerate(self._classes) if name in classes}
        return [position for position, code in enumerate(self._codes) if code in codes] if codes else []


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
