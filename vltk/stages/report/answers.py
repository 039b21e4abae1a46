"""A prediction and its truth, in words and as boxes or spans. A row of a secret split has no truth."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from vltk.metrics.steps import BACKGROUND
from vltk.reports.page import COLOURS, Box

GIVEN, TRUE = COLOURS[1], COLOURS[2]
LEGEND = "Predictions are drawn in orange, and the truth in green."
LISTED = 3

Row = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    given: Any
    truth: Any = None
    text: str = ""  # where the table's own text is not enough
    boxes: Sequence[Box] = ()
    spans: Sequence[tuple[float, float, str]] = ()
    marks: Sequence[float] = ()

    @property
    def is_drawn(self) -> bool:
        return bool(self.spans) or any(box.colour == GIVEN for box in self.boxes)


def _plain(column: str) -> Callable[[Row, Any], Answer]:
    return lambda row, given: Answer(given, row.get(column))


def _answers(row: Row, given: str) -> Answer:
    total = len(answers := row.get("answers") or ())
    told = (text + f" ({n} of {total})" * (total > 1) for text, n in Counter(answers).most_common(LISTED))
    return Answer(given, ", ".join(told) or None)


def _one_of(options: Sequence[Any] | None, place: int | None) -> Any:
    return None if place is None or not options else options[place]


def _choices(row: Row, given: int) -> Answer:
    return Answer(_one_of(row["choices"], given), _one_of(row["choices"], row.get("answer")))


def _vcr(row: Row, scores: list[float]) -> Answer:
    """The rationale is the one that it chose under the true answer, as it is scored."""
    answers, reasons, true = row["choices"], row["rationales"], row.get("answer")
    given = int(np.argmax(scores[: len(answers)]))
    under = np.reshape(scores[len(answers) :], (len(answers), -1))[given if true is None else true]
    truth = None if true is None else f"{answers[true]} \u2014 {reasons[row['rationale']]}"
    named = enumerate(zip(row.get("boxes") or (), row.get("labels") or (), strict=False))
    boxes = [Box(box, f"[{at}]", COLOURS[0]) for at, (box, _) in named if f"[{at}]" in str(row)]
    return Answer(f"{answers[given]} \u2014 {reasons[under.argmax()]}", truth, boxes=boxes)


def _pointed(given: Sequence[list[float]], true: Sequence[list[float]], text: str = "") -> Answer:
    boxes = [Box(box, colour=TRUE, fill=0.2) for box in true] + [Box(box, colour=GIVEN) for box in given]
    return Answer(_rounded(given), _rounded(true), text, boxes)


def _rounded(boxes: Sequence[list[float]]) -> str | None:
    return "; ".join(" ".join(f"{side:.2f}" for side in box) for box in boxes) or None


def _referring(row: Row, box: list[float]) -> Answer:
    true = _one_of(row.get("boxes"), row.get("target"))
    return _pointed([box], [true] if true else [])


def _grounding(row: Row, ranked: list[list[float]]) -> Answer:
    sentence, start, end = row["sentence"], row["start"], row["end"]
    marked = f"{sentence[:start]}[{sentence[start:end]}]{sentence[end:]}"
    return _pointed(ranked[:1], row.get("boxes") or [], marked)


def _relationships(row: Row, ranked: list[Row]) -> Answer:
    labels = row.get("labels") or [""] * len(row["boxes"])
    names = [f"{name} [{at}]".strip() for at, name in enumerate(labels)]
    given = [(one["subject"], one["predicate"], one["object"]) for one in ranked[:LISTED]]
    columns = (row.get(name) or () for name in ("subjects", "predicates", "objects"))
    true = list(zip(*columns, strict=False))[:LISTED]
    told = ["; ".join(f"{names[a]} {how} {names[b]}" for a, how, b in own) or None for own in (given, true)]
    places = sorted({at for a, _, b in given + true for at in (a, b)})
    return Answer(told[0], told[1], boxes=[Box(row["boxes"][at], f"[{at}]", COLOURS[0]) for at in places])


def _dialogue(row: Row, rounds: list[list[float]]) -> Answer:
    """The last round that has options."""
    at = max(at for at, scores in enumerate(rounds) if scores)
    options, true = row["options"][at], _one_of(row.get("true_options"), at)
    text = f"{row.get('caption') or ''} Round {at + 1}: {row['questions'][at]}".strip()
    return Answer(options[np.argmax(rounds[at])], _one_of(options, true), text)


def _foils(row: Row, scores: list[float]) -> Answer:
    text = f"{row['caption']} \u2014 or \u2014 {row['foil']}"
    return Answer(row["caption" if scores[0] > scores[1] else "foil"], row["caption"], text)


def _glue(row: Row, given: str) -> Answer:
    return Answer(
        given, row.get("label"), " \u2014 ".join(filter(None, [row["sentence1"], row.get("sentence2")]))
    )


def _timed(given: Sequence[Sequence[Any]], true: Sequence[Sequence[Any]]) -> Answer:
    """Each is a start, an end and a name, which may be empty."""
    told = [
        "; ".join(f"{name} {start:.1f} to {end:.1f} s".strip() for start, end, name in own) or None
        for own in (given, true)
    ]
    spans = [(start, end, colour) for own, colour in ((given, GIVEN), (true, TRUE)) for start, end, _ in own]
    return Answer(told[0], told[1], spans=spans)


def _true_moment(row: Row) -> list[tuple[float, float, str]]:
    return [] if row.get("start") is None else [(row["start"], row["end"], "")]


def _moments(row: Row, windows: list[list[float]]) -> Answer:
    return _timed([(start, end, "") for start, end, _ in windows[:1]], _true_moment(row))


def _corpus_moments(row: Row, windows: list[Row]) -> Answer:
    if windows and windows[0]["video"] not in row["media"]:
        return replace(_timed([], _true_moment(row)), given=f"another video, {windows[0]['video']}")
    return _timed([(one["start"], one["end"], "") for one in windows[:1]], _true_moment(row))


def _true_steps(row: Row) -> list[tuple[float, float, str]]:
    columns = zip(*(row.get(name) or () for name in ("starts", "ends", "steps")), strict=True)
    return [(start, end, row["labels"][step]) for start, end, step in columns]


def _steps(row: Row, times: list[float]) -> Answer:
    steps = sorted(set(row.get("steps") or range(len(times))), key=times.__getitem__)
    given = "; ".join(f"{row['labels'][step]} {times[step]:.1f} s" for step in steps)
    return replace(_timed([], _true_steps(row)), given=given, marks=[times[step] for step in steps])


def _segmentation(row: Row, labels: list[str]) -> Answer:
    runs = [(name, [second for second, _ in run]) for name, run in groupby(enumerate(labels), itemgetter(1))]
    return _timed([(own[0], own[-1] + 1, name) for name, own in runs if name != BACKGROUND], _true_steps(row))


def _navigation(row: Row, walk: list[str]) -> Answer:
    return Answer(" \u2192 ".join(walk), " \u2192 ".join(row.get("path") or ()) or None)


ANSWERS: dict[str, Callable[[Row, Any], Answer]] = {
    **dict.fromkeys(("vqa", "gqa", "scene-text", "video-qa"), _answers),
    **dict.fromkeys(("nlvr2", "entailment"), _plain("label")),
    "vcr": _vcr,
    "choices": _choices,
    "referring": _referring,
    "grounding": _grounding,
    "captioning": lambda row, given: Answer(given, " | ".join(row.get("captions", ())[:2]) or None),
    "translation": _plain("translation"),
    "dialogue": _dialogue,
    "relationships": _relationships,
    "classification": lambda row, ranked: Answer(ranked[0], row.get("label")),
    "glue": _glue,
    "foils": _foils,
    "moments": _moments,
    "corpus-moments": _corpus_moments,
    "steps": _steps,
    "segmentation": _segmentation,
    "navigation": _navigation,
    "sentiment": _plain("score"),
}
