"""Tasks that point at boxes, given as x0, y0, x1, y1."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vltk.errors import unknown
from vltk.metrics.examples import Findings, Paired, score_name
from vltk.metrics.measures import mean, ratio

OVERLAP = 0.5
PHRASE_CUTOFFS, RELATIONSHIP_CUTOFFS = (1, 5, 10), (50, 100)
TARGETS = {"any": "any one of a phrase's boxes", "merged": "the box that encloses a phrase's boxes"}
LARGEST_COORDINATE = 2  # a box may overhang its picture, but one in pixels is a mistake
A_BOX = "be x0, y0, x1, y1 as shares of the picture's width and height, from 0 to 1"


def iou(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """[n, m] for boxes [n, 4] and [m, 4], or for spans of time [n, 2] and [m, 2]."""
    (a_low, a_high), (b_low, b_high) = (np.split(np.asarray(side, np.float64), 2, axis=-1) for side in (a, b))
    shared = (np.minimum(a_high[:, None], b_high) - np.maximum(a_low[:, None], b_low)).clip(0).prod(-1)
    union = (a_high - a_low).clip(0).prod(-1)[:, None] + (b_high - b_low).clip(0).prod(-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def referring(examples: Paired) -> Findings:
    examples.require(map(_is_box, examples.predicted), A_BOX)
    overlaps = [
        iou([box], [boxes[target]]).item() for box, boxes, target in examples.having("boxes", "target")
    ]
    return {"accuracy": mean(np.array(overlaps) > OVERLAP)}, {"hit": f"IoU > {OVERLAP} with the target"}


def grounding(examples: Paired, target: str = "any") -> Findings:
    if target not in TARGETS:
        raise unknown("target", target, TARGETS)
    examples.require((all(map(_is_box, ranked)) for ranked in examples.predicted), f"list boxes that {A_BOX}")
    ranks = np.full(len(examples.predicted), np.inf)
    for at, (ranked, boxes) in enumerate(examples.having("boxes")):
        true = np.array(boxes)
        if target == "merged":
            true = np.concatenate([true[:, :2].min(0), true[:, 2:].max(0)])[None]
        if ranked and (hits := iou(ranked, true).max(1) >= OVERLAP).any():
            ranks[at] = 1 + hits.argmax()
    measures = {f"r{cutoff}": mean(ranks <= cutoff) for cutoff in PHRASE_CUTOFFS}
    types = [kinds or () for kinds in examples["types"]]
    for kind in sorted({kind for kinds in types for kind in kinds}):
        measures[f"r1_{score_name(kind)}"] = mean(ranks == 1, [kind in kinds for kinds in types])
    return measures, {"hit": f"IoU >= {OVERLAP} with {TARGETS[target]}"}


def relationships(examples: Paired) -> Findings:
    """The boxes are given. A true triplet is found once, so one that is annotated twice is half found."""
    found, among, most = [], [], 1
    for ranked, *true in examples.having("subjects", "predicates", "objects"):
        triplets = [(each["subject"], each["predicate"], each["object"]) for each in ranked]
        wanted = set(zip(*true, strict=True))
        found.append([len(wanted.intersection(triplets[:cutoff])) for cutoff in RELATIONSHIP_CUTOFFS])
        among.append(len(true[0]))
        pairs = [(subject, object_) for subject, _, object_ in triplets[: max(RELATIONSHIP_CUTOFFS)]]
        most = max([most, *map(pairs.count, set(pairs))])
    measures = {
        f"r{cutoff}": ratio(hits, among)
        for cutoff, hits in zip(RELATIONSHIP_CUTOFFS, np.array(found).T, strict=True)
    }
    protocol: dict[str, Any] = {"boxes": "given", "predicates_per_pair": most, "triplets": sum(among)}
    return measures, protocol | {"recall": "pooled over images"}


def _is_box(box: list[float]) -> bool:
    return len(box) == 4 and max(box) <= LARGEST_COORDINATE
