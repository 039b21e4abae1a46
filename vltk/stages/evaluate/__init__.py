"""The eval stage: a model's scores on a task, or on its own objectives, over a held-out split."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError, unknown
from vltk.progress import say
from vltk.stages.budget import announce
from vltk.stages.evaluate.breakdown import BY, Breakdown
from vltk.stages.evaluate.objectives import ObjectivesExam
from vltk.stages.evaluate.pictures import PicturesExam
from vltk.stages.evaluate.request import Request
from vltk.stages.evaluate.retrieval import USUAL_SHORTLIST, shortlister
from vltk.stages.evaluate.sitting import Sitting
from vltk.stages.evaluate.source import source_for
from vltk.stages.evaluate.task import TaskExam, with_paths
from vltk.stages.hardware import Hardware
from vltk.stages.import_model import open_model
from vltk.stages.shortfalls import shortfalls
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import write_text
from vltk.store.names import PREDICTIONS, SCORES, SCORES_FILES
from vltk.store.output import Output, stem
from vltk.store.parquet import read_parquet, write_parquet
from vltk.store.paths import listed
from vltk.tasks import PRETRAINING, TASKS
from vltk.tasks.retrieval import Retrieval
from vltk.train.saved import Config, which_weights

BYTES_PER_PREDICTION = 100


def evaluate(
    model: PathLike,
    *,
    task: str | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    gallery: int | Literal["usual"] | None = "usual",
    shortlist: int | None = None,
    shortlist_model: PathLike | None = None,
    limit: int | None = None,
    by: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    shuffle_images: bool = False,
    shuffle_frames: bool = False,
    best: bool = False,
    average: bool = False,
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
) -> Path:
    """Score a model, and return the folder that holds `scores.json`.

    The keywords are the options of `vltk eval`; `settings` holds those given by --set. A `gallery` of None
    ranks among all the images.
    """
    if task not in (None, PRETRAINING, *TASKS):
        raise unknown("task", str(task), [PRETRAINING, *TASKS])
    for name, value in (("gallery", gallery), ("limit", limit)):
        if isinstance(value, int) and value < 2:
            raise UsageError(f"--{name} must be at least 2, not {value}.")
    trained = open_model(model)
    which = which_weights(trained, best, average)
    config = Config.read(trained.path)
    chooser = None if shortlist_model is None else open_model(shortlist_model)
    if shortlist or chooser:
        if task not in (None, "retrieval"):
            raise UsageError(f"A shortlist is for retrieval, not {task}: leave it out.")
        task, settings = "retrieval", {"shortlist": shortlist or USUAL_SHORTLIST, **(settings or {})}
    request = Request.settle(config, task, settings or {}, gallery)
    task = request.task
    if (shuffle_images or shuffle_frames) and not task:
        option = "--shuffle-images" if shuffle_images else "--shuffle-frames"
        raise UsageError(f"{option} is for a task: name one with --task.")
    source = source_for(trained, config, data, dry_run, task, split, workers=workers, device=device)
    if source is None:
        say("eval: its own needs can be estimated once those features exist.")
        return trained.path
    dataset = dataset_of(source)
    request = request.on(dataset)
    if shuffle_frames and dataset.media != "video":
        raise UsageError(f"{dataset.path} holds no videos: leave out --shuffle-frames.")

    options = request.options | {"split": split, "limit": limit, "best": best, "precision": precision}
    unusual: dict[str, Any] = {"average": average, "shuffle_images": shuffle_images}
    unusual["shuffle_frames"] = shuffle_frames
    unusual["shortlist_model"] = chooser and chooser.fingerprint
    options |= {name: value for name, value in unusual.items() if value}
    out = Output("scores", f"{stem(trained)}-scores", options, [trained, source], output)
    stored = _stored(out)
    by = [one for one in listed(by) if one not in (stored or {}).get(BY, {})]
    if stored and not by:
        say(f"eval: {out.path} is already complete.")
        return out.path if dry_run else out.reuse(*SCORES_FILES)

    hardware = Hardware.claim(device, precision, workers)
    sitting = Sitting.open(trained, which, source, request, split, hardware)
    split, held_out, some = sitting.split, sitting.held_out, sitting.examples.of_some_images(limit)
    exam: ObjectivesExam | TaskExam | PicturesExam = sitting.exam(some, shuffle_images, shuffle_frames)
    if isinstance(exam, TaskExam) and isinstance(exam.task, Retrieval) and chooser and not stored:
        exam.task.shortlister = shortlister(
            chooser, dataset, hardware, dry_run, workers=workers, device=device
        )
        if not exam.task.shortlister:
            return out.path
    if isinstance(exam, TaskExam) and task == "generation":
        exam = PicturesExam(exam, trained, dataset)
    count, breakdown = len(exam.examples), Breakdown.of(by, exam.grouped_rows(), dataset) if by else None
    if stored and breakdown:
        say(f"eval: {out.path} has the predictions, so the model is not run again.")
        if dry_run:
            return out.path
        predictions = read_parquet(Artifact.open(out.path).file(PREDICTIONS))
        report = breakdown.added_to(stored, exam.group_scorer(stored, predictions))
        with out.writing():
            return _finish(out, report, count)
    announce(
        f"eval: {count:,} examples of {split} ({hardware})",
        out.path,
        disk_bytes=2 * count * BYTES_PER_PREDICTION,
        seconds=exam.seconds(hardware),
    )
    if dry_run:
        return out.path

    protocol = {
        "split": split,
        "examples": count,
        "images_seen_in_training": sitting.overlap.count(exam.examples),
        "weights": which,
        "precision": hardware.precision,
        "extractor": config.extractor
        and config.extractor["options"] | {"weights": config.extractor["weights"]},
    } | ({"shortlist_model": chooser.path.name} if chooser else {})
    if which == "best" and held_out and set(held_out.split("+")) & set(sitting.splits):
        protocol["weights_chosen_on"] = held_out
    if len(some) < len(sitting.examples):
        protocol["incomplete"] = f"--limit chose {limit:,} of its images"
    elif not isinstance(exam, ObjectivesExam) and (
        faults := list(shortfalls(dataset, split, exam.size, source))
    ):
        protocol["incomplete"] = "; ".join(faults)
    if shuffle_frames:
        protocol["shuffled_frames"] = True
    with out.writing():
        report, predictions = exam.run()
        predictions = with_paths(predictions, exam.examples.table, dataset)
        report["protocol"] = protocol | report["protocol"]
        write_parquet(predictions, out.path / PREDICTIONS)
        if breakdown:
            report = breakdown.added_to(report, exam.group_scorer(report, predictions))
        return _finish(out, report, count)


def _stored(out: Output) -> dict[str, Any] | None:
    return json.loads(Artifact.open(out.path).file(SCORES).read_bytes()) if out.is_complete else None


def _finish(out: Output, report: Mapping[str, Any], examples: int) -> Path:
    write_text(out.path / SCORES, json.dumps(report, indent=2) + "\n")
    return out.finish({"examples": examples}, files=SCORES_FILES)
