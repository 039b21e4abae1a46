"""The options of `finetune`. All that can be refused without seeing the data is, here."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from vltk.errors import UsageError, unknown
from vltk.stages.import_model import open_model
from vltk.stages.training.request import Request, system_of
from vltk.systems import find_system
from vltk.systems.presets import Preset, in_force
from vltk.tasks import find_task
from vltk.tasks.task import Settings
from vltk.tasks.tuned import Tuning, changed
from vltk.train.saved import Config

RECIPE = {"batch_size": 32, "epochs": 10, "warmup": 0.1, "average_decay": 0.0}
BASE_WIDTH, FUSION_RATE, DUAL_RATE = 768, 5e-5, 1e-5  # a narrower model takes larger steps
HEAD_RATE = 10


def task_names(task: str | Sequence[str]) -> list[str]:
    names = task.split("+") if isinstance(task, str) else task
    return list(dict.fromkeys(name.strip() for name in names))


@dataclass(frozen=True)
class TuningRequest(Request):
    tasks: dict[str, Settings]
    tuning: Tuning

    stage, switches_words = "finetune", False

    @classmethod
    def settle(cls, given: Mapping[str, Any]) -> Self:
        kinds = {name: find_task(name) for name in task_names(given["task"])}
        start = None if given["model"] is None else open_model(given["model"])
        if not (start or given["arch"]):
            raise UsageError("Name a model to fine-tune, or with --arch a system to train from the start.")
        arch, size, preset = system_of(given["arch"], given["size"], start)
        first = next(iter(kinds.values()))
        asked = dict(given["settings"] or {})
        settings = RECIPE | (_rates(arch, size, preset) if start else {}) | dict(first.recipe) | asked

        earlier = Config.read(start.path).tasks if start else {}
        tasks, known = {}, {*asdict(preset), *asdict(Tuning())}
        for name, kind in kinds.items():
            keys = {key: key for key in asdict(kind.defaults)}
            keys |= {f"{name}.{key}": key for key in keys}
            usual = replace(kind.defaults, **earlier[name]["settings"]) if name in earlier else kind.defaults
            tasks[name] = changed(usual, {own: asked[key] for key, own in keys.items() if key in asked})
            known |= keys.keys()
            settings = {key: value for key, value in settings.items() if key not in keys}
        for key in asked.keys() - known:
            raise unknown("setting", key, sorted(name for name in known if "." not in name))
        if "learning_rate" not in asked and (pace := min(own.pace for own in tasks.values())) != 1:
            settings["learning_rate"] = float(
                f"{pace * settings.get('learning_rate', preset.learning_rate):.2g}"
            )
        tuning = changed(Tuning(), {key: settings.pop(key) for key in asdict(Tuning()) if key in settings})
        common = Request.settle({**given, "init": start and start.path, "settings": settings})
        return cls(**vars(common), tasks=tasks, tuning=tuning)

    @property
    def name(self) -> str:
        return f"{super().name}-{'+'.join(self.tasks)}"

    @property
    def options(self) -> dict[str, Any]:
        settings = {name: in_force(own) for name, own in self.tasks.items()}
        return super().options | {"task": "+".join(self.tasks), "tasks": settings} | asdict(self.tuning)


def _rates(arch: str, size: str, preset: Preset) -> dict[str, float]:
    """For weights that are trained. They do not depend on the rate with which that was done."""
    system = find_system(arch)
    if preset.muon and system.preset(size).muon:
        return {"learning_rate": system.preset(size).learning_rate / 2, "head_rate": 2}
    rate = (FUSION_RATE if system.load().SYSTEM.fuses else DUAL_RATE) * BASE_WIDTH / preset.width
    return {"learning_rate": float(f"{rate:.2g}"), "head_rate": HEAD_RATE}
