"""Whether one way of training beats another, given that both the seeds and the examples were drawn by chance.

A mean score has two sources of error. The seeds' is known only from the few runs, and the examples' is
known well, from a bootstrap. Each is scaled by its own t quantile before they are added in squares
(Banerjee's interval), which holds its level whichever is the larger. One t with pooled degrees of freedom
does not: it is too sure whenever two or three seeds happen to agree.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

LEVEL = 0.05
LEAST_P = 1e-12


@dataclass(frozen=True)
class Runs:
    """One variant's scores. Runs that are compared share their resamples of the examples."""

    seeds: Sequence[Hashable]
    scores: np.ndarray  # [runs]
    resampled: np.ndarray | None = None  # [runs, resamples], if the measure is known for each example
    clusters: int = 0  # of examples, which is what was resampled
    is_share: bool = False  # if it is not known for each, but is a percentage of them or of their parts


class Error(NamedTuple):
    variance: float
    degrees: int


@dataclass(frozen=True)
class Mean:
    value: float
    errors: Sequence[Error]  # independent of each other
    floor: Sequence[Error]  # the examples' whole error: seeds that happen to tie do not make it any less

    def margin(self, level: float) -> float:
        return math.sqrt(
            max(
                sum(variance * stdtrit(degrees, level / 2) ** 2 for variance, degrees in errors)
                for errors in (self.errors, self.floor)
            )
        )

    @property
    def interval(self) -> tuple[float, float] | None:
        margin = self.margin(LEVEL)
        return (self.value - margin, self.value + margin) if self.errors else None

    @property
    def p(self) -> float | None:
        """Two-sided, against 0: the level at which the interval just reaches it."""
        if not self.errors:
            return None
        if math.isclose(self.value, 0, abs_tol=1e-9):
            return 1.0
        if self.margin(LEAST_P) <= abs(self.value):
            return LEAST_P
        power = brentq(lambda power: self.margin(math.exp(power)) - abs(self.value), math.log(LEAST_P), 0)
        return math.exp(power)


def mean_of(runs: Runs) -> Mean:
    return _with_least_error(_sum_of([runs]), [runs])


def difference(first: Runs, second: Runs) -> Mean:
    """Paired by example, and by seed too if both have the same seeds."""
    return _with_least_error(_gap(first, second), [first, second])


def _with_least_error(mean: Mean, variants: Sequence[Runs]) -> Mean:
    """Shares of few examples move in large steps, so seeds often tie. The least error is a binomial's."""
    count = variants[0].clusters
    if count < 2 or not all(one.is_share for one in variants):
        return mean
    shares = [(count * np.clip(one.scores.mean() / 100, 0, 1) + 1) / (count + 2) for one in variants]
    return replace(mean, floor=[Error(100**2 * sum(one * (1 - one) for one in shares) / count, count - 1)])


def _gap(first: Runs, second: Runs) -> Mean:
    has_examples = first.resampled is not None and second.resampled is not None
    ours, theirs = (one.resampled if has_examples else None for one in (first, second))
    if list(first.seeds) == list(second.seeds):
        gaps = None if ours is None or theirs is None else ours - theirs
        return _sum_of([Runs(first.seeds, first.scores - second.scores, gaps, first.clusters)])
    negated = Runs(second.seeds, -second.scores, None if theirs is None else -theirs, second.clusters)
    return _sum_of([Runs(first.seeds, first.scores, ours, first.clusters), negated])


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them is at most the level."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[order.argsort()].tolist()


def _sum_of(groups: Sequence[Runs]) -> Mean:
    """Of the means of independent groups of runs."""
    value = float(sum(one.scores.mean() for one in groups))
    errors = [Error(_of_mean(one.scores), len(one.scores) - 1) for one in groups if len(one.scores) > 1]
    resampled, clusters = [one.resampled for one in groups if one.resampled is not None], groups[0].clusters
    if not resampled or clusters < 2:
        return Mean(value, errors, [])
    is_defined = np.isfinite(np.concatenate(resampled)).all(0)
    resampled = [one[:, is_defined] for one in resampled]
    unbiased = clusters / (clusters - 1)
    whole = unbiased * float(np.var(sum(one.mean(0) for one in resampled), ddof=1))
    # A run's luck on particular examples is in both errors, and is counted with the seeds'.
    luck = unbiased * sum(_of_mean(one - one.mean(1, keepdims=True)) for one in resampled if len(one) > 1)
    return Mean(value, [*errors, Error(max(whole - luck, 0), clusters - 1)], [Error(whole, clusters - 1)])


def _of_mean(values: np.ndarray) -> float:
    """The variance of the mean over the first axis."""
    return float(values.var(0, ddof=1).mean() / len(values))
