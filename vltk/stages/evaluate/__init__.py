"""The eval stage: a model's objectives and zero-shot retrieval on a held-out split."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.loader import HELD_OUT_SEED, Loader
from vltk.batches.mixture import dataset_of
from vltk.devices import PRECISIONS
from vltk.errors import UsageError, VltkError, unknown
from vltk.metrics.retrieval import TIE_RULE
from vltk.nn.layers import set_precision
from vltk.progress import ProgressBar, say
from vltk.stages.budget import announce
from vltk.stages.evaluate.overlap import images_seen
from vltk.stages.evaluate.source import source_for
from vltk.stages.hardware import Hardware, forward_flops
from vltk.stages.import_model import open_model
from vltk.stages.model_inputs import visual_source
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import write_text
from vltk.store.names import PREDICTIONS, SCORES, SCORES_FILES
from vltk.store.output import Output, stem
from vltk.store.shards import write_parquet
from vltk.store.splits import validation_split
from vltk.systems.system import System
from vltk.tasks import TASKS
from vltk.tasks.retrieval import PREDICTIONS_SCHEMA, Retrieval
from vltk.train.saved import WEIGHTS, Config, load_model, which_weights
from vltk.train.validation import held_out_losses, measures

BYTES_PER_PREDICTION = 100


def evaluate(
    model: PathLike,
    *,
    task: str = "pretraining",
    data: PathLike | None = None,
    split: str | None = None,
    gallery: int | None = 100,
    limit: int | None = None,
    best: bool = False,
    average: bool = False,
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
) -> Path:
    """Score a model, and return the folder that holds `scores.json`.

    The keywords are the options of `vltk eval`. A `gallery` of None ranks among all the images.
    """
    if task not in ("pretraining", *TASKS):
        raise unknown("task", task, TASKS)
    for name, value in (("gallery", gallery), ("limit", limit)):
        if value is not None and value < 2:
            raise UsageError(f"--{name} must be at least 2, not {value}.")
    trained = open_model(model)
    which = which_weights(trained, best, average)
    config = Config.read(trained.path)
    source = source_for(trained, config, data, dry_run, workers=workers, device=device)
    if source is None:
        say("eval: its own needs can be estimated once those features exist.")
        return trained.path

    options = {
        "task": task,
        "split": split,
        "gallery": gallery,
        "limit": limit,
        "best": best,
        "precision": precision,
    } | ({"average": True} if average else {})
    out = Output("scores", f"{stem(trained)}-scores", options, [trained, source], output)
    if out.is_complete:
        say(f"eval: {out.path} is already complete.")
        return out.path if dry_run else out.reuse(*SCORES_FILES)

    hardware = Hardware.claim(device, precision, workers)
    examples = Examples.read(dataset_of(source), source)
    split = split or _default_split(examples, trained if data is None else None)
    examples = _some_images(examples.in_splits(split), limit)
    system = load_model(trained.path, WEIGHTS[which]).to(hardware.device)
    # These give no score, and an imported model may have been trained on other labels.
    system.idle |= {name for name in system.objectives if name.startswith("region_")}
    if not system.objectives:
        raise UsageError(f"{trained.path} has no head that gives a score: train one with `pretrain --init`.")
    set_precision(system, PRECISIONS[hardware.precision])
    visuals = visual_source([source], system, hardware.cores)
    loader = Loader(
        examples, visuals, system.tokenizer, system.preset.max_tokens, config.data.answers, hardware.device
    )
    obstacle = _obstacle_to_retrieval(system, examples)
    if obstacle and task == "retrieval":
        raise UsageError(f"This {config.arch} model cannot do retrieval, since {obstacle}: leave out --task.")
    if obstacle:
        say(f"eval: there is no retrieval, since {obstacle}.")
    retrieval = None if obstacle else Retrieval(loader, gallery)
    announce(
        f"eval: {len(examples):,} examples of {split} ({hardware})",
        out.path,
        disk_bytes=2 * len(examples) * BYTES_PER_PREDICTION,
        seconds=_seconds(system, loader, retrieval, hardware),
    )
    if dry_run:
        return out.path

    protocol = {
        "split": split,
        "examples": len(examples),
        "images_seen_in_training": images_seen(trained, source, examples),
        "weights": which,
        "precision": hardware.precision,
        "scale": "0-100",
        "extractor": config.extractor
        and config.extractor["options"] | {"weights": config.extractor["weights"]},
    }
    with out.writing():
        found: dict[str, tuple[float, float]] = {}
        predictions = PREDICTIONS_SCHEMA.empty_table()
        if task == "pretraining":
            with ProgressBar("objectives", len(examples), "examples") as bar:
                found |= measures(held_out_losses(system, loader, bar.advance))
        if retrieval:
            with ProgressBar("retrieval", retrieval.pairs, "pairs") as bar:
                recalls, predictions = retrieval.run(system, bar.advance)
            found |= recalls
            protocol |= {
                "images": retrieval.images,
                "captions": retrieval.captions,
                "gallery": retrieval.gallery,
            }
            protocol |= {"folds": len(retrieval.folds), "ranked_by": system.ranks_by, "ties": TIE_RULE}
        _write(out.path, task, found, protocol, predictions)
        return out.finish({"examples": len(examples)}, files=SCORES_FILES)


def _default_split(examples: Examples, trained: Artifact | None) -> str:
    """The model's held-out split if this is its own data, or else the data's validation split."""
    names = examples.splits()
    if split := (trained and trained.manifest.details["val_split"]) or validation_split(names):
        return split
    raise VltkError(
        f"The data has no validation split: choose one of {', '.join(sorted(names))} with --split."
    )


def _obstacle_to_retrieval(model: System, examples: Examples) -> str | None:
    if not model.ranks_by:
        return "it has no score for a pair"
    return (
        "the split has fewer than two images with captions" if len(examples.captions().images()) < 2 else None
    )


def _some_images(examples: Examples, limit: int | None) -> Examples:
    chosen = np.random.default_rng(HELD_OUT_SEED).permutation(examples.images())[:limit]
    return examples.take(np.flatnonzero(np.isin(examples["image"], chosen)))


def _seconds(model: System, loader: Loader, retrieval: Retrieval | None, hardware: Hardware) -> float:
    one = loader.batch(np.zeros(1, int), Draws(HELD_OUT_SEED, 0))
    flops = 2 * len(loader.examples) * forward_flops(model, lambda: model(one))
    if retrieval and model.fuses:
        with torch.no_grad():
            text, image = model.encode_text(one.text), model.encode_images(one.visual)
        flops += retrieval.pairs * forward_flops(model, lambda: model.similarity(text, image))
    return hardware.seconds(model, flops)


def _write(
    folder: Path,
    task: str,
    found: dict[str, tuple[float, float]],
    protocol: dict[str, Any],
    predictions: pa.Table,
) -> None:
    scores, chance = ({name: round(pair[side], 2) for name, pair in found.items()} for side in (0, 1))
    report = {"task": task, "scores": scores, "protocol": protocol | {"chance": chance}}
    write_parquet(predictions, folder / PREDICTIONS)
    write_text(folder / SCORES, json.dumps(report, indent=2) + "\n")
