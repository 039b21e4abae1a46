"""References, from official annotation files or any table, in the columns of a task's table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from vltk.errors import UsageError, VltkError
from vltk.metrics.navigation import Graph
from vltk.metrics.scoring import scorer_of
from vltk.progress import say
from vltk.sources.buildings import Building
from vltk.sources.catalogue import foils, glue
from vltk.sources.cells import MATCHED_EXACTLY, as_label, as_texts, near_twins, printed_list
from vltk.sources.columns import plain
from vltk.sources.tables import TABLES, TEXT, TEXTS
from vltk.stages.score import official
from vltk.stages.score.files import Given, Record, column, explaining, first_name
from vltk.stages.score.predictions import id_names

SPAN = pa.list_(pa.float64())
OTHER_COLUMNS = {"moments": [("windows", pa.list_(SPAN))]}
OTHER_NAMES = {"answers": "answer", "caption": "captions", "media": "image_id"}


@dataclass(frozen=True)
class References:
    table: pa.Table
    protocol: Record = field(default_factory=dict)
    settings: Record = field(default_factory=dict)
    is_lines: bool = False
    is_in_order: bool = True  # whether the rows stand as they did in their file


def read_references(task: str, paths: Sequence[Path], split: str | None) -> References:
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist: check the path of the references.")
    if found := official.by_name(task, paths, split):
        return References(_table(task, found[0], paths[0]), found[1])
    folders = [path for path in paths if path.is_dir()]
    files = [Given(path) for path in paths if path.is_file()]
    if not files or (folders and task != "navigation"):
        raise UsageError(
            f"{folders[0]} has no annotations that {task} knows by name: give --references a file."
        )
    records: list[Record] = []
    for file in files:
        with explaining(file.path, f"references of {task}"):
            records += _records(task, file, paths)
        if task == "dialogue":  # any other file is of relevance, which its reader has found
            break
    table = _table(task, records, files[0].path)
    if split and table["split"].null_count < len(table):
        table = table.filter([name == split for name in table["split"].to_pylist()])
    elif len(splits := set(table["split"].drop_null().to_pylist())) > 1:
        raise UsageError(
            f"The references have the splits {', '.join(sorted(splits))}: choose one with --split."
        )
    if task == "dialogue" and files[1:] and table["relevance"].null_count == len(table):
        raise VltkError(
            f"{files[1].path} gave no relevance: keep the name that VisDial's dense annotations have."
        )
    is_lines = files[0].is_lines
    if is_lines and len(counts := {len(_filled(file.lines)) for file in files}) > 1:
        raise VltkError(
            f"The files of references have from {min(counts):,} to {max(counts):,} lines: align them."
        )
    settings: Record = {"graphs": _graphs(folders, set(table["scan"].to_pylist()))} if folders else {}
    if task == "translation" and ".tok." in files[0].path.name:
        settings["tokenised"] = True
    return References(table, {"split": split} if split else {}, settings, is_lines)


def _table(task: str, records: list[Record], path: Path) -> pa.Table:
    name = scorer_of(task).table
    kinds = dict(
        [("id", TEXT), ("media", TEXTS), ("split", TEXT), *TABLES.get(name, ()), *OTHER_COLUMNS.get(name, ())]
    )
    with explaining(path, f"references of {task}"):
        if not records:
            raise ValueError("it has no rows")
        if name == "captions":
            return _captions(records)
        columns = {name: column([row.get(name) for row in records], kind) for name, kind in kinds.items()}
        if "label" in columns:
            labels = [label and as_label(label) for label in columns["label"].to_pylist()]
            columns["label"] = pa.array(labels, TEXT)
        if task == "classification" or task in MATCHED_EXACTLY:
            truths = columns["label"] if "label" in columns else columns["answers"].flatten()
            for note in near_twins(filter(None, truths.unique().to_pylist())):
                say(note)
        return pa.table(columns | {"id": _ids(records)})


def _captions(records: list[Record]) -> pa.Table:
    """A record's id is its image's, and it may have several captions."""
    texts = [as_texts(row.get("caption")) or [""] for row in records]
    records = [row for row, own in zip(records, texts, strict=True) for _ in own]
    ids, splits = _ids(records), column([row.get("split") for row in records], TEXT)
    media = pa.ListArray.from_arrays(range(len(ids) + 1), ids)
    captions = pa.array([text or None for own in texts for text in own], TEXT)
    return pa.table({"id": ids, "media": media, "split": splits, "caption": captions})


def _ids(records: list[Record]) -> pa.Array:
    if not all((ids := column([row["id"] for row in records], TEXT)).to_pylist()):
        raise ValueError("a row has no id")
    return ids


def _records(task: str, file: Given, paths: Sequence[Path]) -> list[Record]:
    truth = scorer_of(task).truth
    if file.is_lines:
        language = file.suffix[1:] if len(file.suffix) == 3 else None
        lines = enumerate(_filled(file.lines), 1)
        return [{"id": at, truth: line or None, "language": language} for at, line in lines]
    if task == "glue" and file.suffix == ".tsv" and (found := _glue(file)):
        return found
    keys = _keys(file.document)
    for sign, read in LAYOUTS.items():
        if sign in keys:
            return read(file.document)
    for sign, dataset in official.SIGNS.items():
        if sign in keys and dataset in official.DATASETS.get(task, ""):
            return official.by_sign(task, paths if task == "dialogue" else [file.path], sign)

    ids = id_names(task)
    records = file.records(list(map(plain, ids)), plain(truth))
    columns = ["media", "split", *dict(TABLES.get(scorer_of(task).table, ())), "windows"]
    names = {
        "id": first_name(records, ids),
        truth: first_name(records, [truth, OTHER_NAMES.get(truth, truth)]),
    }
    for name in columns:
        spellings = [plain(each) for each in (name, OTHER_NAMES.get(name, name)) if plain(each) in records[0]]
        names = {name: spellings[0]} | names if spellings else names
    found = [{name: record.get(spelling) for name, spelling in names.items()} for record in records]
    if truth == "caption" and all(isinstance(row[truth], str) for row in found):
        lists = [printed_list(row[truth]) for row in found]
        if all(own is not None for own in lists):
            found = [row | {truth: own} for row, own in zip(found, lists, strict=True)]
    return [row | {truth: None} if row[truth] == "" else row for row in found]


def _filled(lines: list[str]) -> list[str]:
    return lines[: max((at for at, line in enumerate(lines, 1) if line), default=0)]


def _keys(document: Any) -> set[str]:
    """Those of the document and of its first record."""
    if isinstance(document, dict) and document:
        inner = document.get("annotations", document.get("data", next(iter(document.values()))))
        return set(document) | (set(inner) if isinstance(inner, dict) else _keys(inner))
    return (
        set(document[0])
        if isinstance(document, list) and document and isinstance(document[0], dict)
        else set()
    )


def _vqa(document: Any) -> list[Record]:
    """The catalogue's reader wants the questions too, which scoring does not."""
    return [
        row
        | {
            "id": row["question_id"],
            "media": row.get("image_id"),
            "answers": [a["answer"] for a in row["answers"]],
        }
        for row in document["annotations"]
    ]


