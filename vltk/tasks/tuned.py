"""A system with the heads of tasks. It keeps its class and the names of its weights, so all else fits it."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, TypeVar, cast

import pyarrow as pa
from torch import nn

from vltk.batches.examples import Examples
from vltk.batches.loader import Batch
from vltk.errors import UsageError, unknown
from vltk.nn import lora
from vltk.objectives.losses import Loss
from vltk.systems.presets import TOWERS, Preset
from vltk.systems.system import System
from vltk.tasks import find_task
from vltk.tasks.task import Task, TaskBatch, TaskLoader, no_head

HEADS = "tasks"
Values = TypeVar("Values")


@dataclass(frozen=True)
class Tuning:
    """Which weights learn, and how fast. These are settings of `finetune` for every task."""

    head_rate: float = 1.0  # the heads' and LoRA's factor on the learning rate
    freeze: str = ""  # "all" but the heads, "towers", or parts, with commas between
    lora: int = 0  # the rank of the factors through which the system learns; its own weights are then frozen


def changed(values: Values, settings: Mapping[str, Any]) -> Values:
    """A copy of a dataclass with `settings`, whose values may be text as typed after --set."""
    parsed = Preset.parse(cast(Preset, values), settings)
    for name, value in parsed.items():
        least = 4 if name == "max_tokens" else 0
        if type(value) in (int, float) and not least <= value < float("inf"):
            raise UsageError(f"{name} must be finite and at least {least}, not {value}.")
    return replace(cast(Any, values), **parsed)


class FineTuned(System):
    tasks: nn.ModuleDict
    own_rates: Mapping[str, float] = {}

    def attach(self, tasks: Mapping[str, Mapping[str, Any]]) -> None:
        """Each task with its `settings` and `labels`."""
        self.tasks = nn.ModuleDict()
        for number, (name, saved) in enumerate(tasks.items()):
            settings = replace(find_task(name).defaults, **saved["settings"])
            self.tasks[name] = task = _build(self, name, settings, saved["labels"], zero_shot=False)
            task.number = number

    def task(self, name: str) -> Task:
        return cast(Task, self.tasks[name])

    def forward(self, batch: Batch | TaskBatch) -> dict[str, Loss]:
        if isinstance(batch, TaskBatch):
            return {f"{batch.task}/{name}": loss for name, loss in self.tasks[batch.task](batch).items()}
        return super().forward(batch)

    def predictions(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> pa.Table:
        """A way in beside `forward`, at which FSDP gathers the weights too."""
        return self.eval().task(loader.task).predict_all(loader, on_progress)

    def weight(self, loss: str) -> float:
        return 1 if "/" in loss else super().weight(loss)

    @property
    def part_rates(self) -> dict[str, float]:
        frozen = tuple(f"{part}." for part, rate in self.own_rates.items() if not rate)
        kept = {part: rate for part, rate in super().part_rates.items() if not part.startswith(frozen)}
        return kept | dict(self.own_rates)

    def tune(self, tuning: Tuning) -> None:
        """Once the weights are in place."""
        parts = list(dict.fromkeys(name.partition(".")[0] for name, _ in self.named_parameters()))
        trunk = [part for part in parts if part != HEADS]
        rates = {HEADS: tuning.head_rate} if HEADS in parts and HEADS not in self.preset.part_rates else {}
        towers = {tower: self._parts_of(tower) for tower in TOWERS if tower in self.preset.sockets}
        groups = towers | {"all": trunk, "towers": [part for own in towers.values() for part in own]}
        names = filter(None, map(str.strip, tuning.freeze.split(",")))
        frozen = [part for name in names for part in groups.get(name, [name])]
        for part in frozen:
            if not any(f"{name}.".startswith(f"{part}.") for name, _ in self.named_parameters()):
                raise unknown("part to freeze", part, [*groups, *parts])
        if tuning.lora:
            closed = tuple(f"{part}." for part in (HEADS, *frozen))
            layers = ((name, one) for name, one in self.named_modules() if not f"{name}.".startswith(closed))
            rates |= dict.fromkeys(lora.adapt(layers, tuning.lora), tuning.head_rate)
        self.own_rates = rates | dict.fromkeys([*frozen, *trunk * bool(tuning.lora)], 0.0)


@cache
def with_heads(system: type[System]) -> type[FineTuned]:
    return type(system.__name__, (FineTuned, system), {})


def tuned_for(model: System) -> list[str]:
    return list(model.tasks) if isinstance(model, FineTuned) else []


def scoring_settings(own: Any, settings: Mapping[str, Any]) -> Any:
    """The settings of a task whose head is trained, with those changes that scoring may make."""
    kept = {name for name in own.kept_once_set if getattr(own, name) not in ("", settings.get(name))}
    for name in settings.keys() & asdict(own).keys() - ({"max_tokens", *own.when_scoring} - kept):
        raise UsageError(f"{name} is settled when a model is fine-tuned: leave out --set {name}.")
    return changed(own, settings)


def refuse_untuned(name: str) -> None:
    if not find_task(name).has_zero_shot:
        raise no_head(name)


def task_of(
    model: System,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    examples: Examples | None = None,
) -> Task:
    """The model's head for a task, by default its first, or else the task's zero-shot form.

    A zero-shot task takes its labels from `examples`.
    """
    if not (name := name or next(iter(tuned_for(model)), None)):
        raise UsageError("This model was not fine-tuned for a task: name one with --task.")
    if name in tuned_for(model):
        task = cast(FineTuned, model).task(name)
        task.settings = scoring_settings(task.settings, settings or {})
        return task
    refuse_untuned(name)
    chosen = changed(find_task(name).defaults, settings or {})
    labels = find_task(name).labels_of(examples, chosen) if examples else []
    return _build(model, name, chosen, labels, zero_shot=True).train(model.training)


def _build(model: System, name: str, settings: Any, labels: list[str], zero_shot: bool) -> Task:
    if reason := find_task(name).obstacle(model, zero_shot):
        raise UsageError(f"This model cannot do {name}, since {reason}: choose another system or task.")
    task = find_task(name)(model, settings, labels, zero_shot)
    task.name = name
    return task
