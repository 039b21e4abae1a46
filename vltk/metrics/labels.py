"""Tasks whose prediction is a label, a choice or a number."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vltk.metrics.examples import Findings, Paired
from vltk.metrics.measures import Measure, columns, mean, mean_over_classes, numbered, ratio

GLUE_TASKS = ("cola", "sst2", "mrpc", "qqp", "stsb", "mnli", "qnli", "rte", "wnli")
TOP = 5


def statements(examples: Paired) -> Findings:
    """NLVR2, visual entailment and VIOLIN. A group is consistent if all its examples are right."""
    right = _same(examples.predicted, examples["label"])
    measures = {"accuracy": mean(right)}
    protocol: dict[str, Any] = {"accuracy": "the label, in any letter case"}
    if all(groups := examples["group"]):
        group = numbered(groups)
        share = 1 / np.bincount(group)[group]
        measures["consistency"] = ratio(share * (np.bincount(group, ~right) == 0)[group], share)
        protocol["groups"] = int(group.max()) + 1
    return measures, protocol


def choices(examples: Paired) -> Findings:
    fits = (0 <= at < len(offered) if offered else at >= 0 for at, offered in examples.having("choices"))
    examples.require(fits, "be the position of a choice, from 0")
    return {"accuracy": mean(np.equal(examples.predicted, examples["answer"]))}, {}


def vcr(examples: Paired) -> Findings:
    """A prediction scores each answer, and then each rationale under each answer."""
    examples.require((at is not None for at in examples["rationale"]), "have a rationale", "reference")
    sizes = [(len(answers), len(reasons)) for _, answers, reasons in examples.having("choices", "rationales")]
    examples.require(
        (
            len(row) == count * (1 + reasons)
            for row, (count, reasons) in zip(examples.predicted, sizes, strict=True)
        ),
        "score each answer, then each rationale under each answer: 20 numbers in VCR",
    )
    hits = []
    for (row, answer, reason), (count, reasons) in zip(
        examples.having("answer", "rationale"), sizes, strict=True
    ):
        under_answer = row[count + answer * reasons :][:reasons]
        hits.append((rank(row[:count], answer) == 1, rank(under_answer, reason) == 1))
    answered, justified = np.array(hits).T
    measures = {"q_a": mean(answered), "qa_r": mean(justified), "q_ar": mean(answered & justified)}
    return measures, {"ties": "a tie is wrong"}


def rank(scores: Sequence[float], right: int) -> int:
    """From 1, behind every wrong candidate that ties."""
    return sum(score >= scores[right] for score in scores)


def classification(examples: Paired) -> Findings:
    examples.require(examples.predicted, "name a label")
    truths, firsts = examples["label"], [ranked[0] for ranked in examples.predicted]
    right = np.array([first == truth for first, truth in zip(firsts, truths, strict=True)])
    measures = {"accuracy": mean(right)}
    classes = len(set(truths))
    if classes > TOP and min(map(len, examples.predicted)) >= TOP:
        measures["top5"] = mean([truth in ranked[:TOP] for ranked, truth in examples.having("label")])
    measures["mean_class_recall"] = mean_over_classes(right, 1, truths)
    return measures | {"macro_f1": _macro_f1(firsts, truths)}, {"classes": classes}


def glue(examples: Paired) -> Findings:
    name, given, truths = examples.only("subset"), examples.predicted, examples["label"]
    protocol = {"subset": name} if name else {}
    if name == "stsb":
        examples.require(map(is_number, given), "be a finite number")
        examples.require(map(is_number, truths), "be a finite number", "reference")
        x, y = np.array(given, float), np.array(truths, float)
        return {"pearson": pearson(x, y), "spearman": pearson(mean_ranks(x), mean_ranks(y))}, protocol
    measures = {"accuracy": mean(_same(given, truths))}
    if name in ("cola", "mrpc", "qqp"):
        examples.require((label in ("0", "1") for label in given), "be 0 or 1")
        examples.require((label in ("0", "1") for label in truths), "be 0 or 1", "reference")
        x, y = np.array(given, int), np.array(truths, int)
        # Matthews's correlation is Pearson's, of two variables that are 0 or 1.
        measures = (
            {"mcc": pearson(x, y)} | measures
            if name == "cola"
            else measures | {"f1": ratio(2 * x * y, x + y)}
        )
    return measures, protocol


def sentiment(examples: Paired, *, scale: tuple[float, float] | None = None) -> Findings:
    """CMU-MOSI's scores, of a number from -3 to 3. On a scale that 0 does not divide, only the distances.

    The `scale` is the least and the greatest truth: of these, or of the set that they are a part of.
    """
    given, truths = np.array(examples.predicted), np.array(examples["score"])
    least, greatest = scale or (truths.min(), truths.max())
    distances = {"mae": mean(abs(given - truths), scale=1), "pearson": pearson(given, truths)}
    protocol = {"scale": "0-100, but for mae"}
    if not least < 0 < greatest:
        return distances, protocol | {"left_out": "polarity, which needs true scores on both sides of 0"}
    polar = truths != 0
    measures = {
        "accuracy": mean((given > 0) == (truths > 0), polar),
        "f1": _weighted_f1(given > 0, truths > 0, polar),
        "accuracy_with_zeros": mean((given >= 0) == (truths >= 0)),
        "f1_with_zeros": _weighted_f1(given >= 0, truths >= 0, True),
    }
    if max(-least, greatest) <= 3:
        measures["accuracy7"] = mean(given.clip(-3, 3).round() == truths.clip(-3, 3).round())
    return measures | distances, {
        "accuracy": "negative against positive; with zeros, negative against the rest",
        "f1": "weighted by the true classes' sizes",
    } | protocol


def pearson(x: np.ndarray, y: np.ndarray) -> Measure:
    """It is 0 if either side is constant."""

    def combine(sums: np.ndarray) -> np.ndarray:
        x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
        spread = np.sqrt(np.maximum((xx - x * x) * (yy - y * y), 0))
        return np.where(spread > 1e-7, 100 * (xy - x * y) / spread, 0)

    x, y = ((values - values.mean()) / (values.std() or 1) for values in (x, y))
    return Measure(columns(1, x, y, x * x, y * y, x * y), combine)


def mean_ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right") + 1) / 2


def _weighted_f1(given: np.ndarray, truths: np.ndarray, where: ArrayLike) -> Measure:
    def combine(sums: np.ndarray) -> np.ndarray:
        hits, said, true = sums.reshape(-1, 3, 2).transpose(1, 0, 2)  # each [samples, sides]
        return 100 * np.nansum(true * 2 * hits / (said + true), 1) / true.sum(1)

    counts = columns(given & truths, ~given & ~truths, given, ~given, truths, ~truths)
    return Measure(counts * np.reshape(where, (-1, 1)), combine)


def _macro_f1(given: Sequence[str], truths: Sequence[str]) -> Measure:
    """An example counts in two classes, the true one and the predicted one."""
    right = np.array([a == b for a, b in zip(given, truths, strict=True)])
    both = mean_over_classes(np.tile(right, 2), 1, [*given, *truths])
    return Measure(both.counts, both.combine, both.classes, np.tile(np.arange(len(right)), 2))


def _same(given: Sequence[str], truths: Sequence[str]) -> np.ndarray:
    return np.array([a.strip().lower() == b.strip().lower() for a, b in zip(given, truths, strict=True)])


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
