"""The pretrain stage: a dataset or its features become a model."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.loader import Loader
from vltk.batches.order import steps_per_epoch
from vltk.batches.tokenizer import Tokenizer
from vltk.devices import PRECISIONS
from vltk.errors import UsageError, VltkError, unknown
from vltk.nn.layers import initial_scale, initialise
from vltk.progress import say
from vltk.stages.budget import announce
from vltk.stages.model_inputs import Hardware, artifact_for, dataset_of, extractor_of, visual_source
from vltk.store.artifact import Artifact, PathLike
from vltk.store.names import CHECKPOINT, MODEL_FILES, TOKENIZER
from vltk.store.output import Output, stem
from vltk.store.splits import validation_split
from vltk.systems import SIZES, find_system
from vltk.systems.presets import OWN_TOKENIZER, Preset
from vltk.systems.system import DataShape
from vltk.train.loop import train
from vltk.train.optimiser import Optimiser
from vltk.train.run import Run
from vltk.train.saved import Config
from vltk.train.schedule import Budget

MOST_ANSWERS = 9500
VOCABULARY_TEXTS = 200_000  # read to build a tokenizer
SCALE_IMAGES = 512  # read to standardise features
VALIDATION_EXAMPLES = 2048
# Last and best weights, and a checkpoint (weights and two moments) while the next is being written.
DISK_BYTES_PER_PARAMETER = 4 * (2 + 2 * 3)


def pretrain(
    data: PathLike,
    *,
    arch: str,
    size: str = "base",
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    train_split: str = "train",
    val_split: str | None = None,
    settings: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
) -> Path:
    """Pretrain a system, and return the model's folder. Calling it again finishes an interrupted run.

    The keywords are the options of `vltk pretrain`; `settings` holds those given by --set.
    """
    system = find_system(arch)
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    overrides = dict(settings or {}) | ({} if batch_size is None else {"batch_size": batch_size})
    preset: Preset = system.load().PRESETS[size].override(overrides)
    length = _length(steps=steps, epochs=epochs, minutes=minutes) or {"epochs": preset.epochs}
    if not 0 <= seed < 2**63:
        raise UsageError(f"--seed must be from 0 to 2^63 - 1, not {seed}.")
    given = Artifact.open(data, "features", "dataset")
    hardware = Hardware.claim(device, precision, workers)
    source = artifact_for(system, given, dry_run, workers=workers, device=device)
    if source is None:
        say("pretrain: its own needs can be estimated once those features exist.")
        return given.path

    options = {"arch": arch, "size": size, **length, "seed": seed, "preset": asdict(preset)}
    options |= {"train_split": train_split, "val_split": val_split, "precision": precision}
    out = Output("model", f"{stem(source)}-{arch}-{size}", options, [source], output)
    if out.is_complete:
        say(f"pretrain: {out.path} is already complete.")
        return out.path if dry_run else out.reuse()

    training, held_out, val_split = _split(Examples.read(dataset_of(source), source), train_split, val_split)
    if len(training) < preset.batch_size:
        say(f"There are only {len(training)} training examples, so that is the batch size.")
        preset = replace(preset, batch_size=len(training))
    budget = _budget(length, steps_per_epoch(len(training), preset.batch_size))
    shape = DataShape(source.manifest.details.get("widths", {}), training.commonest_answers(MOST_ANSWERS))
    config = Config(arch, size, asdict(preset), shape, extractor_of(source))
    tokenizer = _tokenizer(preset, training, out.path)

    torch.manual_seed(seed)
    model = config.build(tokenizer)
    initialise(model, initial_scale(preset.width))
    visuals = visual_source(source, model, hardware.cores)
    loader = Loader(training, visuals, tokenizer, preset.max_tokens, shape.answers, hardware.device)
    if source.kind == "features":
        model.fit_features(
            visuals.load(np.unique(training.spread(SCALE_IMAGES)["sample"]))["features"].values
        )
    optimiser = Optimiser(model.to(hardware.device), PRECISIONS[hardware.precision])

    parameters = sum(parameter.numel() for parameter in model.parameters())
    trial = loader.batch(np.linspace(0, len(training) - 1, 4).astype(int), Draws(seed, 0))
    step_seconds = 3 * hardware.seconds(model, lambda: model(trial)) * preset.batch_size / len(trial.places)
    announce(
        f"pretrain: {parameters / 1e6:.1f}M parameters on {len(training):,} examples ({hardware})",
        out.path,
        disk_bytes=parameters * DISK_BYTES_PER_PARAMETER - _bytes_written(out.path),
        seconds=budget.steps * step_seconds if budget.steps else budget.seconds,
    )
    if dry_run:
        return out.path

    with out.writing():
        config.write(out.path, tokenizer)
        run = Run(out.path, optimiser)
        if run.step:
            say(f"pretrain: continuing after step {run.step:,}.")
        validation = replace(loader, examples=held_out.spread(VALIDATION_EXAMPLES)) if held_out else None
        train(model, optimiser, run, loader, validation, budget, seed)
        out.manifest.details = {
            "val_split": val_split,
            "train_splits": training.splits(),
            "torch": torch.__version__,
        }
        out.finish(
            {"parameters": parameters, "steps": run.step, "examples": len(training)}, files=MODEL_FILES
        )
        (out.path / CHECKPOINT).unlink(missing_ok=True)
    return out.path


def _length(**given: float | None) -> dict[str, float]:
    named = {name: value for name, value in given.items() if value is not None}
    if len(named) > 1:
        raise UsageError(f"--{' and --'.join(named)} each set the length of the run: give only one.")
    for name, value in named.items():
        if not 0 < value < math.inf:
            raise UsageError(f"--{name} must be more than 0, not {value}.")
    return named


def _budget(length: Mapping[str, float], epoch_steps: int) -> Budget:
    if "minutes" in length:
        return Budget(seconds=60 * length["minutes"])
    return Budget(steps=math.ceil(length.get("steps") or length["epochs"] * epoch_steps))


def _split(
    examples: Examples, train_split: str, val_split: str | None
) -> tuple[Examples, Examples | None, str | None]:
    """The training and the held-out examples, and the name of the latter's split."""
    training = examples.in_splits(train_split)
    val_split = val_split or validation_split(set(examples.splits()) - set(training.splits()))
    held_out = examples.in_splits(val_split) if val_split else None
    if held_out is None:
        say("No split is held out, so there is no validation: name one with --val-split.")
    elif set(held_out.splits()) & set(training.splits()):
        say(f"The split {val_split} is trained on, so its scores will not show generalisation.")
    else:
        everything, training = len(training), training.without_images_of(held_out)
        if dropped := everything - len(training):
            say(f"Leaving out {dropped:,} training examples whose images are also in {val_split}.")
    if len(training) < 2:
        raise VltkError(
            f"Training needs at least 2 examples, and {train_split} has {len(training)}: fetch more."
        )
    return training, held_out, val_split


def _tokenizer(preset: Preset, training: Examples, folder: Path) -> Tokenizer:
    if (folder / TOKENIZER).exists():  # a resumed run needs no network
        return Tokenizer.load(str(folder / TOKENIZER))
    if preset.tokenizer == OWN_TOKENIZER:
        return Tokenizer.build(training.spread(VOCABULARY_TEXTS).texts(), preset.own_vocabulary)
    return Tokenizer.load(preset.tokenizer)


def _bytes_written(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
