"""One rank's way through `pretrain`."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed import Store

from vltk.batches.examples import Examples
from vltk.batches.loader import Loader
from vltk.batches.mixture import Ingredient, read_mixture
from vltk.batches.order import Order
from vltk.devices import PRECISIONS
from vltk.errors import UsageError, if_out_of_memory
from vltk.nn.encoders import set_execution
from vltk.progress import say
from vltk.stages.hardware import Hardware, choose_team_device
from vltk.stages.pretrain.inputs import describe, find_output, open_inputs
from vltk.stages.pretrain.needs import Needs
from vltk.stages.pretrain.request import Execution, Request
from vltk.stages.pretrain.start import start_model
from vltk.store.artifact import Artifact, PathLike
from vltk.store.names import AVERAGE_WEIGHTS, CHECKPOINT, CONFIG, LAST_WEIGHTS, MODEL_FILES, TOKENIZER
from vltk.store.output import Output
from vltk.store.paths import locate
from vltk.train.logs import Log, open_writers
from vltk.train.loop import Trainer, train
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import Team
from vltk.train.run import Run
from vltk.train.schedule import check_objectives

VALIDATION_EXAMPLES = 2048
# A CPU has no core to spare, and MPS must be used from one thread.
LOADER_WORKERS = {"cpu": 0, "mps": 0, "cuda": 3}
STORE_LOADER_WORKERS = LOADER_WORKERS | {"cpu": 2}  # which mostly wait


def run_pretraining(
    paths: Sequence[PathLike],
    request: Request,
    execution: Execution,
    output: PathLike | None,
    dry_run: bool,
    started: float,
    team: Team,
    store: Store | None,
) -> Path:
    with team.assembled(choose_team_device(execution.device, team), store):
        with team.leader_first():
            inputs = open_inputs(paths, request, dry_run, workers=execution.workers, device=execution.device)
        if inputs is None:
            say("pretrain: its own needs can be estimated once those features exist.")
            return locate(paths[0])
        out, inputs = find_output(inputs, request, output)
        if out.is_complete:
            say(f"pretrain: {out.path} is already complete.")
            return out.reuse(CONFIG, TOKENIZER, LAST_WEIGHTS) if team.leads and not dry_run else out.path
        deadline = time.monotonic() + started + execution.stop_after.seconds - time.time()
        with if_out_of_memory("stop what else is using it, or use --fsdp on several or a smaller --size"):
            stop = _train(inputs, out, request, execution, team, deadline, dry_run)
    if stop:
        raise stop
    return out.path


def _train(
    inputs: list[Artifact],
    out: Output,
    request: Request,
    execution: Execution,
    team: Team,
    deadline: float,
    dry_run: bool,
) -> BaseException | None:
    precision = out.manifest.details.get("precision", request.precision)
    hardware = Hardware.claim(execution.device, precision, execution.workers, team)
    mixture = read_mixture(inputs, request.train_split, request.val_split)
    order = _order(mixture, request, team)
    request = replace(request, preset=replace(request.preset, batch_size=order.batch_size))
    training, (held_out, scored) = Examples.concat(part.training for part in mixture), _held_out(mixture)
    del mixture  # its copy of the text
    model, config, visuals = start_model(request, inputs, training, out.path, hardware.cores)
    check_objectives(model, order.modalities)
    preset, budget = model.preset, request.budget(len(training), order.batch_size)
    loader = Loader(
        training, visuals, model.tokenizer, preset.max_tokens, config.data.answers, hardware.device
    )
    loader.with_spare = model.needs_spare_images

    set_execution(model.to(hardware.device), recompute=execution.recompute)
    needs = Needs.judge(model, loader, budget, hardware, team, execution)
    needs.announce(model, len(training), hardware, team, out.path)
    optimiser = Optimiser(model, PRECISIONS[hardware.precision], team, execution.fsdp)
    if dry_run:
        return None
    set_execution(model, execution.recompute, execution.compile)  # after the trial, whose shapes are its own

    trainer = Trainer(model, optimiser, team, needs.micro_batch, len(set(order.modalities)) > 1)

    team.wait()  # until every rank has seen the folder as it was
    with ExitStack() as stack:
        with team.leader_first():
            if team.leads:
                stack.enter_context(out.writing())
                out.manifest.details = scored | {"precision": hardware.precision, "torch": torch.__version__}
                out.save()
                config.write(out.path, model.tokenizer)
        run = Run(out.path, optimiser, team)
        if run.step:
            say(f"pretrain: continuing after step {run.step:,}.")
        names = execution.log if team.leads else ()
        writers = stack.enter_context(open_writers(names, out.path, request.options, run.step))
        peak_pairs = team.size * hardware.matrix_rate() / needs.example_flops if writers else 0
        usual = (STORE_LOADER_WORKERS if visuals.samples.is_remote else LOADER_WORKERS)[hardware.device.type]
        workers = usual if execution.loader_workers is None else execution.loader_workers
        stop = train(
            trainer,
            run,
            stack.enter_context(closing(loader.training(order, run.step, workers, team.rank, team.size))),
            replace(loader, examples=held_out) if held_out else None,
            budget,
            Log(writers, run.step, order.batch_size, peak_pairs),
            deadline,
            last_step=run.step + execution.stop_after.steps,
        )
        if team.leads and not stop:
            counts = {"parameters": needs.parameters, "steps": run.step, "examples": len(training)}
            out.finish(counts, files=[*MODEL_FILES, *[AVERAGE_WEIGHTS] * bool(preset.average_decay)])
            (out.path / CHECKPOINT).unlink(missing_ok=True)
    team.wait()
    return stop


def _order(mixture: Sequence[Ingredient], request: Request, team: Team) -> Order:
    sizes, batch_size = [len(part.training) for part in mixture], request.preset.batch_size
    describe(mixture, request.mix or sizes)
    if sum(sizes) < batch_size:
        say(f"There are only {sum(sizes)} training examples, so that is the batch size.")
        batch_size = sum(sizes)
    if batch_size < team.size:
        raise UsageError(f"A batch of {batch_size} cannot be shared among {team.size} ranks: use fewer.")
    return Order(sizes, request.mix or sizes, [part.modality for part in mixture], batch_size, request.seed)


def _held_out(mixture: Sequence[Ingredient]) -> tuple[Examples | None, dict[str, object]]:
    """The pairs to validate on, and for the manifest the input and the split that `eval` is to score."""
    paired = [at for at, part in enumerate(mixture) if part.modality == "pairs"]
    if not (validated := [at for at in paired if mixture[at].validation]):
        say("No split is held out, so there is no validation: name one with --val-split.")
        return None, {"scored_input": [*paired, 0][0], "val_split": None}
    examples = Examples.concat(mixture[at].validation for at in validated).spread(VALIDATION_EXAMPLES)
    return examples, {"scored_input": validated[0], "val_split": "+".join(mixture[validated[0]].val_splits)}
