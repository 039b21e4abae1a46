"""Sample order: a block shuffle that is a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

BLOCK = 64  # neighbours on disk, which stay in one window so that one stretch of a file serves them all
WINDOW = 1024 * BLOCK  # shuffled freely


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """Batches are always full. The few examples left over differ from epoch to epoch."""
    return examples // batch_size


def batch_examples(examples: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The examples of the global batch at `step`, counted from 0."""
    epoch, batch = divmod(step, steps_per_epoch(examples, batch_size))
    return _stretch(examples, seed, epoch, batch * batch_size, (batch + 1) * batch_size)


@dataclass(frozen=True)
class Order:
    """The order of a mixture, whose inputs' examples are numbered end to end.

    Each input runs through its own epochs, at a pace set by its weight. A batch is shared among the inputs of
    one modality, and the modalities take turns.
    """

    sizes: Sequence[int]
    weights: Sequence[float]
    modalities: Sequence[str]
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(sum(self.sizes), self.batch_size)

    def batch(self, step: int) -> np.ndarray:
        if len(self.sizes) == 1:
            return batch_examples(self.sizes[0], self.batch_size, self.seed, step)
        groups = [
            [at for at, own in enumerate(self.modalities) if own == modality]
            for modality in dict.fromkeys(self.modalities)
        ]
        totals = [sum(self.weights[at] for at in group) for group in groups]
        turns = zip(groups, _deal(step, totals), _deal(step + 1, totals), strict=True)
        group, turn = next((group, before) for group, before, after in turns if after > before)
        weights = [self.weights[at] for at in group]
        starts, stops = (_deal(count * self.batch_size, weights) for count in (turn, turn + 1))
        return np.concatenate(list(map(self._endless, group, starts, stops)))

    def _endless(self, at: int, start: int, stop: int) -> np.ndarray:
        size, parts = self.sizes[at], [np.empty(0, np.int64)]
        while start < stop:
            epoch, first = divmod(start, size)
            parts.append(_stretch(size, self.seed + at, epoch, first, min(first + stop - start, size)))
            start += len(parts[-1])
        return sum(self.sizes[:at]) + np.concatenate(parts)


def _deal(count: int, weights: Sequence[float]) -> list[int]:
    """Shares of `count` in proportion to `weights`, none of which falls as `count` grows."""
    shares, left = [], sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        shares.append(math.ceil(count * weight / left))
        count, left = count - shares[-1], left - weight
    return shares


def _stretch(examples: int, seed: int, epoch: int, start: int, stop: int) -> np.ndarray:
    windows = range(start // WINDOW, (stop - 1) // WINDOW + 1)
    parts = [
        _window(examples, seed, epoch, n)[max(start - n * WINDOW, 0) : stop - n * WINDOW] for n in windows
    ]
    return np.concatenate(parts)


@lru_cache(maxsize=64)
def _window(examples: int, seed: int, epoch: int, number: int) -> np.ndarray:
    epoch_rng = np.random.default_rng([seed, epoch])
    blocks = epoch_rng.permutation(examples // BLOCK)
    blocks = np.append(blocks, len(blocks))  # the short block comes last, so that other windows are full
    slots = np.arange(number * WINDOW, min((number + 1) * WINDOW, examples))
    # Turning the whole range moves the blocks' edges, and the short block, in every epoch.
    members = (blocks[slots // BLOCK] * BLOCK + slots % BLOCK + epoch_rng.integers(examples)) % examples
    return np.random.default_rng([seed, epoch, number + 1]).permutation(members)
