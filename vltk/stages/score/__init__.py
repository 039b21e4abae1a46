"""The score stage: predictions made anywhere, against references, with no model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from vltk.errors import UsageError, unknown
from vltk.metrics import scoring
from vltk.metrics.measures import Scored
from vltk.sources.cells import line_place
from vltk.stages.score.files import Given
from vltk.stages.score.predictions import read_predictions
from vltk.stages.score.references import References, read_references
from vltk.store.manifest import MANIFEST
from vltk.store.names import PREDICTIONS
from vltk.store.paths import PathLike, listed, locate

TEXT_TASKS = ("captioning", "translation")
# Their predictions are by query, not by example. Each ranks the references of one of TEXT_TASKS.
RETRIEVALS = {"retrieval": "captioning", "multilingual-retrieval": "translation"}
# What an evaluation's protocol says of its predictions, which holds whatever they are scored against.
CAVEATS = (
    "images_seen_in_training",
    "without_labels",
    "weights_chosen_on",
    "texts_cut",
    "cut_at",
    "shuffled_images",
    "shuffled_frames",
)


def score(
    task: str | None = None,
    *,
    predictions: PathLike,
    references: PathLike | Sequence[PathLike] = (),
    split: str | None = None,
    subset: str | None = None,
    partial: bool = False,
    bertscore: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score predictions, and return `task`, `scores` and `protocol`. See `vltk score` for the keywords."""
    if not (path := locate(predictions)).exists():
        raise UsageError(f"{path} does not exist: check the path of the predictions.")
    paths = list(map(locate, listed(references)))
    folder, predicted = path.parent if path.name == PREDICTIONS else path, None
    caveats = {}
    if _is_artifact(folder):
        from vltk.stages.score.artifacts import Evaluation
        from vltk.store.artifact import Artifact

        evaluation = Evaluation(Artifact.open(folder, "scores"))
        if evaluation.task == "generation":
            raise UsageError(f"Only `vltk eval` can judge pictures, and its scores are in {folder}.")
        if evaluation.task in RETRIEVALS:
            if paths or split or subset or settings or bertscore or task not in (None, evaluation.task):
                raise UsageError(
                    "Retrieval by `vltk eval` is scored as it was ranked: give only --predictions."
                )
            from vltk.stages.score.retrieval import rescore

            return rescore(evaluation, RETRIEVALS[evaluation.task]).report(evaluation.task)
        predicted, task = evaluation.predictions(), task or evaluation.task
        earlier = evaluation.report["protocol"]
        caveats = {
            name: earlier[name] for name in (*CAVEATS, *["incomplete"] * (not paths)) if name in earlier
        }
        if not paths:
            subset = subset or earlier.get("language")
            paths, split = [evaluation.dataset.path], split or evaluation.split
            partial = True  # as `eval --limit` is
        settings = {**earlier.get("scoring", {}), **(settings or {})}
    elif path.is_dir():  # as `vltk export` prints
        if len(files := list(path.iterdir())) != 1:
            raise UsageError(f"{path} is a folder that vltk did not write: give --predictions a file.")
        path = files[0]
    if not (task and paths):
        raise UsageError(
            f"Only what `vltk eval` wrote is scored without {'--references' if task else '--task'}: give it."
        )
    if bertscore and task not in TEXT_TASKS:
        raise UsageError(f"BERTScore compares texts, so it is for {' and '.join(TEXT_TASKS)}: leave it out.")
    if task in RETRIEVALS:
        if partial or (subset and RETRIEVALS[task] != "translation"):
            raise UsageError("Retrieval ranks among all the references: leave out --subset and --partial.")
        return _retrieval(RETRIEVALS[task], path, paths, split, subset, settings or {}).report(task)
    settings = _typed_settings(task, settings or {})

    truth = _references(task, paths, split)
    table = _in_subset(task, truth.table, subset) if subset else truth.table
    if predicted is None:
        can_align = truth.is_lines or (task == "translation" and truth.is_in_order)
        line_ids = scoring.example_ids(task, table) if can_align else None
        predicted = read_predictions(task, Given(path), line_ids, table)
    protocol = truth.protocol | caveats | ({"subset": subset} if subset else {})
    if subset:
        others = set(scoring.example_ids(task, truth.table)) - set(scoring.example_ids(task, table))
        predicted = predicted.filter([id_ not in others for id_ in predicted["id"].to_pylist()])
    if partial and len(some := scoring.only(task, table, set(predicted["id"].to_pylist()))) not in (
        0,
        len(table),
    ):
        protocol["partial"] = f"only those predicted, of {len(scoring.example_ids(task, table)):,} examples"
        table = some
    scored = scoring.score(task, table, predicted, **truth.settings | settings)
    if bertscore:
        scored = _with_bertscore(scored, bertscore, task, table, predicted)
    return replace(scored, protocol=protocol | scored.protocol).report(task)


