"""A score as a function of sums over examples, which is all that a bootstrap needs to resample it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES, SEED, TAIL = 1000, 0, 0.025
WEIGHTS_AT_ONCE = 1 << 20
INTERVAL = (
    f"95% percentile bootstrap of {RESAMPLES:,} resamples, in which examples of one image stay together"
)


@dataclass(frozen=True)
class Measure:
    counts: np.ndarray  # [examples, k]
    combine: Callable[[np.ndarray], np.ndarray]  # sums [samples, k] -> [samples], NaN where undefined
    classes: np.ndarray | None = None  # [examples], from 0: with them, the sums are [samples, classes, k]
    examples: np.ndarray | None = None  # whose each row of counts is, if an example has several


@dataclass(frozen=True)
class Scored:
    scores: dict[str, float]  # not rounded
    intervals: dict[str, tuple[float, float]]
    protocol: dict[str, Any]

    def report(self, task: str) -> dict[str, Any]:
        """What `scores.json` holds, with the digits that papers print."""
        digits = {name: 3 if name == "mae" else 2 for name in self.scores}
        scores = {name: round(value, digits[name]) for name, value in self.scores.items()}
        intervals = {
            name: [round(end, digits[name]) for end in ends] for name, ends in self.intervals.items()
        }
        return {"task": task, "scores": scores, "protocol": self.protocol | {"intervals": intervals}}


def columns(*values: ArrayLike) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*values), axis=1).astype(np.float64)


def ratio(found: ArrayLike, among: ArrayLike, scale: float = 100) -> Measure:
    """The sum of `found` over the sum of `among`."""
    return Measure(columns(found, among), lambda sums: scale * sums[:, 0] / sums[:, 1])


def mean(values: ArrayLike, where: ArrayLike = True, scale: float = 100) -> Measure:
    return ratio(np.where(where, values, 0), where, scale)


def median(values: np.ndarray, where: ArrayLike = True) -> Measure:
    """Of an even number, the mean of the middle two."""
    distinct, classes = np.unique(values, return_inverse=True)

    def combine(sums: np.ndarray) -> np.ndarray:
        so_far = sums[..., 0].cumsum(1)
        half = so_far[:, -1:] / 2
        return (distinct[(so_far >= half).argmax(1)] + distinct[(so_far > half).argmax(1)]) / 2

    return Measure(columns(np.broadcast_to(where, values.shape)), combine, classes)


def mean_over_classes(found: ArrayLike, among: ArrayLike, classes: Any) -> Measure:
    """Each class's ratio counts the same, however many examples it has."""

    def combine(sums: np.ndarray) -> np.ndarray:
        ratios = sums[..., 0] / sums[..., 1]
        return 100 * np.nansum(ratios, 1) / np.isfinite(ratios).sum(1)

    return Measure(columns(found, among), combine, numbered(classes))


def numbered(names: Any) -> np.ndarray:
    """Equal names get equal numbers, from 0."""
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], dtype=np.int64)


def estimate(
    measures: Mapping[str, Measure],
    protocol: Mapping[str, Any],
    clusters: Any = None,
    *,
    intervals: bool = True,
) -> Scored:
    """Each measure with its interval. One that is undefined on these examples is left out.

    `clusters` names what each example is about: those of one image are not independent.
    """
    examples = min(len(measure.counts) for measure in measures.values())
    cluster = np.arange(examples) if clusters is None else numbered(clusters)
    count = int(cluster.max()) + 1
    cluster = _renumbered(cluster, measures.values()) if intervals else cluster
    functions = {name: _weighted(measure, cluster, count) for name, measure in measures.items()}
    with np.errstate(divide="ignore", invalid="ignore"):
        found = {name: float(function(np.ones((1, count)))[0]) for name, function in functions.items()}
        scores = {name: value for name, value in found.items() if np.isfinite(value)}
        if not intervals or count < 2:  # every resample of one cluster is the same
            return Scored(scores, {}, {"scale": "0-100", **protocol})
        samples: dict[str, list[np.ndarray]] = {name: [] for name in scores}
        random, at_once = np.random.default_rng(SEED), max(1, WEIGHTS_AT_ONCE // examples)
        for start in range(0, RESAMPLES, at_once):
            weights = np.empty((min(at_once, RESAMPLES - start), count))
            for row in weights:
                row[:] = np.bincount(random.integers(count, size=count), minlength=count)
            for name in scores:
                samples[name].append(functions[name](weights))
    ends = {}
    for name, parts in samples.items():
        values = np.sort(np.concatenate(parts))
        values = values[np.isfinite(values)]
        tail = int(TAIL * len(values))
        ends[name] = float(values[tail]), float(values[-1 - tail])
    return Scored(scores, ends, {"scale": "0-100", **protocol, "interval": INTERVAL})


def _renumbered(cluster: np.ndarray, measures: Iterable[Measure]) -> np.ndarray:
    """By what they count, so that a seed gives one interval whatever the examples' order and names."""
    marks, random = np.zeros(cluster.max() + 1), np.random.default_rng(SEED)
    for measure in measures:
        owners = cluster if measure.examples is None else cluster[measure.examples]
        marks += np.bincount(owners, measure.counts @ random.random(measure.counts.shape[1]))
    return marks.round(9).argsort(kind="stable").argsort()[cluster]


def _weighted(measure: Measure, cluster: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """The measure as a function of how often each cluster was drawn, [samples, clusters]."""
    cluster = cluster if measure.examples is None else cluster[measure.examples]
    classes = 0 if measure.classes is None else measure.classes
    cells, cell = np.unique(classes * count + cluster, return_inverse=True)
    pooled = np.stack([np.bincount(cell, column) for column in measure.counts.T], axis=1)
    if measure.classes is None:
        return lambda weights: measure.combine(weights @ pooled)
    starts = np.flatnonzero(np.diff(cells // count, prepend=-1))
    return lambda weights: measure.combine(
        np.add.reduceat(weights[:, cells % count, None] * pooled, starts, axis=1)
    )
