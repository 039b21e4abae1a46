"""Random numbers that are pure functions of the seed, the step and a sample's place in the global batch."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: np.ndarray, counter: ArrayLike) -> np.ndarray:
    """Output number `counter` of the SplitMix64 generator that starts from `state`."""
    bits = state + (np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)) * GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@dataclass(frozen=True)
class Draws:
    """No state is kept, so a draw is the same whichever process makes it and whatever else is drawn."""

    seed: int
    step: int

    def uniform(self, purpose: str, *coordinates: ArrayLike) -> np.ndarray:
        """A number in [0, 1) for each point. `coordinates` broadcast: a place, then a position, say."""
        bits = np.zeros(1, np.uint64)
        for counter in (self.seed, self.step, zlib.crc32(purpose.encode()), *coordinates):
            bits = _mix(bits, counter)
        return (bits >> np.uint64(11)) * 2.0**-53

    def gumbel(self, purpose: str, *coordinates: ArrayLike) -> np.ndarray:
        """Noise for logits, after which the highest is a draw from their softmax."""
        return -np.log(-np.log(self.uniform(purpose, *coordinates) + 1e-300))

    def below(self, limit: ArrayLike, purpose: str, *coordinates: ArrayLike) -> np.ndarray:
        return (self.uniform(purpose, *coordinates) * np.asarray(limit)).astype(np.int64)