def _is_artifact(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _retrieval(
    text_task: str,
    path: Path,
    paths: Sequence[Path],
    split: str | None,
    language: str | None,
    settings: Mapping[str, Any],
) -> Scored:
    from vltk.stages.score.retrieval import as_captions, score_file

    truth = _references(text_task, paths, split)
    table = _in_subset(text_task, truth.table, language) if language else truth.table
    scored = score_file(path, as_captions(table) if text_task == "translation" else table, settings)
    chosen = {"subset": language} if language else {}
    return replace(scored, protocol=truth.protocol | chosen | scored.protocol)


def _references(task: str, paths: Sequence[Path], split: str | None) -> References:
    if not _is_artifact(paths[0]):
        return read_references(task, paths, split)
    from vltk.stages.score.artifacts import dataset_behind, has_ordered_ids, references_in
    from vltk.stages.shortfalls import shortfalls
    from vltk.store.artifact import Artifact

    if paths[1:]:
        raise UsageError("A dataset has all the references: give --references nothing else.")
    dataset = dataset_behind(Artifact.open(paths[0], "dataset", "features"))
    table, split = references_in(dataset, task, split)
    lacking = "; ".join(shortfalls(dataset, split))
    if is_in_order := task == "translation" and has_ordered_ids(dataset):
        ids = table["id"].to_pylist()
        table = table.take(sorted(range(len(ids)), key=lambda at: line_place(ids[at])))
    protocol = {"split": split} | ({"incomplete": lacking} if lacking else {})
    return References(table, protocol, is_in_order=is_in_order)


def _in_subset(task: str, table: pa.Table, subset: str) -> pa.Table:
    """Translations are chosen by language. Where no row names another, all are of the one asked for."""
    name = "language" if task == "translation" else "subset"
    if name not in table.column_names:
        raise UsageError(f"The references of {task} have no subsets: leave out --subset.")
    values = table[name].to_pylist()
    if {*values} <= {None, "", subset} and task in ("glue", "translation"):
        return table.set_column(table.column_names.index(name), name, pa.array([subset] * len(table)))
    if subset not in values:
        raise unknown(name, subset, sorted(set(filter(None, values))) or ["none"])
    return table.filter([value == subset for value in values])


def _typed_settings(task: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults, typed = scoring.scorer_of(task).settings, dict(settings)
    for name, value in settings.items():
        if name not in defaults:
            raise scoring.unknown_setting(task, name)
        if isinstance(defaults[name], bool) and isinstance(value, str):
            if value.lower() not in ("true", "false"):
                raise UsageError(f"{name} is true or false, not {value!r}.")
            typed[name] = value.lower() == "true"
    return typed


def _with_bertscore(scored: Scored, model: str, task: str, table: pa.Table, predicted: pa.Table) -> Scored:
    from vltk.stages.score.bertscore import bertscore

    examples = scoring.pair(task, table, predicted)
    truths = examples["captions"] if task == "captioning" else [[text] for text in examples["translation"]]
    more = bertscore(model, examples.predicted, truths)
    return Scored(
        scored.scores | more.scores, scored.intervals | more.intervals, more.protocol | scored.protocol
    )
