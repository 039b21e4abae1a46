"""Predictions, as a submission: only if they are of the whole split, and each is there once."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.metrics import scoring
from vltk.metrics.examples import Paired
from vltk.progress import say
from vltk.stages.export.leaderboards import WRITERS, Origin
from vltk.stages.score.artifacts import Evaluation, references_in, source_ids
from vltk.store import workspace
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import atomic_folder, is_vacant
from vltk.store.output import stem
from vltk.store.paths import locate

OFFICIAL_COUNTS = {  # of examples, by dataset and split
    "vqa-v1": {"val": 121_512, "test": 244_302},
    "vqa-v2": {"val": 214_354, "test": 447_793},
    "gqa": {"testdev": 12_578},
    "nlvr2": {"dev": 6982, "test1": 6967, "test2": 6970},
    "vcr": {"val": 26_534, "test": 25_263},
    "coco-2014": {"val": 40_504},
    "nocaps": {"val": 4500, "test": 10_600},
    "visdial": {"val": 2064, "test": 8000},
    "multi30k": {"val": 1014, "test_2016_flickr": 1000, "test_2017_flickr": 1000},
    "tvr": {"val": 10_895, "test_public": 5445},
}
ANYWAY = "or give --partial to write what there is"


def export_submission(scores: Artifact, partial: bool, output: PathLike | None, dry_run: bool) -> Path:
    evaluation = Evaluation(scores)
    task, split = evaluation.task, evaluation.split
    if task not in WRITERS:
        raise UsageError(f"{task} has no submission file: vltk writes those of {', '.join(WRITERS)}.")
    origin = Origin(evaluation.dataset.manifest.options.get("source", ""), split)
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
            f"run `vltk eval` without --limit, {ANYWAY}."
        )
    official = OFFICIAL_COUNTS.get(origin.dataset, {}).get(origin.split)
    if official and stored != official:
        raise VltkError(
            f"{origin.dataset} has {official:,} examples in {origin.split}, and {dataset.path} has "
            f"{stored:,}: fetch the whole split and run `vltk eval` on that, {ANYWAY}."
        )
    is_limited = not dataset.manifest.details.get("plan", {}).get("is_whole_source", True)
    if is_limited and not official and not origin.dataset.startswith("shapes"):  # which has no end
        raise VltkError(
            f"{dataset.path} was fetched with --limit: fetch it whole and run `vltk eval`, {ANYWAY}."
        )
    tried, kept = (
        set(index.filter(pc.field("split") == origin.split)["key"].to_pylist())
        for index in (dataset.index(["key", "split"]), dataset.stored(["key", "split"]))
    )
    if lost := tried - kept:
        raise VltkError(
            f"{len(lost):,} of the files of {origin.split} failed or were filtered out of {dataset.path}, "
            f"and their examples with them: fetch those and run `vltk eval` again, {ANYWAY}."
        )
