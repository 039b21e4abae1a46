"""Sample order: a block shuffle that is a pure function of the seed and the step."""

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
    start, stop = batch * batch_size, (batch + 1) * batch_size
    windows = range(start // WINDOW, (stop - 1) // WINDOW + 1)
    parts = [
        _window(examples, seed, epoch, n)[max(start - n * WINDOW, 0) : stop - n * WINDOW] for n in windows
    ]
    return np.concatenate(parts)


@lru_cache(maxsize=4)
def _window(examples: int, seed: int, epoch: int, number: int) -> np.ndarray:
    epoch_rng = np.random.default_rng([seed, epoch])
    blocks = epoch_rng.permutation(examples // BLOCK)
    blocks = np.append(blocks, len(blocks))  # the short block comes last, so that other windows are full
    slots = np.arange(number * WINDOW, min((number + 1) * WINDOW, examples))
    # Turning the whole range moves the blocks' edges, and the short block, in every epoch.
    members = (blocks[slots // BLOCK] * BLOCK + slots % BLOCK + epoch_rng.integers(examples)) % examples
    return np.random.default_rng([seed, epoch, number + 1]).permutation(members)
