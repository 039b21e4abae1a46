"""The course of fine-tuning."""

from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, cast

import numpy as np

from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.loader import loaded_ahead
from vltk.batches.mixture import Ingredient, dataset_of, read_mixture
from vltk.batches.order import Order
from vltk.batches.task_loader import TaskBatch, TaskLoader
from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.stages.finetune.request import TuningRequest
from vltk.stages.hardware import Hardware
from vltk.stages.task_data import chosen, labelled, open_task_data, table_of, texts_of
from vltk.stages.task_times import inside_videos, require_times_inside
from vltk.stages.training.history import TABLES, data_of
from vltk.stages.training.inputs import NO_VALIDATION, as_read_by_system, open_given, order_of
from vltk.stages.training.needs import TRIAL_EXAMPLES
from vltk.stages.training.run import Course, Training
from vltk.stages.training.start import VOCABULARY_TEXTS, Material, start_model
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.tasks import find_task
from vltk.tasks.tuned import FineTuned
from vltk.train.history import HELD_OUT, Row
from vltk.train.ranks import Team
from vltk.train.run import SCORE, Run
from vltk.train.stop_and_go import task_at
from vltk.train.validation import describe

STEP_ZERO = "step_zero"  # in the manifest's details


@dataclass(frozen=True)
class Lesson:
    """One task's share of a run."""

    training: Examples
    order: Order
    held_out: Examples | None
    scored: dict[str, Any]  # the input and the split that `eval` is to score


