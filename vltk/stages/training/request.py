"""The options of training. All that can be refused without seeing the data is, here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from vltk.batches.switching import dictionary_fingerprint
from vltk.devices import can_run_triton
from vltk.errors import UsageError, unknown
from vltk.jobs.local import MOST_WORKERS
from vltk.stages.hardware import choose_team_device
from vltk.stages.import_model import open_model
from vltk.stages.training.tower_choice import NO_TOWERS, TowerChoice, with_tower_rates
from vltk.store.artifact import Artifact, PathLike
from vltk.store.names import CONFIG
from vltk.systems import SIZES, find_system
from vltk.systems.presets import TOWERS, Preset
from vltk.train.logs import check_logs
from vltk.train.ranks import Team
from vltk.train.saved import Config
from vltk.train.schedule import Budget
from vltk.train.stopping import Allowance

LENGTHS = ("steps", "epochs", "minutes")
LONGEST_RUN = 10**12  # in any of those
# With another value of one of these, a model's weights could still fit, and would mean something else.
KEPT_WITH_WEIGHTS = (
    "tokenizer",
    "heads",
    "text_heads",
    "region_heads",
    "patch_heads",
    "root_features",
    "pixel_changes",
    *TOWERS,
)


@dataclass(frozen=True)
class Request:
    """What decides the result."""

    arch: str
    size: str
    preset: Preset
    towers: TowerChoice
    init: Artifact | None
    mix: Sequence[float] | None
    length: dict[str, float]
    seed: int
    train_split: str
    val_split: str | None
    precision: str | None

    stage = "pretrain"
    switches_words = True  # by the preset's dictionary, if it has one
    is_student = False  # if it is, `init` is its teacher, and gives it no weights to go on from

    @classmethod
    def settle(cls, given: Mapping[str, Any]) -> Self:
        batch_size = {} if given["batch_size"] is None else {"batch_size": given["batch_size"]}
        settings = dict(given["settings"] or {}) | batch_size
        init, arch, size, towers, preset = settle_system(
            given["arch"], given["size"], given["init"], settings, given["output"]
        )
        preset = with_tower_rates(preset)
        if not 0 <= given["seed"] < 2**63:
            raise UsageError(f"--seed must be from 0 to 2^63 - 1, not {given['seed']}.")
        length = {name: given[name] for name in LENGTHS if given[name] is not None}
        if len(length) > 1:
            raise UsageError(f"--{' and --'.join(length)} each set the length of the run: give only one.")
        for name, value in [*length.items(), *(("mix", weight) for weight in given["mix"] or ())]:
            if not 0 < value < math.inf:
                raise UsageError(f"--{name} must be more than 0, not {value}.")
            if name in LENGTHS and value > LONGEST_RUN:
                raise UsageError(f"--{name} must be at most {LONGEST_RUN:,}, not {value}.")
        rest = (given[name] for name in ("seed", "train_split", "val_split", "precision"))
        return cls(arch, size, preset, towers, init, given["mix"], length or {"epochs": preset.epochs}, *rest)

    @property
    def name(self) -> str:
        """For the default folder."""
        return f"{self.arch}-{self.size}"

    @property
    def options(self) -> dict[str, Any]:
        """As the manifest lists them."""
        switches = self.preset.dictionary and self.switches_words
        return {
            "arch": self.arch,
            "size": self.size,
            **self.length,
            "seed": self.seed,
            **self.towers.options(self.preset),
            **({"dictionary_words": dictionary_fingerprint(self.preset.dictionary)} if switches else {}),
            "train_split": self.train_split,
            "val_split": self.val_split,
            "precision": self.precision,
        } | ({"mix": list(map(float, self.mix))} if self.mix else {})

    def budget(self, steps_per_epoch: int) -> Budget:
        if "minutes" in self.length:
            return Budget(seconds=60 * self.length["minutes"])
        steps = self.length.get("steps") or self.length["epochs"] * steps_per_epoch
        return Budget(steps=math.ceil(steps))


def settle_system(
    arch: str | None,
    size: str | None,
    init: PathLike | None,
    settings: Mapping[str, Any],
    output: PathLike | None,
) -> tuple[Artifact | None, str, str, TowerChoice, Preset]:
    """The model to go on from, if any, and the system that is trained."""
    start = None if init is None else open_model(init)
    arch, size, preset = system_of(arch, size, start)
    if start:
        return start, arch, size, NO_TOWERS, _with_changes(preset, settings)
    return None, arch, size, *TowerChoice.settle(preset, settings, output)


def _with_changes(earlier: Preset, settings: Mapping[str, Any]) -> Preset:
    preset = earlier.override(settings)
    for name in KEPT_WITH_WEIGHTS:
        if getattr(preset, name, None) != getattr(earlier, name, None):
            raise UsageError(f"A model keeps its {name}: leave out --set {name}, or start without it.")
    return preset


def system_of(arch: str | None, size: str | None, init: Artifact | None) -> tuple[str, str, Preset]:
    if init:
        config = Config.read(init.file(CONFIG).parent)
        if config.int8:
            raise UsageError(
                f"{init.path} is in int8, which is for use only: name the model that it was exported from."
            )
        for option, asked, own in (("arch", arch, config.arch), ("size", size, config.size)):
            if asked not in (None, own):
                raise UsageError(f"{init.path} has --{option} {own}, not {asked}: leave --{option} out.")
        return config.arch, config.size, config.settled_preset()
    if arch is None:
        raise UsageError("Name a system with --arch, or a model to go on from with --init.")
    system, size = find_system(arch), size or "base"
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    return arch, size, system.preset(size)


@dataclass(frozen=True)
class Execution:
    """How the work is done. A run that resumes may change any of it."""

    workers: int | None
    device: str | None
    fsdp: bool
    micro_batch_size: int | None
    recompute: bool
    compile: bool
    loader_workers: int | None
    stop_after: Allowance
    log: Sequence[str]

    @classmethod
    def settle(cls, given: Mapping[str, Any]) -> Self:
        for name, least in {"devices": 1, "micro_batch_size": 1, "loader_workers": 0}.items():
            if given[name] is not None and given[name] < least:
                raise UsageError(f"--{name.replace('_', '-')} must be at least {least}, not {given[name]}.")
        for name in ("devices", "loader_workers"):
            if (given[name] or 0) > MOST_WORKERS:
                raise UsageError(f"--{name.replace('_', '-')} must be at most {MOST_WORKERS:,}.")
        team = Team.of_this_process()
        if team.size == 1:
            team = Team(size=given["devices"], local_size=given["devices"])
        elif given["devices"] > 1:
            raise UsageError("torchrun has already started the processes: leave --devices out.")
        device = choose_team_device(given["device"], team)
        if given["compile"] and not can_run_triton(device):
            raise UsageError(
                "--compile is for CUDA, and needs an Ampere or later GPU, Triton, a C compiler and Python's "
                "headers: leave it out."
            )
        log = [given["log"]] if isinstance(given["log"], str) else given["log"]
        check_logs(log)
        typed = cls(**{field.name: given[field.name] for field in fields(cls)})
        return replace(typed, stop_after=Allowance.parse(given["stop_after"]), log=log)
