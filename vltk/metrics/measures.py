"""A score as a function of sums over examples, which is all that a bootstrap needs to resample it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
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
class Tally:
    """What scores were computed from."""

    measures: Mapping[str, Measure]
    cluster: np.ndarray  # [examples], from 0

    @property
    def clusters(self) -> int:
        return int(self.cluster.max()) + 1

    def resampled(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Each measure on every resample. Tallies with as many clusters draw the same ones."""
        count = self.clusters
        functions = {name: _weighted(self.measures[name], self.cluster, count) for name in names}
        samples: dict[str, list[np.ndarray]] = {name: [] for name in functions}
        for weights in _resamples(count, at_once=max(1, WEIGHTS_AT_ONCE // len(self.cluster))):
            with np.errstate(divide="ignore", invalid="ignore"):
                for name, function in functions.items():
                    samples[name].append(function(weights))
        return {name: np.concatenate(parts) for name, parts in samples.items()}


@dataclass(frozen=True)
class Scored:
    scores: dict[str, float]  # not rounded
    intervals: dict[str, tuple[float, float]]
    protocol: dict[str, Any]
    tally: Tally | None = field(default=None, compare=False, repr=False)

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
    tally = Tally(measures, np.arange(examples) if clusters is None else numbered(clusters))
    once = np.ones((1, tally.clusters))
    with np.errstate(divide="ignore", invalid="ignore"):
        found = {name: _weighted(one, tally.cluster, once.size)(once)[0] for name, one in measures.items()}
    scores = {name: float(value) for name, value in found.items() if np.isfinite(value)}
    if not intervals or tally.clusters < 2:  # every resample of one cluster is the same
        return Scored(scores, {}, {"scale": "0-100", **protocol}, tally)
    ends, unordered = {}, Tally(measures, _renumbered(tally.cluster, measures.values()))
    for name, values in unordered.resampled(scores).items():
        values = np.sort(values[np.isfinite(values)])
        tail = int(TAIL * len(values))
        ends[name] = float(values[tail]), float(values[-1 - tail])
    return Scored(scores, ends, {"scale": "0-100", **protocol, "interval": INTERVAL}, tally)


def _resamples(count: int, at_once: int) -> Iterator[np.ndarray]:
    """How often each of so many clusters is drawn, [samples, clusters]."""
    random = np.random.default_rng(SEED)
    for start in range(0, RESAMPLES, at_once):
        samples = min(at_once, RESAMPLES - start)
        drawn = random.integers(count, size=(samples, count)) + count * np.arange(samples)[:, None]
        yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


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
