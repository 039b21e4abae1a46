"""Predictions, as a submission: only if they are of the whole split, and each is there once."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.metrics import scoring
from vltk.metrics.examples import Paired
from vltk.progress import say
from vltk.stages.export.leaderboards import WRITERS, Origin
from vltk.stages.score.artifacts import Evaluation, has_ordered_ids, references_in, source_ids
from vltk.stages.shortfalls import shortfalls
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import atomic_folder, is_vacant
from vltk.store.output import stem
from vltk.store.paths import locate

ANYWAY = "or give --partial to write what there is"


def export_submission(scores: Artifact, partial: bool, output: PathLike | None, dry_run: bool) -> Path:
    evaluation = Evaluation(scores)
    task, split = evaluation.task, evaluation.split
    if task not in WRITERS:
        raise UsageError(f"{task} has no submission file: vltk writes those of {', '.join(WRITERS)}.")
    if any(name.startswith("shuffled_") for name in evaluation.report["protocol"]):
        raise UsageError(
            "These predictions are a baseline from shuffled input: run `vltk eval` without that."
        )
    origin = Origin(
        evaluation.dataset.manifest.options.get("source", ""), split, has_ordered_ids(evaluation.dataset)
    )
    predictions = evaluation.predictions()
    table = _examples(evaluation, set(predictions["id"].to_pylist()))
    ids = table["id"].to_pylist()
    given = scoring.checked(task, predictions, known=ids)
    if not partial:
        _require_whole(evaluation.dataset, origin, len(given), len(ids))
    table = table.filter([id_ in given for id_ in ids])
    name, text = WRITERS[task](Paired(table, [given[id_] for id_ in ids if id_ in given]), origin)

    usual = workspace.home() / f"{stem(scores)}-submission-{scores.fingerprint[:8]}"
    folder, content = usual if output is None else locate(output), f"{text}\n".encode()
    say(f"export: {len(given):,} predictions of {split}, as {name}.")
    if not is_vacant(folder):
        if not ((folder / name).is_file() and (folder / name).read_bytes() == content):
            raise UsageError(f"{folder} holds something other than this export: choose a new folder for -o.")
    elif not dry_run:
        with atomic_folder(folder) as whole:
            whole.mkdir()
            (whole / name).write_bytes(content)
    return folder


def _examples(evaluation: Evaluation, predicted: set[str]) -> pa.Table:
    """A row for each that the submission needs."""
    dataset, task = evaluation.dataset, evaluation.task
    if task == "captioning":  # a split whose captions are secret has no rows in their table
        images = dataset.stored(["key", "split", "group", "span"])
        images = images.filter(pc.field("split").isin(evaluation.split.split("+")))
        return images.append_column("id", [list(map(source_ids(dataset).get, images["key"].to_pylist()))])
    table, _ = references_in(dataset, task, evaluation.split)
    if name := {"translation": "language", "glue": "subset"}.get(task):
        chosen = set(scoring.only(task, table, predicted)[name].to_pylist())
        return table.filter([value in chosen for value in table[name].to_pylist()])
    return table


def _require_whole(dataset: Artifact, origin: Origin, predicted: int, stored: int) -> None:
    if predicted < stored:
        raise VltkError(
            f"Only {predicted:,} of the {stored:,} examples of {origin.split} have a prediction: "
            f"run `vltk eval` without --limit, on features of every image, {ANYWAY}."
        )
    for fault in shortfalls(dataset, origin.split, stored):
        raise VltkError(
            f"{dataset.path} does not have all of {origin.split}, since {fault}: fetch the whole split and "
            f"run `vltk eval` on that, {ANYWAY}."
        )
