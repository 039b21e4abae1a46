"""One rank's way through a training stage."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed import Store

from vltk.batches.joined import JOINED, apart
from vltk.batches.loader import Batch
from vltk.batches.task_loader import TaskBatch
from vltk.batches.visuals import VisualSource
from vltk.devices import PRECISIONS
from vltk.errors import if_out_of_memory
from vltk.features.codebook import CODEBOOK
from vltk.nn.encoders import set_execution
from vltk.progress import say
from vltk.stages.hardware import Hardware, choose_team_device
from vltk.stages.own_data import codebook_of, recipe_options
from vltk.stages.training.inputs import find_output
from vltk.stages.training.needs import Needs
from vltk.stages.training.request import Execution, Request
from vltk.store.artifact import Artifact, PathLike
from vltk.store.files import copy
from vltk.store.names import AVERAGE_WEIGHTS, CHECKPOINT, CONFIG, LAST_WEIGHTS, MODEL_FILES, TOKENIZER
from vltk.store.output import Output
from vltk.store.paths import locate
from vltk.systems.system import System
from vltk.train.logs import Log, open_writers
from vltk.train.loop import Trainer, train
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import Team
from vltk.train.run import Run
from vltk.train.saved import Config
from vltk.train.schedule import Budget
from vltk.train.validation import Validation

# A CPU has no core to spare, and MPS must be used from one thread.
LOADER_WORKERS = {"cpu": 0, "mps": 0, "cuda": 3}
STORE_LOADER_WORKERS = LOADER_WORKERS | {"cpu": 2}  # which mostly wait


@dataclass(frozen=True)
class Course:
    """What a stage gives the loop."""

    model: System
    config: Config
    visuals: VisualSource | None
    examples: int
    budget: Budget
    trial: Batch | TaskBatch
    batches: Callable[[Run, int], Generator[Any, None, None]]  # from the run's step, with that many workers
    validation: Validation | None
    varies: bool  # whether steps differ in the weights that they use
    details: dict[str, Any]  # for the manifest
    other_trials: Callable[[], Iterable[TaskBatch]] = tuple  # one for each task after the first
    teacher: System | None = None  # which runs whenever the model does


class Training:
    """A stage says which inputs it reads, and what course it takes through them."""

    def __init__(
        self,
        paths: Sequence[PathLike],
        request: Request,
        execution: Execution,
        output: PathLike | None,
        dry_run: bool,
    ) -> None:
        self.paths, self.request, self.execution = paths, request, execution
        self.output, self.dry_run, self._started = output, dry_run, time.time()

    def open_inputs(self) -> list[Artifact] | None:
        """None if a dry run stopped short of extracting features."""
        raise NotImplementedError

    def plan(self, inputs: list[Artifact], out: Output, hardware: Hardware, team: Team) -> Course:
        raise NotImplementedError

    def __call__(self, team: Team, store: Store | None) -> Path:
        stage, execution = self.request.stage, self.execution
        with team.assembled(choose_team_device(execution.device, team), store):
            with team.leader_first():
                inputs = self.open_inputs()
            if inputs is None:
                say(f"{stage}: its own needs can be estimated once those features exist.")
                return locate(self.paths[0])
            out, inputs = find_output(inputs, self.request, self.output)
            if out.is_complete:
                say(f"{stage}: {out.path} is already complete.")
                is_reused = team.leads and not self.dry_run
                return out.reuse(CONFIG, TOKENIZER, LAST_WEIGHTS) if is_reused else out.path
            deadline = time.monotonic() + self._started + execution.stop_after.seconds - time.time()
            with if_out_of_memory("stop what else is using it, or use --fsdp on several or a smaller --size"):
                stop = self._train(inputs, out, team, deadline)
        if stop:
            raise stop
        return out.path

    def _train(
        self, inputs: list[Artifact], out: Output, team: Team, deadline: float
    ) -> BaseException | None:
        request, execution, stage = self.request, self.execution, self.request.stage
        precision = out.manifest.details.get("precision", request.precision)
        hardware = Hardware.claim(execution.device, precision, execution.workers, team)
        course = self.plan(inputs, out, hardware, team)
        model, preset = course.model, course.model.preset

        set_execution(model.to(hardware.device), recompute=execution.recompute)
        needs = Needs.judge(
            stage, model, course.trial, course.budget, hardware, team, execution, course.teacher
        )
        needs.announce(model, course.examples, hardware, team, out.path)
        optimiser = Optimiser(model, PRECISIONS[hardware.precision], team, execution.fsdp)
        if self.dry_run:
            return None
        set_execution(model, execution.recompute, execution.compile)  # after the trial, with its own shapes
        trainer = Trainer(model, optimiser, team, needs.micro_batch, course.varies)

        codebook = codebook_of([*inputs, request.init]) if model.data.grid else None
        team.wait()  # until every rank has seen the folder as it was
        with ExitStack() as stack:
            with team.leader_first():
                if team.leads:
                    stack.enter_context(out.writing())
                    made_with = {"precision": hardware.precision, "torch": torch.__version__}
                    recipe = recipe_options(inputs[course.details["scored_input"]])  # for `predict`
                    out.manifest.details |= course.details | made_with | {"recipe": recipe}
                    if any(places := apart(inputs)[1]):
                        out.manifest.details[JOINED] = places
                    out.save()
                    course.config.write(out.path, model.tokenizer)
                    if codebook:
                        copy(codebook, out.path / CODEBOOK)
            run = Run(out.path, optimiser, team)
            if run.step:
                say(f"{stage}: continuing after step {run.step:,}.")
            self.begin(course, run, out, team)
            names = execution.log if team.leads else ()
            writers = stack.enter_context(open_writers(names, out.path, request.options, run.step))
            peak_pairs = team.size * hardware.matrix_rate() / needs.example_flops if writers else 0
            stop = train(
                stage,
                trainer,
                run,
                stack.enter_context(closing(course.batches(run, self._workers(course, hardware)))),
                course.validation,
                course.budget,
                Log(writers, run.step, preset.batch_size, peak_pairs),
                deadline,
                last_step=run.step + execution.stop_after.steps,
            )
            if team.leads and not stop:
                counts = {"parameters": needs.parameters, "steps": run.step, "examples": course.examples}
                optional = {AVERAGE_WEIGHTS: preset.average_decay, CODEBOOK: codebook}
                out.finish(counts, files=[*MODEL_FILES, *filter(optional.get, optional)])
                (out.path / CHECKPOINT).unlink(missing_ok=True)
                self.end(run)
        team.wait()
        return stop

    def begin(self, course: Course, run: Run, out: Output, team: Team) -> None:
        """On every rank, before it takes a step."""

    def end(self, run: Run) -> None:
        """On the leader, once the model is complete."""

    def _workers(self, course: Course, hardware: Hardware) -> int:
        is_remote = course.visuals and course.visuals.samples.is_remote
        usual = (STORE_LOADER_WORKERS if is_remote else LOADER_WORKERS)[hardware.device.type]
        return usual if self.execution.loader_workers is None else self.execution.loader_workers
