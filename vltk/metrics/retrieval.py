"""Recall at k, between texts and images, where an image may have several texts."""

from collections.abc import Callable, Iterator
from math import comb
from typing import NamedTuple

import numpy as np

CUTOFFS = (1, 5, 10)
TIE_RULE = "pessimistic: a wrong item that ties with the right one ranks ahead of it"
SCORES_AT_ONCE = 1 << 23
LANES = 256  # enough for vector instructions, and for few of a row's best to share one


class Ranking(NamedTuple):
    ranks: np.ndarray  # [queries], of the best right item, from 1
    tops: np.ndarray  # [queries, count], the best items in order
    tied: np.ndarray  # [queries], whether a wrong item has exactly the score of the best right one


def ranks(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each row, the rank from 1 of its best right column. Both arguments are [queries, gallery]."""
    return rank(scores, right, 1).ranks


def rank(scores: np.ndarray, right: np.ndarray, count: int = max(CUTOFFS)) -> Ranking:
    """Both arguments are [queries, gallery], and few items are right."""
    if not np.isfinite(scores).all():
        raise ValueError("scores must be finite")
    rows, columns = np.divmod(np.flatnonzero(right), right.shape[1])
    own = scores[rows, columns]
    best = np.full(len(scores), -np.inf, np.result_type(scores, np.float32))
    np.maximum.at(best, rows, own)
    right_at_best = np.bincount(rows[own == best[rows]], minlength=len(scores))
    ahead = _row_counts(scores >= best[:, None]) - right_at_best
    tied = _row_counts(scores == best[:, None]) > right_at_best
    return Ranking(1 + ahead, best_columns(scores, count, right), tied)


def _row_counts(marks: np.ndarray) -> np.ndarray:
    """Counting along an axis is ten times slower."""
    return np.fromiter(map(np.count_nonzero, marks), np.int64, len(marks))


def best_columns(scores: np.ndarray, count: int, right: np.ndarray | None = None) -> np.ndarray:
    """[rows, count], best first. Among equals the wrong come first, and then the earlier."""
    height, width = scores.shape
    count, lanes = min(count, width), min(max(LANES, 4 * count), width)
    # The best of each lane bounds the row's best from below, which leaves few to sort.
    maxima = scores[:, : width - width % lanes].reshape(height, width // lanes, lanes).max(1)
    floors = np.partition(maxima, -count, axis=1)[:, -count]
    rows, columns = np.divmod(np.flatnonzero(scores >= floors[:, None]), width)
    ties = () if right is None else (right[rows, columns],)
    order = np.lexsort((*ties, -scores[rows, columns], rows))
    return columns[order][np.searchsorted(rows, np.arange(height))[:, None] + np.arange(count)]


def rank_in_blocks(
    scores_of: Callable[[slice], np.ndarray], queries: np.ndarray, items: np.ndarray, count: int
) -> Ranking:
    """Without holding the whole matrix. A query and an item belong together if they have equal numbers."""
    queries, items = queries.astype(np.int32), items.astype(np.int32)
    parts = [
        rank(scores_of(block), queries[block, None] == items, count)
        for block in blocks(len(queries), max(SCORES_AT_ONCE // len(items), 1))
    ]
    return Ranking(*map(np.concatenate, zip(*parts, strict=True)))


def reranked(first: Ranking, scores: np.ndarray, right: np.ndarray) -> Ranking:
    """With each query's first items, [queries, shortlist], ordered by new scores. The others stay behind."""
    size = scores.shape[1]
    second, is_found = rank(scores, right, size), right.any(1)
    tops = np.concatenate([np.take_along_axis(first.tops, second.tops, 1), first.tops[:, size:]], 1)
    return Ranking(
        np.where(is_found, second.ranks, first.ranks), tops, np.where(is_found, second.tied, first.tied)
    )


def blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def chance_recalls(right: np.ndarray, gallery: int) -> np.ndarray:
    """[queries, cutoffs]: the probability that a random ranking has a right item within each cutoff.

    `right` is how many of the gallery's items are right for each query.
    """
    counts, places = np.unique(right, return_inverse=True)
    tops = [min(cutoff, gallery) for cutoff in CUTOFFS]
    rows = [[1 - comb(gallery - count, top) / comb(gallery, top) for top in tops] for count in counts]
    return np.array(rows).reshape(-1, len(CUTOFFS))[places]


def folds(images: int, size: int) -> list[tuple[range, range]]:
    """The images of each gallery, and those among them that are queried.

    Every image is queried once, and every gallery is full: the last borrows from the one before it.
    """
    return [
        (range(max(one.stop - size, 0), one.stop), range(one.start, one.stop)) for one in blocks(images, size)
    ]