def _vcr(document: Any) -> list[Record]:
    """The catalogue's reader wants each picture's file of boxes too."""
    return [
        {
            "id": row["annot_id"],
            "media": row["img_id"],
            "choices": list(map(str, row["answer_choices"])),
            "rationales": list(map(str, row["rationale_choices"])),
            "answer": row.get("answer_label"),
            "rationale": row.get("rationale_label"),
        }
        for row in document
    ]


def _qvhighlights(document: Any) -> list[Record]:
    return [
        {"id": row["qid"], "media": row["vid"], "windows": row["relevant_windows"]}
        | dict(zip(("start", "end"), row["relevant_windows"][0], strict=True))
        for row in document
    ]


def _valse(document: Any) -> list[Record]:
    return [
        foils.valse(row) | {"id": id_, "subset": row["linguistic_phenomena"]} for id_, row in document.items()
    ]


def _room_to_room(document: Any) -> list[Record]:
    """A path of the test has only its start. The instructions for one path are resampled together."""
    return [
        {"id": f"{row['path_id']}_{at}", "media": row["path_id"], "scan": row["scan"]}
        | {"path": row["path"] if len(row["path"]) > 1 else None}
        for row in document
        for at in range(min(len(row["instructions"]), 3))  # a few have a fourth, which is not scored
    ]


LAYOUTS: dict[str, Callable[[Any], list[Record]]] = {  # by a key that only that layout has
    "multiple_choice_answer": _vqa,
    "data_subtype": _vqa,
    "rationale_choices": _vcr,
    "relevant_windows": _qvhighlights,
    "mturk": _valse,
    "negative_caption": lambda rows: [foils.sugarcrepe(row) | {"id": id_} for id_, row in rows.items()],
    "caption_0": lambda rows: [foils.winoground(row) | {"id": row["id"]} for row in rows],
    "path_id": _room_to_room,
}


def _glue(file: Given) -> list[Record] | None:
    """One of GLUE's own files, in which quotes are text. Its header or its folder names its task."""
    header, *rows = file.rows(has_quotes=False) or [[]]
    subset = glue.subset_of(file.path.absolute().parent)
    by_header = {"Quality": "mrpc", "is_duplicate": "qqp", "score": "stsb", "gold_label": "mnli"}
    label = next((name for name in glue.LABELS if name in header), None)
    if label is None and len(header) == 4 and header[1] in ("0", "1"):
        rows, at, subset = [header, *rows], 1, "cola"  # which has no header
    elif label and (label != "label" or "id" not in header):
        at, subset = header.index(label), by_header.get(label, subset)
    else:
        return None
    at = -1 if at == len(header) - 1 else at  # some rows of MNLI and STS-B have more cells than others
    return [{"id": number, "label": row[at], "subset": subset} for number, row in enumerate(rows)]


def _graphs(folders: Sequence[Path], scans: set[str]) -> dict[str, Graph]:
    graphs: dict[str, Graph] = {}
    for path in (path for folder in folders for path in folder.glob("*_connectivity.json")):
        if (scan := path.name.removesuffix("_connectivity.json")) in scans:
            with explaining(path, "graph of viewpoints"):
                graphs[scan] = Building.from_connectivity(Given(path).document).graph
    return graphs
