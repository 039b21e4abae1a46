import numpy as np
import pytest

from vltk.batches.draws import Draws

PLACES = np.arange(20_000)


def test_a_draw_does_not_depend_on_what_is_drawn_beside_it():
    assert Draws(1, 2).uniform("x", PLACES, 5)[17] == Draws(1, 2).uniform("x", 17, [4, 5])[1]


def test_draws_are_uniform():
    assert np.bincount(Draws(0, 0).below(10, "x", PLACES)) == pytest.approx(2000, rel=0.08)


@pytest.mark.parametrize(
    "other",
    [
        Draws(2, 1).uniform("x", PLACES),
        Draws(1, 3).uniform("x", PLACES),
        Draws(1, 2).uniform("y", PLACES),
        Draws(1, 2).uniform("x", PLACES + 1),
    ],
    ids=["seed and step swapped", "step", "purpose", "place"],
)
def test_draws_are_unrelated_when_anything_differs(other):
    assert abs(np.corrcoef(Draws(1, 2).uniform("x", PLACES), other)[0, 1]) < 0.03
