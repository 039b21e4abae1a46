import numpy as np
import pytest
from pytest import approx
from scipy import stats

from benchmarks.noise import WORLDS, share_found
from vltk.metrics.differences import Runs, difference, holm, mean_of
from vltk.metrics.measures import estimate, mean


def runs_of(hits, clusters=None):
    """From [runs, examples], through the real bootstrap."""
    scored = [estimate({"accuracy": mean(row)}, {}, clusters, intervals=False) for row in hits]
    resampled = np.stack([one.tally.resampled(["accuracy"])["accuracy"] for one in scored])
    scores = np.array([one.scores["accuracy"] for one in scored])
    return Runs(range(len(hits)), scores, resampled, scored[0].tally.clusters)


def test_totals_alone_get_the_paired_t_test():
    first, second = np.array([71.0, 64.2, 68.9, 75.0]), np.array([69.5, 63.9, 66.0, 72.1])
    gap, expected = difference(Runs(range(4), first), Runs(range(4), second)), stats.ttest_rel(first, second)
    assert gap.p == approx(expected.pvalue)
    assert gap.interval == approx(tuple(expected.confidence_interval()))


def test_one_seed_gets_the_paired_test_of_the_examples_in_which_an_images_stay_together():
    random = np.random.default_rng(0)
    first = random.random(300)
    second = first + random.normal(0.01, 0.1, 300)
    expected = 100 * np.ptp(stats.ttest_rel(first, second).confidence_interval())
    gap = difference(*(runs_of([one.repeat(4)], np.arange(300).repeat(4)) for one in (first, second)))
    assert np.ptp(gap.interval) == approx(expected, rel=0.07)
    assert np.ptp(mean_of(runs_of([first])).interval) > 2 * expected


def test_seeds_that_tie_by_chance_do_not_make_a_small_sample_sure():
    hits = np.zeros((3, 12))
    hits[range(3), range(3)] = 1
    assert difference(runs_of(hits), runs_of(0 * hits)).p > 0.05


def test_shares_that_are_kept_as_totals_are_seldom_found_to_differ_by_tying():
    random, found = np.random.default_rng(0), []
    for hits in random.binomial(65, 0.03, (400, 2, 2)):
        first, second = (Runs([0, 1], 100 * own / 65, clusters=30, is_share=True) for own in hits)
        found.append(difference(first, second).p < 0.05)
    assert np.mean(found) < 0.05
    low, high = (Runs([0, 1], np.full(2, score), clusters=30, is_share=True) for score in (10, 80))
    assert difference(high, low).p < 0.001


def test_equal_runs_do_not_differ_and_a_lone_total_has_no_test():
    runs = runs_of(np.random.default_rng(0).random((2, 20)))
    assert difference(runs, runs).p == 1
    lone = difference(Runs([0], np.ones(1)), Runs([0], np.zeros(1)))
    assert (lone.value, lone.p, lone.interval) == (1, None, None)


def test_holm_multiplies_the_least_by_the_most_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.6]) == approx([0.09, 0.04, 0.09, 0.6])
    assert holm([0.6, 0.7]) == [1, 1]
    assert holm([]) == []


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("design", [{"seeds": 2}, {"seeds": (2, 5)}, {"seeds": 3, "variants": 3}])
def test_equal_variants_are_seldom_found_to_differ(world, design):
    assert share_found(WORLDS[world], trials=150, **design) < 9


def test_the_examples_alone_would_mistake_luck_for_a_difference():
    assert share_found(WORLDS["Seeds matter much"], 3, 100, uses_seeds=False) > 25


def test_a_true_gain_is_found_even_if_it_is_no_larger_than_the_luck_that_the_seeds_share():
    assert share_found(WORLDS["A seed's luck is shared"], 5, 100, gain=5) > 80