class FineTuning(Training):
    request: TuningRequest

    def open_inputs(self) -> list[Artifact] | None:
        names = list(self.request.tasks)
        tasks = names if len(names) == len(self.paths) else names[:1] * len(self.paths)
        opened = map(
            partial(open_task_data, workers=self.execution.workers, training=True), self.paths, tasks
        )
        self.paths = [one.path for one in opened] or self._own_data()
        given = open_given(self.paths, self.request)
        for own in self._tables(given).values():  # refused before hours go into features
            for at, table in own:
                require_times_inside(given[at], table)
        if not self._needs_images and self.request.init:
            return given
        return as_read_by_system(given, self.request, self.execution, self.dry_run)

    def plan(self, inputs: list[Artifact], out: Output, hardware: Hardware, team: Team) -> Course:
        request, tables = self.request, self._tables(inputs)
        uses = [use for own in tables.values() for use in own]
        mixture = iter(read_mixture(inputs, request.train_split, request.val_split, uses))
        lessons = {
            name: self._lesson(name, {at: next(mixture) for at, _ in own}, team)
            for name, own in tables.items()
        }
        batch_size = max(lesson.order.batch_size for lesson in lessons.values())
        request = replace(request, preset=replace(request.preset, batch_size=batch_size))
        shown = inputs if self._needs_images or not request.init else []
        started, config, visuals = start_model(
            request, shown, self._material(lessons), out.path, hardware.cores
        )
        model = cast(FineTuned, started)
        model.tune(request.tuning)
        for name, lesson in lessons.items():
            model.task(name).meet(lesson.training)

        def loader(name: str, examples: Examples) -> TaskLoader:
            return TaskLoader(
                examples, visuals if find_task(name).images != 0 else None, hardware.device, name
            )

        loaders = {name: loader(name, lesson.training) for name, lesson in lessons.items()}
        held_out = [loader(name, lesson.held_out) for name, lesson in lessons.items() if lesson.held_out]
        first, scored = next(iter(loaders.values())), {name: one.scored for name, one in lessons.items()}
        return Course(
            model,
            config,
            visuals,
            sum(len(lesson.training) for lesson in lessons.values()),
            request.budget(sum(lesson.order.steps_per_epoch for lesson in lessons.values())),
            _trial(first),
            partial(_batches, model, loaders, {name: one.order for name, one in lessons.items()}, team),
            partial(_validate, model, held_out) if held_out else None,
            varies=True,  # and the heads of pretraining lie idle
            details=scored[first.task] | {"scored": scored, TABLES: tables},
            other_trials=lambda: map(_trial, list(loaders.values())[1:]),
        )

    def begin(self, course: Course, run: Run, out: Output, team: Team) -> None:
        if not course.validation:
            return
        if run.step:
            run.step_zero = out.manifest.details[STEP_ZERO]
            return
        run.record_step_zero(course.validation())
        say(describe(0, run.step_zero))
        if team.leads:
            out.manifest.details[STEP_ZERO] = run.step_zero
            out.save()

    def end(self, run: Run) -> None:
        for name, before in run.step_zero.items():
            if name != SCORE and round(after := run.history.last[HELD_OUT + name], 2) < round(before, 2):
                say(
                    f"{self.request.stage}: the held-out score of {name} ended at {after:.2f}, worse than "
                    f"the {before:.2f} that it began with. Lower --set learning_rate=..., or use --best."
                )

    @property
    def _needs_images(self) -> bool:
        return any(find_task(name).images != 0 for name in self.request.tasks)

    def _own_data(self) -> list[Any]:
        """For each task, the first of the model's inputs that has its table."""
        if not (own := data_of(self.request.init) if self.request.init else []):
            raise UsageError("There is no model with data of its own: name what to train on with --data.")
        found = (next((one for one in own if table_of(name, one)), own[0]) for name in self.request.tasks)
        return [one.path for one in found]

    def _tables(self, inputs: Sequence[Artifact]) -> dict[str, list[tuple[int, str]]]:
        """Each task's inputs, by number, with its table in each. As many inputs as tasks go in order."""
        names, tables = list(self.request.tasks), {}
        for number, name in enumerate(names):
            candidates = [number] if len(inputs) == len(names) else range(len(inputs))
            tables[name] = [(at, table) for at in candidates if (table := table_of(name, inputs[at]))]
            if not tables[name]:
                table_of(name, inputs[candidates[0]], required=True)
        for at in set(range(len(inputs))) - {at for own in tables.values() for at, _ in own}:
            table_of(names[0], inputs[at], required=True)
        return tables

    def _lesson(self, name: str, mixture: dict[int, Ingredient], team: Team) -> Lesson:
        settings, parts = self.request.tasks[name], []
        for part in mixture.values():
            usable = inside_videos(labelled(name, part.training), part.artifact, find_task(name).table)
            if len(training := chosen(name, usable, settings, training=True)) < 2:
                raise VltkError(
                    f"Training needs at least 2 examples with {' and '.join(find_task(name).targets)}, and "
                    f"{self.request.train_split} of {dataset_of(part.artifact).path} has {len(training)}: "
                    "choose another --train-split, or fetch more."
                )
            parts.append(replace(part, training=training))
        mix = self.request.mix and [self.request.mix[at] for at in mixture]
        order = order_of(parts, replace(self.request, mix=mix), team)
        training = Examples.concat(part.training for part in parts)
        for at, part in mixture.items():
            if held_out := labelled(name, part.validation):
                held_out = chosen(name, held_out, settings, training=False)
                scored = {"scored_input": at, "val_split": "+".join(part.val_splits)}
                return Lesson(
                    training, order, held_out.of_some_images(None, find_task(name).validated), scored
                )
        say(NO_VALIDATION)
        return Lesson(training, order, None, {"scored_input": next(iter(mixture)), "val_split": None})

    def _material(self, lessons: dict[str, Lesson]) -> Material:
        trained = {name: lesson.training for name, lesson in lessons.items()}
        return Material(
            lambda: [
                text for name, one in trained.items() for text in texts_of(name, one.spread(VOCABULARY_TEXTS))
            ],
            np.concatenate([examples.every("samples") for examples in trained.values()]),
            tasks=lambda: {
                name: {"settings": asdict(own), "labels": find_task(name).labels_of(trained[name], own)}
                for name, own in self.request.tasks.items()
            },
        )


def _trial(loader: TaskLoader) -> TaskBatch:
    return loader.batch(np.linspace(0, len(loader.examples) - 1, TRIAL_EXAMPLES).astype(int), Draws(0, 0))


def _batches(
    model: FineTuned,
    loaders: dict[str, TaskLoader],
    orders: dict[str, Order],
    team: Team,
    run: Run,
    workers: int,
) -> Generator[TaskBatch, None, None]:
    follows_scores = model.preset.stop_and_go and len(loaders) > 1
    device = next(iter(loaders.values())).device

    def load(step: int) -> TaskBatch:
        checks = [(0, run.step_zero), *run.checks] if follows_scores else []
        name, turn = task_at(step, list(loaders), checks)
        draws = Draws(orders[name].seed, step)
        return loaders[name].batch(orders[name].batch(turn), draws, team.rank, team.size, augment=True)

    # A batch that depends on the next validation cannot be loaded before it.
    return loaded_ahead(load, run.step, 0 if follows_scores else workers, device)


def _validate(model: FineTuned, held_out: Sequence[TaskLoader]) -> Row:
    """Each task's main measure, and their mean."""
    scores = {}
    for loader in held_out:
        task, predictions = model.task(loader.task), model.predictions(loader, lambda count: None)
        scores[task.name] = task.main_score(task.score(loader.examples.table, predictions, intervals=False))
    return {SCORE: fmean(scores.values())} | scores
