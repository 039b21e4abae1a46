"""The eval stage: a model's scores on a task, or on its own objectives, over a held-out split."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from vltk.batches.examples import Examples
from vltk.batches.mixture import dataset_of
from vltk.batches.videos import VideoSource
from vltk.devices import PRECISIONS
from vltk.errors import UsageError, unknown
from vltk.nn.layers import set_precision
from vltk.progress import say
from vltk.stages.budget import announce
from vltk.stages.evaluate.objectives import ObjectivesExam
from vltk.stages.evaluate.overlap import Overlap, validated_split
from vltk.stages.evaluate.pictures import PicturesExam
from vltk.stages.evaluate.request import Request
from vltk.stages.evaluate.retrieval import USUAL_SHORTLIST, obstacle_in, shortlister
from vltk.stages.evaluate.source import source_for
from vltk.stages.evaluate.task import TaskExam, with_paths
from vltk.stages.hardware import Hardware
from vltk.stages.import_model import open_model
from vltk.stages.model_inputs import visual_source
from vltk.stages.shortfalls import shortfalls
from vltk.stages.task_data import examples_to_score
from vltk.store.artifact import PathLike
from vltk.store.files import write_text
from vltk.store.names import PREDICTIONS, SCORES, SCORES_FILES
from vltk.store.output import Output, stem
from vltk.store.shards import write_parquet
from vltk.store.splits import resolve_splits
from vltk.tasks import PRETRAINING, TASKS, find_task
from vltk.tasks.corpus_moments import CorpusMoments
from vltk.tasks.retrieval import Retrieval
from vltk.train.saved import WEIGHTS, Config, load_model, which_weights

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
    if out.is_complete:
        say(f"eval: {out.path} is already complete.")
        return out.path if dry_run else out.reuse(*SCORES_FILES)

    hardware, overlap = Hardware.claim(device, precision, workers), Overlap.between(trained, dataset)
    examples = (
        examples_to_score(task, source, overlap.ids) if task else Examples.read(dataset, source, overlap.ids)
    )
    held_out = validated_split(trained, task, dataset)
    splits = resolve_splits(split or request.split_among(examples.splits(), held_out), examples.splits())
    examples = examples.in_splits(split := "+".join(splits))
    some = examples.of_some_images(limit)
    system = load_model(trained.path, WEIGHTS[which]).to(hardware.device)
    set_precision(system, PRECISIONS[hardware.precision])
    exam: ObjectivesExam | TaskExam | PicturesExam
    if not task:
        visuals = visual_source([source], system, hardware.cores)
        exam = ObjectivesExam(system, some, visuals, hardware.device, request.settings["gallery"] or None)
    else:
        shown = None if find_task(task).images == 0 else visual_source([source], system, hardware.cores)
        if isinstance(shown, VideoSource):
            shown.shuffles_frames = shuffle_frames
        exam = TaskExam(
            system, some, examples, shown, hardware.device, task, request.settings, shuffle_images
        )
        if isinstance(exam.task, CorpusMoments) and len(some) == len(examples):
            videos = Examples.read_images(dataset, source, overlap.ids)
            videos = videos.where(videos.are_in(splits))
            exam.task.others = dict(zip(videos["id"], videos["sample"], strict=True))
        if isinstance(exam.task, Retrieval):
            if obstacle := obstacle_in(exam.examples):
                raise UsageError(f"There is no retrieval, since {obstacle}: choose another --split.")
            if chooser:
                exam.task.shortlister = shortlister(
                    chooser, dataset, hardware, dry_run, workers=workers, device=device
                )
                if not exam.task.shortlister:
                    return out.path
        if task == "generation":
            exam = PicturesExam(exam, trained, dataset)
    count = len(exam.examples)
    announce(
        f"eval: {count:,} examples of {split} ({hardware})",
        out.path,
        disk_bytes=2 * count * BYTES_PER_PREDICTION,
        seconds=hardware.seconds(system, exam.flops()),
    )
    if dry_run:
        return out.path

    protocol = {
        "split": split,
        "examples": count,
        "images_seen_in_training": overlap.count(exam.examples),
        "weights": which,
        "precision": hardware.precision,
        "extractor": config.extractor
        and config.extractor["options"] | {"weights": config.extractor["weights"]},
    } | ({"shortlist_model": chooser.path.name} if chooser else {})
    if which == "best" and held_out and set(held_out.split("+")) & set(splits):
        protocol["weights_chosen_on"] = held_out
    if len(some) < len(examples):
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
        write_text(out.path / SCORES, json.dumps(report, indent=2) + "\n")
        return out.finish({"examples": count}, files=SCORES_FILES)
