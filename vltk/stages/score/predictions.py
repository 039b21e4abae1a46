"""Predictions, from official result files or any table, as the columns `id` and `prediction`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow as pa

from vltk.errors import VltkError
from vltk.metrics.labels import is_number
from vltk.metrics.scoring import example_ids, scorer_of
from vltk.sources.cells import as_text, loosely
from vltk.sources.columns import plain
from vltk.stages.score.files import Given, Record, column, explaining, first_name

ID_NAMES = ("question_id", "identifier", "annot_id", "qid", "desc_id", "instr_id", "pairID", "id", "index")
IMAGE_ID_NAMES = ("clip_id", "image_id", "video_id", "image", "media", "id")
DIALOGUE_ID_NAMES = ("id", *IMAGE_ID_NAMES[:-1])  # only VisDial knows a dialogue by its image
SAID = ("answer", "caption", "translation", "label")
# Beside any of these, a column named as in `SAID` holds the truth.
PREDICTED = re.compile(rf"(pred|predicted|generated)({'|'.join(SAID)}|class|text)?|preds|predictions")
TVR_LISTS = {"moments": "SVMR", "corpus-moments": "VCMR"}
VCR_CHOICES = range(4)
VCR_COLUMNS = [
    *(f"answer_{answer}" for answer in VCR_CHOICES),
    *(f"rationale_conditioned_on_a{answer}_{reason}" for answer in VCR_CHOICES for reason in VCR_CHOICES),
]
# The result files that hold a prediction in a form of their own, by a column that only they have.
FORMS: dict[str, Callable[[Record], Any]] = {
    "descs": lambda row: _only(row["descs"])["desc"],
    "pred_relevant_windows": lambda row: row[plain("pred_relevant_windows")],
    "trajectory": lambda row: [viewpoint for viewpoint, *_ in row["trajectory"]],
    "answer_0": lambda row: [row[plain(name)] for name in VCR_COLUMNS],
}


def id_names(task: str) -> Sequence[str]:
    return {"captioning": IMAGE_ID_NAMES, "dialogue": DIALOGUE_ID_NAMES}.get(task, ID_NAMES)


def read_predictions(
    task: str, file: Given, line_ids: Sequence[str] | None, references: pa.Table
) -> pa.Table:
    """`line_ids` are the examples in order, if a file with no ids can be aligned with them."""
    kind = scorer_of(task).prediction
    with explaining(file.path, f"predictions of {task}"):
        if file.is_lines:
            ids, values = _lines(file, line_ids)
        elif task in TVR_LISTS and isinstance(file.document, dict) and "video2idx" in file.document:
            ids, values = _tvr(task, file.document)
        else:
            ids, values = _records(task, file, references)
        if task == "captioning":  # coco-caption's own scorers take a list of one
            values = [_only(value) if isinstance(value, list) else value for value in values]
        predicted = column(values, kind)
    if scorer_of(task).truth == "label" and "label" in references.column_names:
        predicted = _as_labels(predicted, references["label"].drop_null().unique().to_pylist(), file)
    return pa.table(
        {"id": _respelt(list(map(as_text, ids)), set(example_ids(task, references))), "prediction": predicted}
    )


def _respelt(names: list[Any], known: Collection[str]) -> list[Any]:
    """A name that is not known stands for the one that differs only as 7, 7.0 and 007 do, or in case."""
    if not (strange := {name for name in names if name and name not in known}):
        return names
    alike = defaultdict(list)
    for name in filter(None, known):
        alike[loosely(name)].append(name)
    meant = {name: found[0] for name in strange if len(found := alike.get(loosely(name), [])) == 1}
    return [meant.get(name, name) for name in names]


def _as_labels(predicted: pa.Array, labels: list[str], file: Given) -> pa.Array:
    is_ranked = pa.types.is_list(predicted.type)
    given = _respelt((predicted.values if is_ranked else predicted).to_pylist(), set(labels))
    said = sorted(set(filter(None, given)))
    if said and labels and set(map(is_number, said)).isdisjoint(map(is_number, labels)):
        raise VltkError(
            f"{file.path} has labels such as {said[0]!r}, and the references such as {labels[0]!r}: "
            "give both by name, or both by number."
        )
    values = pa.array(given, pa.string())
    if not is_ranked:
        return values
    return pa.ListArray.from_arrays(predicted.offsets, values, mask=predicted.is_null())


def _lines(file: Given, ids: Sequence[str] | None) -> tuple[Sequence[str], list[Any]]:
    if ids is None:
        raise ValueError(
            "the file has no ids, nor the examples an order; a table's name ends in .json, .csv or .parquet"
        )
    lines = file.lines
    if len(lines) < len(ids) or any(lines[len(ids) :]):
        raise VltkError(
            f"{file.path} has {len(lines):,} lines for {len(ids):,} references: give one for each."
        )
    return ids, lines[: len(ids)]


def _records(task: str, file: Given, references: pa.Table) -> tuple[list[Any], list[Any]]:
    records = file.records(list(map(plain, id_names(task))), "prediction")
    id_name = first_name(records, id_names(task))
    ids = [record[id_name] for record in records]
    if task == "dialogue" and "ranks" in records[0]:
        return _rounds(ids, records, references)
    for sign, form in FORMS.items():
        if plain(sign) in records[0]:
            return ids, list(map(form, records))
    name = first_name(records, ["prediction", *filter(PREDICTED.fullmatch, records[0]), *SAID])
    return ids, [record.get(name) for record in records]


def _rounds(ids: list[Any], records: list[Record], references: pa.Table) -> tuple[list[Any], list[Any]]:
    """VisDial's file has a row for each round, with each candidate's rank."""
    lengths = (len(options or ()) for options in references["options"].to_pylist())
    counts = dict(zip(references["id"].to_pylist(), lengths, strict=True))
    dialogues: dict[str, dict[int, list[int]]] = {}
    for id_, record in zip(map(as_text, ids), records, strict=True):
        rounds, number, ranks = dialogues.setdefault(id_, {}), int(record[plain("round_id")]), record["ranks"]
        if number in rounds or not 1 <= number <= counts.get(id_, number):
            raise ValueError(f"round {number} of {id_} is there twice, or is not one of its rounds, from 1")
        if sorted(ranks) != list(range(1, len(ranks) + 1)):
            raise ValueError(f"round {number} of {id_} does not have each rank once, from 1")
        rounds[number] = [-rank for rank in ranks]
    return list(dialogues), [
        [rounds.get(at + 1, []) for at in range(counts.get(id_, 0))] for id_, rounds in dialogues.items()
    ]


def _tvr(task: str, document: Record) -> tuple[list[Any], list[Any]]:
    videos = {number: name for name, number in document["video2idx"].items()}
    rows = document[TVR_LISTS[task]]

    def window(video: int, start: float, end: float, score: float) -> Any:
        placed = {"video": videos[video], "start": start, "end": end, "score": score}
        return [start, end, score] if task == "moments" else placed

    return [row["desc_id"] for row in rows], [[window(*each) for each in row["predictions"]] for row in rows]


def _only(values: list[Any]) -> Any:
    if len(values) != 1:
        raise ValueError(f"an image has {len(values)} captions, not one")
    return values[0]
