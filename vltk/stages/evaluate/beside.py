"""A model that was made smaller, measured beside its original: size, speed and score."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter as clock
from typing import Any

from vltk.batches.mixture import dataset_of
from vltk.errors import VltkError
from vltk.metrics.scoring import main_measure
from vltk.progress import format_bytes, say, show_table, silence
from vltk.stages.evaluate.objectives import ObjectivesExam
from vltk.stages.evaluate.request import Request
from vltk.stages.evaluate.sitting import Sitting
from vltk.stages.evaluate.source import source_for
from vltk.stages.evaluate.task import TaskExam
from vltk.stages.hardware import Hardware
from vltk.stages.smaller import BESIDE, SIDES, measured_on
from vltk.store.artifact import Artifact, PathLike
from vltk.store.locks import LOCK, Lock
from vltk.store.names import LAST_WEIGHTS
from vltk.store.workspace import remember
from vltk.tasks import PRETRAINING
from vltk.train.saved import WEIGHTS, Config

IMAGES = (1000, 500, 200, 100, 50, 20)  # the first of these that the original should score within...
PATIENCE_SECONDS = 30
ALSO_SHOWN = ("perplexity", "next_code_accuracy")  # of writing and of painting, which recalls do not tell
LEAST_SECONDS, MOST_RUNS = 2, 3  # a run that is shorter is repeated, since the first also prepares kernels


def measure_beside(
    smaller: Artifact,
    original: Artifact,
    which: str = "last",
    *,
    data: PathLike | None = None,
    limit: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> None:
    """Print the figures, and keep them in the manifest. Kept ones serve, unless other data is asked for."""
    found = smaller.manifest.details.get(BESIDE, {})
    is_measured = bool(found.get("tasks"))
    if not is_measured or data or limit:
        hardware = Hardware.claim(device, precision, workers)
        files = original.path / WEIGHTS[which], smaller.path / LAST_WEIGHTS
        found = {
            "bytes": {side: file.stat().st_size for side, file in zip(SIDES, files, strict=True)},
            "hardware": f"{hardware}, {hardware.cores} core{'s' * (hardware.cores > 1)}",
            "tasks": {},
        }
        for task in Config.read(smaller.path).tasks or [PRETRAINING]:
            try:
                found["tasks"][task] = _measured(smaller, original, which, task, data, limit, hardware)
            except VltkError as error:
                if data or is_measured:
                    raise
                say(f"Speed and score were not measured for {task}. {error}")
        with Lock(smaller.path / LOCK).held(wait=True):
            details = smaller.manifest.details | {BESIDE: found}
            replace(smaller.manifest, details=details).write(smaller.path)
        remember(smaller.path)  # and not any features that were extracted on the way
    _show(found)


def _measured(
    smaller: Artifact,
    original: Artifact,
    which: str,
    task: str,
    data: PathLike | None,
    limit: int | None,
    hardware: Hardware,
) -> dict[str, Any]:
    config = Config.read(smaller.path)
    request = Request.settle(config, task, {}, "usual")
    source = source_for(smaller, config, data, False, request.task, workers=hardware.cores)
    assert source
    request = replace(request.on(dataset_of(source)), official_split=None)  # a test split is for the end
    ours = Sitting.open(smaller, "last", source, request, None, hardware)
    theirs = Sitting.open(original, which, source, request, ours.split, hardware)
    for images in [limit] if limit else IMAGES:
        exam = theirs.exam(theirs.examples.of_some_images(images))
        if exam.seconds(hardware) <= PATIENCE_SECONDS:
            break
    say(f"Measuring both models on {len(exam.examples):,} examples.")
    exams = exam, ours.exam(ours.examples.of_some_images(images))
    found = dict(zip(SIDES, map(_timed, exams), strict=True))
    seen = [sitting.overlap.count(one.examples) for sitting, one in zip((theirs, ours), exams, strict=True)]
    return found | {
        "dataset": dataset_of(source).path.name,
        "split": ours.split,
        "examples": len(exam.examples),
        "images_seen_in_training": max(filter(None, seen), default=0),
    }


def _timed(exam: ObjectivesExam | TaskExam) -> dict[str, Any]:
    seconds: list[float] = []
    while sum(seconds) < LEAST_SECONDS and len(seconds) < MOST_RUNS:
        started = clock()
        with silence(bool(seconds)):
            report = exam.run()[0]
        seconds.append(clock() - started)
    return {
        "examples_per_second": float(f"{len(exam.examples) / min(seconds):.4g}"),
        "scores": report["scores"],
        "intervals": report["protocol"].get("intervals", {}),
    }


def _show(found: Mapping[str, Any]) -> None:
    before, after = (found["bytes"][side] for side in SIDES)
    rows = [["weights", format_bytes(before), format_bytes(after), f"{after / before:.2f}x"]]
    for task, own in found["tasks"].items():
        of = f"{task}: " * (len(found["tasks"]) > 1)
        before, after = (own[side]["examples_per_second"] for side in SIDES)
        rows.append([f"{of}examples a second", f"{before:,.1f}", f"{after:,.1f}", f"{after / before:.2f}x"])
        if scores := own["smaller"]["scores"]:
            for name in dict.fromkeys([main_measure(task, scores), *filter(scores.__contains__, ALSO_SHOWN)]):
                before, after = (own[side]["scores"].get(name, float("nan")) for side in SIDES)
                rows.append([of + name, f"{before:,.2f}", f"{after:,.2f}", f"{after - before:+,.2f}"])
    show_table([found["hardware"], *SIDES, "change"], rows)
    for note in measured_on(found):
        say(note)
