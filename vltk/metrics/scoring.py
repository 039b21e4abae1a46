"""How each task is scored: the one way, for `vltk eval` and `vltk score` alike."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from itertools import compress
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError, unknown
from vltk.metrics import answers, boxes, dialogue, foils, labels, moments, navigation, steps, texts
from vltk.metrics.examples import Findings, Paired
from vltk.metrics.measures import Scored, estimate
from vltk.metrics.scales import BITS

TEXT, NUMBER, INDEX = pa.string(), pa.float64(), pa.int32()
NUMBERS = pa.list_(NUMBER)
PLACED_WINDOWS = pa.list_(pa.struct([("video", TEXT), ("start", NUMBER), ("end", NUMBER), ("score", NUMBER)]))
TRIPLETS = pa.list_(pa.struct([("subject", INDEX), ("predicate", TEXT), ("object", INDEX)]))


@dataclass(frozen=True)
class Scorer:
    measure: Callable[..., Findings]  # its keywords are the task's settings
    table: str
    truth: str  # the column that is empty where the answers are secret
    prediction: pa.DataType
    main: str = "accuracy"  # where a set has no such score, its first is the main one
    needs: Sequence[str] = ()  # the other columns that it cannot do without

    @property
    def settings(self) -> dict[str, Any]:
        """With their defaults. What follows a `*` is data, such as navigation's graphs, and no setting."""
        keywords = list(signature(self.measure).parameters.values())[1:]
        return {each.name: each.default for each in keywords if each.kind != each.KEYWORD_ONLY}


SCORERS = {
    "vqa": Scorer(answers.vqa, "qa", "answers", TEXT),
    "gqa": Scorer(answers.gqa, "qa", "answers", TEXT),
    "nlvr2": Scorer(labels.statements, "statements", "label", TEXT),
    "entailment": Scorer(labels.statements, "statements", "label", TEXT),
    "vcr": Scorer(labels.vcr, "choices", "answer", NUMBERS, "q_ar", ["choices", "rationales"]),
    "choices": Scorer(labels.choices, "choices", "answer", INDEX),
    "referring": Scorer(boxes.referring, "referring", "target", NUMBERS, needs=["boxes"]),
    "grounding": Scorer(boxes.grounding, "phrases", "boxes", pa.list_(NUMBERS), "r1"),
    "captioning": Scorer(texts.captioning, "captions", "caption", TEXT, "cider"),
    "translation": Scorer(texts.translation, "translations", "translation", TEXT, "bleu4"),
    "dialogue": Scorer(dialogue.dialogue, "dialogues", "true_options", pa.list_(NUMBERS), "mrr", ["options"]),
    "relationships": Scorer(
        boxes.relationships, "relationships", "predicates", TRIPLETS, "r50", ["subjects", "objects"]
    ),
    "classification": Scorer(labels.classification, "classification", "label", pa.list_(TEXT)),
    "glue": Scorer(labels.glue, "glue", "label", TEXT),
    "foils": Scorer(foils.foils, "foils", "foil", NUMBERS),
    "scene-text": Scorer(answers.scene_text, "scene_text", "answers", TEXT),
    "video-qa": Scorer(answers.exact_match, "qa", "answers", TEXT),
    "moments": Scorer(moments.moments, "moments", "start", pa.list_(NUMBERS), "r1_iou70", ["end"]),
    "corpus-moments": Scorer(moments.corpus_moments, "moments", "start", PLACED_WINDOWS, "r1_iou70", ["end"]),
    "steps": Scorer(steps.localisation, "steps", "steps", NUMBERS, "recall", ["labels", "starts", "ends"]),
    "segmentation": Scorer(
        steps.segmentation, "steps", "steps", pa.list_(TEXT), needs=["labels", "starts", "ends"]
    ),
    "navigation": Scorer(navigation.navigation, "paths", "path", pa.list_(TEXT), "success_rate", ["scan"]),
    "sentiment": Scorer(labels.sentiment, "sentiment", "score", NUMBER),
}


