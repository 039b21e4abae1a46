"""Open answers: VQA's accuracy (Antol et al., 2015), GQA's scores (Hudson and Manning, 2019), exact match."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from vltk.metrics.examples import Findings, Paired, score_name
from vltk.metrics.measures import mean

MARKS = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = "zero one two three four five six seven eight nine ten"
ARTICLES = {"a", "an", "the"}
CONTRACTIONS = """
ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
shan't shouldn't wasn't weren't won't wouldn't could've might've must've not've should've they've we've
what've where've who've would've you've he'd how'd it'd someone'd something'd there'd they'd where'd who'd
you'd how'll it'll somebody'll someone'll something'll they'll what'll who'll why'll you'll there're they're
what're why're you're he's how's somebody's someone's that's there's what's when's where's who's why's
couldn't've hadn't've mightn't've shouldn't've wouldn't've he'd've it'd've she'd've somebody'd've someone'd've
something'd've there'd've they'd've we'd've who'd've you'd've y'all'd've y'all'll 'ow's'at ma'am o'clock 'twas
y'all
"""
WORDS = {
    **{
        word[:at] + word[at + 1 :]: word
        for word in CONTRACTIONS.split()
        for at, letter in enumerate(word)
        if letter == "'"
    },
    "somebody'd": "somebodyd",  # the official table has this one backwards
    **{word: str(number) for number, word in enumerate(NUMBERS.split())},
    "none": "0",
}
MOST_PERIODS = 32  # the official script passes a flag where a count belongs
AGREEMENT = 3  # other annotators, for full marks


@lru_cache(maxsize=1 << 17)
def normalise(answer: str) -> str:
    """As VQA's script does."""
    answer = text = _trimmed(answer)
    has_thousands = re.search(r"\d,\d", answer)
    for mark in MARKS:
        if mark in answer:
            is_deleted = has_thousands or f"{mark} " in answer or f" {mark}" in answer
            text = text.replace(mark, "" if is_deleted else " ")
    words = re.sub(r"\.(?!\d)", "", text, count=MOST_PERIODS).lower().split()
    return " ".join(WORDS.get(word, word) for word in words if word not in ARTICLES)


def soft_scores(answers: Sequence[str]) -> dict[str, float]:
    """What each answer that earns anything earns, from 0 to 1, in the form in which it is compared."""
    return dict(_marking(tuple(answers))[0])


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    earned, form = _marking(tuple(answers))
    return earned.get(form(prediction), 0.0)


@lru_cache(maxsize=1 << 12)
def _marking(answers: tuple[str, ...]) -> tuple[dict[str, float], Any]:
    if len(answers) <= AGREEMENT:  # leaving one out would put full marks out of reach
        return dict.fromkeys(map(_lenient, answers), 1.0), _lenient
    form = _trimmed if len({_trimmed(answer) for answer in set(answers)}) == 1 else normalise
    total = len(answers)
    return {
        answer: (count * min(count - 1, AGREEMENT) + (total - count) * min(count, AGREEMENT))
        / (AGREEMENT * total)
        for answer, count in Counter(map(form, answers)).items()
    }, form


def _trimmed(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def _lenient(answer: str) -> str:
    """An answer such as "A" or "+" would otherwise be left empty, and equal any other such."""
    return normalise(answer) or _trimmed(answer).lower()


def vqa(examples: Paired) -> Findings:
    answers = examples["answers"]
    earned = np.array(list(map(vqa_accuracy, examples.predicted, answers)))
    measures = {"accuracy": mean(earned)}
    for kind, rows in _rows_by(examples["answer_type"]).items():
        measures[f"accuracy_{score_name(kind)}"] = mean(earned, np.isin(np.arange(len(earned)), rows))
    few = sum(len(given) <= AGREEMENT for given in answers)
    rules = ["VQA's official accuracy"] * (few < len(answers))
    rules += [f"a normalised match with any answer, where there are at most {AGREEMENT}"] * (few > 0)
    return measures, {"accuracy": "; ".join(rules)} | _by_question_type(examples, earned)


def scene_text(examples: Paired) -> Findings:
    """TextVQA's script normalises every answer, even where the annotators agree."""
    earned = [
        vqa_accuracy(_lenient(given), list(map(_lenient, own))) for given, own in examples.having("answers")
    ]
    return {"accuracy": mean(np.array(earned))}, {"accuracy": "VQA's accuracy, with every answer normalised"}


def exact_match(examples: Paired) -> Findings:
    right = np.array([answer in answers for answer, answers in examples.having("answers")])
    return {"accuracy": mean(right)}, {"accuracy": "exact match"} | _by_question_type(examples, right)


def gqa(examples: Paired) -> Findings:
    """Predictions for questions outside the balanced subset may be None."""
    truths = [answers[0] for answers in examples["answers"]]
    right = np.array([given == truth for given, truth in zip(examples.predicted, truths, strict=True)])
    counted = is_balanced(examples["subset"])
    measures = {"accuracy": mean(right, counted)}
    protocol: dict[str, Any] = {"accuracy": "exact match", "examples": int(counted.sum())}
    if "balanced" in examples["subset"]:
        protocol["subset"] = "balanced"
    kinds = np.array([kind or "" for kind in examples["answer_type"]])
    if "query" in kinds:
        measures["binary"] = mean(right, counted & (kinds != "query"))
        measures["open"] = mean(right, counted & (kinds == "query"))

    ids = examples["id"]
    is_right = {
        id_: hit for id_, hit, given in zip(ids, right, examples.predicted, strict=True) if given is not None
    }
    entailed = [
        [other for other in others or () if other != id_] if counts else []
        for id_, others, counts in zip(ids, examples["entailed"], counted, strict=True)
    ]
    if all(other in is_right for others in entailed for other in others):
        shares = np.array([sum(map(is_right.__getitem__, row)) / (len(row) or 1) for row in entailed])
        measures["consistency"] = mean(shares, right & np.array([bool(row) for row in entailed]))
    else:
        protocol["left_out"] = "consistency, which needs the unbalanced questions and their predictions"

    groups = _rows_by(
        [group if counts else None for group, counts in zip(examples["group"], counted, strict=True)]
    )
    if groups:  # resampling inflates a chi-square, so this has no interval and is no measure
        total = 0.0
        for rows in groups.values():
            gold, given = Counter(truths[at] for at in rows), Counter(examples.predicted[at] for at in rows)
            total += len(rows) * sum((given[answer] - count) ** 2 / count for answer, count in gold.items())
        protocol["distribution"] = round(total / sum(map(len, groups.values())) / 100, 2)
    return measures, protocol


def is_balanced(subsets: Sequence[str | None]) -> np.ndarray:
    """A table that marks no question as balanced is scored whole."""
    marked = np.array([subset == "balanced" for subset in subsets])
    return marked if marked.any() else ~marked


def _rows_by(kinds: Sequence[str | None]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for at, kind in enumerate(kinds):
        if kind:
            rows[kind].append(at)
    return dict(sorted(rows.items()))


def _by_question_type(examples: Paired, earned: np.ndarray) -> dict[str, Any]:
    """There are too many types to print, and most are too small for an interval to say much."""
    rows = _rows_by(examples["question_type"])
    means = {kind: round(100 * float(earned[at].mean()), 2) for kind, at in rows.items()}
    return {"by_question_type": means} if means else {}
