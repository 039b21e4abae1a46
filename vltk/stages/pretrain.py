"""The pretrain stage: a dataset or its features become a model."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.loader import Loader
from vltk.batches.order import steps_per_epoch
from vltk.batches.tokenizer import Tokenizer
from vltk.devices import PRECISIONS, choose_device
from vltk.errors import UsageError, VltkError, unknown
from vltk.nn.layers import initial_scale, initialise
from vltk.progress import format_bytes, say
from vltk.stages.budget import announce
from vltk.stages.hardware import Hardware, activation_bytes
from vltk.stages.model_inputs import artifact_for, dataset_of, extractor_of, visual_source
from vltk.store.artifact import Artifact, PathLike
from vltk.store.names import CHECKPOINT, CONFIG, LAST_WEIGHTS, MODEL_FILES, TOKENIZER
from vltk.store.output import Output, stem
from vltk.store.splits import validation_split
from vltk.systems import SIZES, find_system
from vltk.systems.presets import OWN_TOKENIZER, Preset
from vltk.systems.system import DataShape, System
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
MEMORY_BYTES_PER_PARAMETER = 16  # the weight, its two moments and its gradient
COMFORTABLE_SHARE = 0.7  # of the memory, for a batch size that is suggested
TRIAL_EXAMPLES = 8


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
    preset, length = settle(arch, size, steps, epochs, minutes, batch_size, seed, settings, device)
    given = Artifact.open(data, "features", "dataset")
    source = artifact_for(find_system(arch), given, dry_run, workers=workers, device=device)
    if source is None:
        say("pretrain: its own needs can be estimated once those features exist.")
        return given.path

    options = {"arch": arch, "size": size, **length, "seed": seed, "preset": asdict(preset)}
    options |= {"train_split": train_split, "val_split": val_split, "precision": precision}
    latest = source.revision
    out, source = Output.continuing("model", f"{stem(source)}-{arch}-{size}", options, source, output)
    if source.revision < latest:
        say(f"pretrain: {source.path} has grown, but this run keeps the revision that it began with.")
    if out.is_complete:
        say(f"pretrain: {out.path} is already complete.")
        return out.path if dry_run else out.reuse(CONFIG, TOKENIZER, LAST_WEIGHTS)

    hardware = Hardware.claim(device, out.manifest.details.get("precision", precision), workers)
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

    _announce(model, loader, budget, hardware, out.path)
    if dry_run:
        return out.path

    with out.writing():
        out.manifest.details = {
            "val_split": val_split,
            "precision": hardware.precision,
            "torch": torch.__version__,
        }
        out.save()
        config.write(out.path, tokenizer)
        run = Run(out.path, optimiser)
        if run.step:
            say(f"pretrain: continuing after step {run.step:,}.")
        validation = replace(loader, examples=held_out.spread(VALIDATION_EXAMPLES)) if held_out else None
        train(model, optimiser, run, loader, validation, budget, seed)
        counts = {"parameters": _count_parameters(model), "steps": run.step, "examples": len(training)}
        out.finish(counts, files=MODEL_FILES)
        (out.path / CHECKPOINT).unlink(missing_ok=True)
    return out.path


def settle(
    arch: str,
    size: str,
    steps: int | None,
    epochs: float | None,
    minutes: float | None,
    batch_size: int | None,
    seed: int,
    settings: Mapping[str, Any] | None,
    device: str | None,
) -> tuple[Preset, dict[str, float]]:
    """The preset and the length of the run. All that can be refused without seeing the data is, here."""
    system = find_system(arch)
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    if not 0 <= seed < 2**63:
        raise UsageError(f"--seed must be from 0 to 2^63 - 1, not {seed}.")
    choose_device(device)
    overrides = dict(settings or {}) | ({} if batch_size is None else {"batch_size": batch_size})
    preset: Preset = system.load().PRESETS[size].override(overrides)
    lengths = {"steps": steps, "epochs": epochs, "minutes": minutes}
    named = {name: value for name, value in lengths.items() if value is not None}
    if len(named) > 1:
        raise UsageError(f"--{' and --'.join(named)} each set the length of the run: give only one.")
    for name, value in named.items():
        if not 0 < value < math.inf:
            raise UsageError(f"--{name} must be more than 0, not {value}.")
    return preset, named or {"epochs": preset.epochs}


def _announce(model: System, loader: Loader, budget: Budget, hardware: Hardware, folder: Path) -> None:
    """Estimate disk, time and memory from a trial batch, and refuse what cannot fit."""
    parameters, batch_size = _count_parameters(model), model.preset.batch_size
    trial = loader.batch(np.linspace(0, len(loader.examples) - 1, TRIAL_EXAMPLES).astype(int), Draws(0, 0))
    work = partial(model, trial)
    step_seconds = (
        3 * hardware.seconds(model, work) * batch_size / TRIAL_EXAMPLES
    )  # backward is twice forward
    announce(
        f"pretrain: {parameters / 1e6:.1f}M parameters on {len(loader.examples):,} examples ({hardware})",
        folder,
        disk_bytes=parameters * DISK_BYTES_PER_PARAMETER
        - sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        seconds=budget.steps * step_seconds if budget.steps else budget.seconds,
    )
    fixed, example = parameters * MEMORY_BYTES_PER_PARAMETER, activation_bytes(model, work) / TRIAL_EXAMPLES
    if (needed := fixed + batch_size * example) > (memory := hardware.memory_bytes()):
        fitting = (COMFORTABLE_SHARE * memory - fixed) / example
        cure = f"use --batch-size {2 ** int(math.log2(fitting))}" if fitting >= 2 else "use a smaller --size"
        raise VltkError(
            f"A batch of {batch_size:,} needs about {format_bytes(needed)} of memory, "
            f"and {hardware.device} has {format_bytes(memory)}: {cure}."
        )


def _count_parameters(model: System) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _budget(length: Mapping[str, float], epoch_steps: int) -> Budget:
    if "minutes" in length:
        return Budget(seconds=60 * length["minutes"])
    return Budget(steps=math.ceil(length.get("steps") or length["epochs"] * epoch_steps))


def _split(
    examples: Examples, train_split: str, val_split: str | None
) -> tuple[Examples, Examples | None, str | None]:
    """The training and the held-out examples, and the name of the latter's split."""
    named, training = examples.in_splits(train_split), examples.for_training(train_split)
    if dropped := len(named) - len(training):
        say(f"Leaving out {dropped:,} training examples whose images are also in another split.")
    val_split = val_split or validation_split(set(examples.splits()) - set(named.splits()))
    held_out = examples.in_splits(val_split) if val_split else None
    if held_out is None:
        say("No split is held out, so there is no validation: name one with --val-split.")
    elif set(held_out.splits()) & set(named.splits()):
        say(f"The split {val_split} is trained on, so its scores will not show generalisation.")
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