def scorer_of(task: str) -> Scorer:
    if task not in SCORERS:
        raise unknown("task", task, SCORERS)
    return SCORERS[task]


def main_measure(task: str, scores: Mapping[str, float]) -> str:
    """The name of the one that chooses the best weights."""
    usual = [SCORERS[task].main] if task in SCORERS else ["rsum", BITS]
    return next(name for name in (*usual, *scores) if name in scores)


def unknown_setting(task: str, name: str) -> UsageError:
    return UsageError(
        f"Scoring {task} has no setting {name!r}: it has {', '.join(scorer_of(task).settings) or 'none'}."
    )


def is_labelled(task: str, references: pa.Table) -> bool:
    return bool(_has_truth(scorer_of(task), references).any())


def score(
    task: str, references: pa.Table, predictions: pa.Table, *, intervals: bool = True, **settings: Any
) -> Scored:
    """Score `predictions`, which has the columns `id` and `prediction`, against the task's table."""
    scorer = scorer_of(task)
    for name in settings.keys() - list(signature(scorer.measure).parameters)[1:]:
        raise unknown_setting(task, name)
    examples = pair(task, references, predictions)
    measures, protocol = scorer.measure(examples, **settings)
    protocol = {"examples": len(examples.predicted)} | protocol
    if chosen := {name: value for name, value in settings.items() if name in scorer.settings}:
        protocol["scoring"] = chosen
    scored = estimate(measures, protocol, _clusters(examples), intervals=intervals)
    if not scored.scores:
        raise VltkError(f"These references give {task} nothing to score: choose a split that has answers.")
    left_out = len(example_ids(task, references)) - len(examples.predicted)
    return replace(scored, protocol=scored.protocol | {"without_answers": left_out}) if left_out else scored


def example_ids(task: str, references: pa.Table) -> list[str]:
    """What a prediction is wanted for. A caption is of an image, which has many rows."""
    ids = _row_ids(task, references)
    return list(dict.fromkeys(ids)) if scorer_of(task).table == "captions" else ids


def only(task: str, references: pa.Table, ids: Collection[str]) -> pa.Table:
    return references.filter(pa.array([id_ in ids for id_ in _row_ids(task, references)], pa.bool_()))


def pair(task: str, references: pa.Table, predictions: pa.Table) -> Paired:
    """The references that have an answer, each with its prediction."""
    scorer, known = scorer_of(task), example_ids(task, references)
    references = references.filter(_has_truth(scorer, references))
    if not len(references):
        raise VltkError(f"The references have no {scorer.truth} to score against: choose a split that has.")
    for name in scorer.needs:
        if name not in references.column_names or references[name].null_count:
            raise VltkError(f"Scoring {task} needs the column {name} in every row of the references.")
    if scorer.prediction in (TEXT, pa.list_(TEXT)):
        predictions = _composed(predictions, "prediction")
        for name in {scorer.truth, "labels"}.intersection(references.column_names):
            references = _composed(references, name)
    if scorer.table == "captions":
        references = _by_image(references)
    refuse_doubles(known, "references")
    ids = references["id"].cast(TEXT).to_pylist()
    wanted = ids
    if task == "gqa" and "subset" in references.column_names:
        wanted = list(compress(ids, answers.is_balanced(references["subset"].to_pylist())))
    given = checked(task, predictions, wanted, known)
    return Paired(references, list(map(given.get, ids)))


