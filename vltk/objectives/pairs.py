"""Which caption meets which image."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vltk.batches.loader import Batch


@dataclass(frozen=True)
class Pairs:
    texts: np.ndarray  # [pairs], places in the global batch
    images: np.ndarray  # [pairs], sequences of the batch's visual streams
    matched: np.ndarray  # [pairs], bool

    @property
    def labels(self) -> np.ndarray:
        """The matching head's targets."""
        return self.matched


def belongs(batch: Batch, places: np.ndarray) -> np.ndarray:
    """[places, global batch]: whether the batch gives this image that text, under any copy of either."""
    tokens, size = batch.tokens.tobytes(), batch.tokens.itemsize
    numbers: dict[bytes, int] = {}
    bounds = pairwise((batch.text.layout.offsets * size).tolist())
    texts = np.array([numbers.setdefault(tokens[start:stop], len(numbers)) for start, stop in bounds])
    images = np.unique(batch.image_ids, return_inverse=True)[1]
    paired = np.zeros((images.max() + 1, len(numbers)), bool)
    paired[images, texts] = True
    return paired[images[places]][:, texts]


def true_pairs(batch: Batch) -> Pairs:
    return Pairs(batch.places, np.arange(len(batch.places)), np.ones(len(batch.places), bool))


def swap_half(batch: Batch, scores: np.ndarray | None = None) -> Pairs:
    """A pair per image: with its own text or, half of the time, with a wrong one."""
    wrong, found = wrong_texts(batch, scores)
    swapped = found & (batch.draws.uniform("swap", batch.places) < 0.5)
    return Pairs(np.where(swapped, wrong, batch.places), np.arange(len(wrong)), ~swapped)


def true_and_false(batch: Batch, scores: np.ndarray | None = None) -> Pairs:
    """Each image with its own text, then each with a wrong one."""
    wrong, found = wrong_texts(batch, scores)
    images = np.concatenate([np.arange(len(wrong)), np.flatnonzero(found)])
    return Pairs(np.concatenate([batch.places, wrong[found]]), images, np.arange(len(images)) < len(wrong))


def wrong_texts(batch: Batch, scores: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """For each image a text that is not its own, and whether the batch has one.

    It is drawn at random, or else is the highest of `scores`, which are [images, global batch].
    """
    allowed = ~belongs(batch, batch.places)
    choices = allowed.sum(1)
    if scores is not None:
        return np.where(allowed, scores, -np.inf).argmax(1), choices > 0
    choice = batch.draws.below(choices, "negative", batch.places)
    return (allowed.cumsum(1) > choice[:, None]).argmax(1), choices > 0
