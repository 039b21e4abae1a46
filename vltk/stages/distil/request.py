"""The options of `distil`: which of a student's settings are its size's, and which its teacher's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

from vltk.errors import UsageError
from vltk.sources.source import TRAIN
from vltk.stages.finetune.request import TuningRequest
from vltk.stages.import_model import open_model
from vltk.stages.smaller import DISTILLED
from vltk.stages.training.request import Request, system_of
from vltk.store.artifact import Artifact
from vltk.systems.presets import TOWERS, PixelPreset, Preset
from vltk.tasks import find_task
from vltk.tasks.tuned import Tuning, changed
from vltk.train.saved import Config
from vltk.train.teaching import Teaching

# The layers' sizes, and how they learn. All else decides what a batch asks, which must be the same for both.
OWN = re.compile(
    r"(\w+_)?(width|widening|heads|layers|depths|frequencies|dropout|momentum)|queue|entries|adversarial_\w+"
    r"|batch_size|epochs|muon\w*|learning_rate|warmup|weight_decay|beta2|clip_norm|rates|average_decay"
    r"|agreement|adaptive|stop_and_go|guidance|(text|vision)_tower"
)
ADJUSTABLE = ("network", "objective_odds", "starts", "dictionary")  # the teacher's, unless they are set


@dataclass(frozen=True)
class StudentRequest(Request):
    teaching: Teaching

    stage, is_student = "distil", True

    @property
    def name(self) -> str:
        return f"{super().name}-{DISTILLED}"

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {DISTILLED: asdict(self.teaching)}


@dataclass(frozen=True)
class TunedStudentRequest(StudentRequest, TuningRequest):
    pass


def settle(given: Mapping[str, Any]) -> StudentRequest:
    """Its `init` is the teacher."""
    teacher = open_model(given["model"])
    arch, _, taught = system_of(None, None, teacher)
    usual, config = system_of(arch, given["size"], None)[2], Config.read(teacher.path)
    asked, tasks = dict(given["settings"] or {}), config.tasks
    teaching = changed(Teaching(), {key: asked.pop(key) for key in asdict(Teaching()) if key in asked})
    patches = _own_patches(config, taught, usual)
    _refuse_changes((name for name in asked if name not in patches), taught, tasks)
    settings = _inherited(taught, usual) | patches | asked
    common = {**given, **_use_of_data(given, teacher), "arch": arch, "model": None, "init": None}
    if not tasks:
        alone = Request.settle(common | {"settings": settings})
        return StudentRequest(**vars(replace(alone, init=teacher)), teaching=teaching)

    # The recipe of a linear probe is for a trained model, and would freeze a student's random weights.
    if (recipe := find_task(next(iter(tasks))).recipe).get("freeze"):
        settings = {key: (asdict(usual) | asdict(Tuning()))[key] for key in recipe} | settings
    # A name that a task has too would be taken for the task's, so those join the preset afterwards.
    both = {
        key: settings.pop(key) for key in [*settings] if any(key in one["settings"] for one in tasks.values())
    }
    for name, saved in tasks.items():
        defaults = asdict(find_task(name).defaults)
        unusual = {key: value for key, value in saved["settings"].items() if value != defaults[key]}
        unusual.pop("self_critical", None)  # a student learns from its teacher's words, and not from a reward
        settings |= {f"{name}.{key}": value for key, value in unusual.items()}
    tuned = TuningRequest.settle(common | {"task": list(tasks), "settings": settings})
    tuned = replace(tuned, init=teacher, preset=tuned.preset.override(both))
    return TunedStudentRequest(**vars(tuned), teaching=teaching)


def _inherited(taught: Preset, usual: Preset) -> dict[str, Any]:
    """The student has its teacher's objectives, weighted as suits its own size."""
    return {
        name: value
        for name, value in asdict(taught).items()
        if not OWN.fullmatch(name) and not (name.endswith("_weight") and value and getattr(usual, name))
    }


def _own_patches(config: Config, taught: Preset, usual: Preset) -> dict[str, int]:
    """A tower that another library runs has no patches to pass on, and reads those of any size."""
    vision = config.design.vision
    if not (vision and vision.library and isinstance(taught, PixelPreset) and taught.grid == 1):
        return {}
    wanted = cast(PixelPreset, usual).patch_size
    sides = (side for side in range(1, taught.image_size + 1) if taught.image_size % side == 0)
    return {"patch_size": min(sides, key=lambda side: max(side / wanted, wanted / side))}


def _use_of_data(given: Mapping[str, Any], teacher: Artifact) -> dict[str, Any]:
    """The teacher's own data is split and mixed as it was for the teacher, unless the user says otherwise."""
    own = {} if given["data"] else teacher.manifest.options
    usual = {"train_split": TRAIN, "val_split": None, "mix": None}
    return {name: given[name] or own.get(name, value) for name, value in usual.items()}


def _refuse_changes(asked: Iterable[str], taught: Preset, tasks: Mapping[str, Any]) -> None:
    of_tasks = {key for saved in tasks.values() for key in saved["settings"]}
    for name in asked:
        if name in (*TOWERS, "freeze", "lora"):
            raise UsageError(f"A student learns all its weights from its teacher: leave out --set {name}.")
        is_free = (
            OWN.fullmatch(name)
            or name in ADJUSTABLE
            or (name.endswith("_weight") and asdict(taught).get(name))
        )
        if name.rpartition(".")[2] in of_tasks or (name in asdict(taught) and not is_free):
            raise UsageError(f"A student has its teacher's {name}: leave out --set {name}.")