def checked(
    task: str, predictions: pa.Table, wanted: Collection[str] = (), known: Collection[str] | None = None
) -> dict[str, Any]:
    """The predictions by id, if they are whole, and are for all that are `wanted` and only the `known`."""
    kind = scorer_of(task).prediction
    ids = predictions["id"].cast(TEXT).to_pylist()
    try:
        values = predictions["prediction"].combine_chunks().cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        found = predictions["prediction"].type
        raise VltkError(f"A prediction for {task} is {kind}, but these are {found}.") from None
    refuse_doubles(ids, "predictions")
    if not _is_whole(values):
        broken = [id_ for at, id_ in enumerate(ids) if not _is_whole(values[at : at + 1])]
        raise VltkError(f"{_some(broken, 'prediction')} null, NaN or infinite: predict them again.")
    given = dict(zip(ids, values.to_pylist(), strict=True))
    missing = [id_ for id_ in wanted if id_ not in given]
    strangers = [] if known is None else sorted(given.keys() - set(known), key=str)
    faults = [f"{_some(missing, 'example')} without a prediction"] if missing else []
    faults += [f"{_some(strangers, 'prediction')} for no example in the references"] if strangers else []
    if faults:
        cure = ", or give `vltk score` --partial" if missing and not strangers else ""
        raise VltkError(f"{', and '.join(faults)}: see that both are of the same split and whole{cure}.")
    return given


def refuse_doubles(ids: Sequence[str], where: str) -> None:
    if len(set(ids)) < len(ids):
        doubled = [id_ for id_, count in Counter(ids).items() if count > 1]
        raise VltkError(f"{_some(doubled, 'id')} in the {where} more than once: keep one row for each.")


def _some(ids: Sequence[str], noun: str) -> str:
    shown = ", ".join([*map(repr, ids[:3]), *["..."] * (len(ids) > 3)])
    return f"1 {noun} ({shown}) is" if len(ids) == 1 else f"{len(ids):,} {noun}s ({shown}) are"


def _composed(table: pa.Table, name: str) -> pa.Table:
    """An accent is the same whether it is part of its letter or follows it."""

    def composed(value: Any) -> Any:
        return list(map(composed, value)) if isinstance(value, list) else value and normalize("NFC", value)

    column = table[name]
    texts = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    if not pa.types.is_string(texts.type) or pc.all(pc.string_is_ascii(texts)).as_py():
        return table
    values = pa.array(composed(column.to_pylist()), column.type)
    return table.set_column(table.column_names.index(name), name, values)


def _is_whole(values: pa.Array) -> bool:
    if values.null_count:
        return False
    if pa.types.is_list(values.type):
        return _is_whole(values.flatten())
    if pa.types.is_struct(values.type):
        return all(map(_is_whole, values.flatten()))
    return not pa.types.is_floating(values.type) or bool(np.isfinite(values.to_numpy()).all())


def _has_truth(scorer: Scorer, references: pa.Table) -> np.ndarray:
    if scorer.truth not in references.column_names:
        return np.zeros(len(references), bool)
    column = references[scorer.truth].combine_chunks()
    if not pa.types.is_list(column.type):
        return np.asarray(column.is_valid())
    rows = np.repeat(np.arange(len(column)), np.asarray(column.value_lengths().fill_null(0)))
    return np.bincount(rows[np.asarray(column.flatten().is_valid())], minlength=len(column)) > 0


def _row_ids(task: str, references: pa.Table) -> list[str]:
    if scorer_of(task).table != "captions" or "media" not in references.column_names:
        return references["id"].cast(TEXT).to_pylist()
    return pc.list_element(references["media"], 0).to_pylist()


def _by_image(references: pa.Table) -> pa.Table:
    captions: dict[str, list[str]] = {}
    for image, caption in zip(
        _row_ids("captioning", references), references["caption"].to_pylist(), strict=True
    ):
        captions.setdefault(image, []).append(caption)
    return pa.table({"id": list(captions), "captions": list(captions.values())})


def _clusters(examples: Paired) -> list[Any] | None:
    """What is resampled together: a group of statements, or else the examples of one image."""
    if "label" in examples.references.column_names and all(groups := examples["group"]):
        return groups
    return [media[0] for media in all_media] if all(all_media := examples["media"]) else None
