"""Finding the moment that a text describes: QVHighlights's scores and TVR's (Lei et al., 2021 and 2020)."""

import numpy as np

from vltk.metrics.boxes import iou
from vltk.metrics.examples import Findings, Paired
from vltk.metrics.measures import Measure, mean

CUTOFFS = (1, 5, 10, 100)
OVERLAPS = (50, 70)  # percentages, as in the scores' names
AVERAGED_OVERLAPS = tuple(range(50, 100, 5))
AVERAGED_WINDOWS = 10


def moments(examples: Paired) -> Findings:
    """The video is given. A prediction lists start, end and score, with the best window first."""
    windows = _windows(examples, examples.predicted)
    overlaps = [iou(found[:, :2], true) for found, true in zip(windows, _truths(examples), strict=True)]
    precisions = np.array(list(map(average_precisions, overlaps, (found[:, 2] for found in windows))))
    measures = _recalls(overlaps, CUTOFFS[:2]) | {"map": mean(precisions.mean(1))}
    measures |= {f"map_iou{at}": mean(precisions[:, AVERAGED_OVERLAPS.index(at)]) for at in (50, 75)}
    return measures, {
        "hit": "IoU at least the threshold with any true window, in the order listed",
        "map": f"of the first {AVERAGED_WINDOWS} windows by their scores, over IoU 0.5 to 0.95",
    }


def corpus_moments(examples: Paired) -> Findings:
    """Each window also names its video, which must be the right one."""
    examples.require(examples["media"], "name its video", "reference")
    spans = [[[each["start"], each["end"], each["score"]] for each in row] for row in examples.predicted]
    overlaps = [
        iou(found[:, :2], true) * np.reshape([each["video"] == media[0] for each in row], (-1, 1))
        for found, true, (row, media) in zip(
            _windows(examples, spans), _truths(examples), examples.having("media"), strict=True
        )
    ]
    hit = "the right video, and IoU at least the threshold, in the order listed"
    return _recalls(overlaps, CUTOFFS), {"hit": hit}


def average_precisions(overlaps: np.ndarray, scores: np.ndarray) -> list[float]:
    """Interpolated, at each threshold. `overlaps` is [predicted, true], and a true window is found once."""
    rows = overlaps[np.argsort(-scores[:AVERAGED_WINDOWS], kind="stable")].tolist()
    nearest = [sorted(zip(row, range(len(row)), strict=True), reverse=True) for row in rows]
    found = []
    for percent in AVERAGED_OVERLAPS:
        taken: set[int] = set()
        precisions = []
        for rank, candidates in enumerate(nearest, 1):
            free = [true for overlap, true in candidates if overlap >= percent / 100 and true not in taken]
            if free:
                taken.add(free[0])
                precisions.append(len(taken) / rank)
        found.append(sum(max(precisions[at:]) for at in range(len(precisions))) / overlaps.shape[1])
    return found


def _windows(examples: Paired, listed: list[list[list[float]]]) -> list[np.ndarray]:
    fits = (all(len(window) == 3 and window[0] <= window[1] for window in row) for row in listed)
    examples.require(fits, "list windows as a start, a later end and a score")
    return [np.reshape(row, (-1, 3)) for row in listed]


def _truths(examples: Paired) -> list[list[list[float]]]:
    """A table has one span for a text, unless its column `windows` lists several."""
    return [
        windows or [[start, end]] for _, windows, start, end in examples.having("windows", "start", "end")
    ]


def _recalls(overlaps: list[np.ndarray], cutoffs: tuple[int, ...]) -> dict[str, Measure]:
    best = np.array([[rows[:cutoff].max(initial=0) for cutoff in cutoffs] for rows in overlaps])
    return {
        f"r{cutoff}_iou{percent}": mean(best[:, at] >= percent / 100)
        for percent in OVERLAPS
        for at, cutoff in enumerate(cutoffs)
    }
