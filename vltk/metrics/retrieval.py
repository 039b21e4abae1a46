"""Recall at k, between texts and images, where an image may have several texts."""

from math import comb

import numpy as np

CUTOFFS = (1, 5, 10)
TIE_RULE = "pessimistic: a wrong item that ties with the right one ranks ahead of it"


def ranks(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each row, the rank from 1 of its best right column. Both arguments are [queries, gallery]."""
    if not np.isfinite(scores).all():
        raise ValueError("scores must be finite")
    best = np.where(right, scores, -np.inf).max(1, keepdims=True)
    return 1 + ((scores >= best) & ~right).sum(1)


def chance_recalls(right: np.ndarray) -> np.ndarray:
    """[queries, cutoffs]: the probability that a random ranking has a right item within each cutoff."""
    gallery = right.shape[1]
    tops = [min(cutoff, gallery) for cutoff in CUTOFFS]
    rows = [[1 - comb(gallery - count, top) / comb(gallery, top) for top in tops] for count in right.sum(1)]
    return np.array(rows).reshape(-1, len(CUTOFFS))


def folds(images: int, size: int) -> list[tuple[range, range]]:
    """The images of each gallery, and those among them that are queried.

    Every image is queried once, and every gallery is full: the last borrows from the one before it.
    """
    ends = [(start, min(start + size, images)) for start in range(0, images, size)]
    return [(range(max(stop - size, 0), stop), range(start, stop)) for start, stop in ends]
