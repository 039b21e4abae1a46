from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vltk.metrics import retrieval
from vltk.metrics.retrieval import CUTOFFS, chance_recalls, folds, rank, rank_in_blocks, ranks, reranked

# Four captions of three images: the first image has two.
RIGHT = np.array([0, 0, 1, 2])[:, None] == np.arange(3)
SCORES = np.array([[0.9, 0.1, 0.2], [0.3, 0.5, 0.4], [0.6, 0.6, 0.1], [0.0, 0.7, 0.3]])


def test_a_worked_example_with_a_tie_and_uneven_caption_counts():
    assert ranks(SCORES, RIGHT).tolist() == [1, 3, 2, 2]
    assert ranks(SCORES.T, RIGHT.T).tolist() == [1, 2, 2]


def test_a_constant_model_ranks_last():
    assert ranks(np.zeros((4, 3)), RIGHT).tolist() == [3, 3, 3, 3]


def test_scores_that_are_not_numbers_are_refused():
    with pytest.raises(ValueError, match="finite"):
        ranks(np.full((4, 3), np.nan), RIGHT)


def test_chance_is_what_random_scores_get():
    right = np.tile(np.arange(40) < 5, (20_000, 1))
    placed = ranks(np.random.default_rng(0).random(right.shape), right)
    assert [(placed <= cutoff).mean() for cutoff in CUTOFFS] == pytest.approx(
        chance_recalls(np.array([5]), 40)[0], abs=0.01
    )


@given(st.integers(1, 500), st.integers(1, 120))
def test_every_image_is_queried_once_in_a_full_gallery(images, size):
    dealt = folds(images, size)
    assert [image for _, queried in dealt for image in queried] == list(range(images))
    assert all(
        len(gallery) == min(size, images) and set(queried) <= set(gallery) for gallery, queried in dealt
    )


@given(st.integers(0, 1000), st.sampled_from([1, 7, 300, 700]), st.sampled_from([2, 50, 10**6]))
def test_ranking_in_blocks_equals_sorting_each_row_with_the_wrong_first(seed, width, levels):
    rng = np.random.default_rng(seed)
    scores, items = rng.integers(levels, size=(9, width)).astype(np.float32), rng.integers(40, size=width)
    queries = rng.choice(items, 9)
    with patch.object(retrieval, "SCORES_AT_ONCE", 4 * width):
        found = rank_in_blocks(scores.__getitem__, queries, items, 10)
    for row, query, placed, top, tied in zip(scores, queries, *found, strict=True):
        order = sorted(range(width), key=lambda at: (-row[at], items[at] == query))
        assert top.tolist() == order[:10]
        assert placed == 1 + items[order].tolist().index(query)
        assert tied == (placed > 1 and row[order[placed - 2]] == row[order[placed - 1]])


def test_reranking_orders_the_shortlist_and_leaves_the_rest_behind_it():
    right = np.array([[0, 1, 0, 0], [0, 0, 0, 1]], bool)
    first = rank(np.array([[4.0, 3, 2, 1]] * 2), right)
    second = reranked(first, np.array([[-9.0, -8]] * 2), right[:, :2])
    assert second.ranks.tolist() == [1, 4] and second.tops.tolist() == [[1, 0, 2, 3]] * 2
