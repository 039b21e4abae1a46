"""BERTScore (Zhang et al., 2020), from the states that a text encoder gave each token."""

from collections.abc import Sequence

import numpy as np

from vltk.metrics.measures import Measure, mean

NAMES = ("bertscore_p", "bertscore_r", "bertscore_f")


def greedy_match(candidate: np.ndarray, reference: np.ndarray) -> tuple[float, float, float]:
    """Precision, recall and F1, for states [tokens, width] of unit length.

    The first and last tokens mark the ends: they may be matched, but need no match of their own.
    """
    if min(len(candidate), len(reference)) <= 2:
        return 0.0, 0.0, 0.0
    cosines = candidate @ reference.T
    precision, recall = float(cosines[1:-1].max(1).mean()), float(cosines[:, 1:-1].max(0).mean())
    return precision, recall, 2 * precision * recall / (precision + recall)


def best_match(candidate: np.ndarray, references: Sequence[np.ndarray]) -> np.ndarray:
    """Each of the three may come from another reference."""
    return np.max([greedy_match(candidate, reference) for reference in references], axis=0)


def measures(matches: Sequence[np.ndarray], baseline: Sequence[float] | None = None) -> dict[str, Measure]:
    """A `baseline` is what unrelated sentences get, which a rescaled score counts as 0."""
    found = {name: mean(values) for name, values in zip(NAMES, np.transpose(matches), strict=True)}
    if baseline:
        rescaled = (np.array(matches) - baseline) / (1 - np.array(baseline))
        found |= {f"{name}_rescaled": mean(values) for name, values in zip(NAMES, rescaled.T, strict=True)}
    return found
