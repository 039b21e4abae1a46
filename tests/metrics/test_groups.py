from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vltk.metrics.groups import groups_of


def rows(cells, cut=None):
    return {group.value: group.rows.tolist() for group in groups_of(cells, cut)}


def test_a_list_is_in_the_group_of_each_item_and_what_is_empty_is_missing():
    cells = [["a", "b", "a"], '["b"]', [], None, " ", [["a "], None], "[odd", float("nan"), "NA"]
    assert rows(cells) == {"NA": [8], "[odd": [6], "a": [0, 5], "b": [0, 1], None: [2, 3, 4, 7]}
    assert rows([True, "true", float(np.float32(0.1)), 2.0]) == {"0.1": [2], "2": [3], "true": [0, 1]}


@pytest.mark.parametrize("kind", [int, float, str])
def test_many_numbers_are_cut_into_ranges_however_they_were_saved(kind):
    cells = [*map(kind, range(20)), "n/a" if kind is str else None]
    fifths = {f"{low} to {low + 3}": [*range(low, low + 4)] for low in range(0, 20, 4)}
    assert rows(cells) == fifths | {None: [20]}
    assert list(rows(cells, 2)) == ["0 to 9", "10 to 19", None]
    assert len(rows(cells, "each")) == 21 and len(rows(cells[:12])) == 12


def test_names_made_of_digits_are_not_cut():
    keys = [f"{number:03}" for number in range(20)]
    assert len(rows(keys)) == 20
    with pytest.raises(ValueError, match="000"):
        rows(keys, 4)


@given(st.lists(st.none() | st.integers(-3, 3) | st.floats(-1e9, 1e9), min_size=1), st.integers(2, 9))
def test_ranges_hold_every_example_once_and_do_not_overlap(cells, count):
    groups = groups_of(cells, count)
    assert sorted(np.concatenate([group.rows for group in groups])) == list(range(len(cells)))
    spans = [group.span for group in groups if group.span]
    assert len(spans) <= count and all(a[1] < b[0] for a, b in pairwise(spans))
