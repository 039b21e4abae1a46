"""What is compared: every combination of the systems, the inputs and the settings that vary."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PurePath
from typing import Any

from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError
from vltk.store.artifact import Artifact
from vltk.store.output import stem
from vltk.systems import find_system

PRETRAIN, FINETUNE, EXTRACT, EVAL = "pretrain", "finetune", "extract", "eval"
LENGTHS: dict[str, type] = {"steps": int, "epochs": float, "minutes": float}
# Keys that are options of a training stage. Any other is one of its settings.
OPTIONS = LENGTHS | {"batch_size": int} | dict.fromkeys(["train_split", "val_split"], str)
SYSTEM_OPTIONS = ("arch", "size", "init")
MOST_RUNS = 1000

Changes = Mapping[str, Any]  # by a key of pretraining's, or by STAGE.KEY
Axis = Sequence[tuple[str, Changes]]  # each choice has a label
INPUT = "<input>"  # the key of an input's number, which no setting has


@dataclass(frozen=True)
class Variant:
    name: str
    source: Artifact
    changes: Changes

    def keys_of(self, stage: str) -> dict[str, Any]:
        return {_own(key): value for key, value in self.changes.items() if _stage_of(key) == stage}

    def keywords_of(self, stage: str) -> dict[str, Any]:
        """For `pretrain` or `finetune`."""
        settings, names = self.keys_of(stage), [*OPTIONS, *SYSTEM_OPTIONS * (stage == PRETRAIN)]
        return {name: settings.pop(name) for name in names if name in settings} | {"settings": settings}

    def with_changes(self, changes: Changes) -> "Variant":
        return replace(self, changes=merged([self.changes, changes]))


def variants_of(
    sources: Sequence[Artifact],
    common: Changes,
    archs: Sequence[str],
    features: Sequence[str],
    vary: Mapping[str, Sequence[Any]],
    named: Mapping[str, Changes],
    seeds: int,
) -> list[Variant]:
    for key in [*vary, *(key for own in named.values() for key in own)]:
        if _stage_of(key) == EVAL:
            raise UsageError(f"All the variants are scored alike, so {key} cannot vary: give it to --set.")
    axes: list[Axis] = [
        [(arch, {"arch": arch}) for arch in archs],
        [(label, {INPUT: number}) for number, label in enumerate(_labels_of(sources))],
        [(kind, {f"{EXTRACT}.features": kind}) for kind in features],
        *(_axis_of(key, values) for key, values in vary.items()),
        list(named.items()),
    ]
    axes, count = list(filter(None, axes)), seeds
    for axis in axes:
        count *= len(axis)
        _refuse_repeats(label for label, _ in axis)
    if count > MOST_RUNS:
        raise UsageError(f"That is {count:,} runs, and a comparison holds {MOST_RUNS:,}: vary fewer things.")

    variants: dict[str, Variant] = {}
    for choices in product(*axes):
        changes = merged([common, *(own for _, own in choices)])
        source, idle = sources[changes.pop(INPUT)], []
        if "arch" in changes and find_system(changes["arch"]).reads == "pixels":
            idle = [key for key in changes if _stage_of(key) == EXTRACT]
            if is_of_one_dataset(sources):  # it is run once, whatever the kinds of features
                source, idle = sources[0], [*idle, INPUT]
        labels = [
            label
            for (label, own), axis in zip(choices, axes, strict=True)
            if axis[1:] and not (own and own.keys() <= {*idle})
        ]
        name = " ".join(labels) or str(changes.get("arch"))
        variants[name] = Variant(name, source, {key: changes[key] for key in changes if key not in idle})
    if len(variants) < 2:
        raise UsageError(
            "There is only one variant: name several with --arch, --features, --vary or --variant, "
            "or give several inputs."
        )
    return list(variants.values())


def merged(layers: Iterable[Changes]) -> dict[str, Any]:
    """A later layer wins. Its length of a run replaces an earlier one, in whatever unit."""
    changes: dict[str, Any] = {}
    for layer in layers:
        timed = {_stage_of(key) for key in layer if _own(key) in LENGTHS} - {EXTRACT, EVAL}
        changes = {
            key: value
            for key, value in changes.items()
            if _own(key) not in LENGTHS or _stage_of(key) not in timed
        }
        changes |= {key: _typed(key, value) for key, value in layer.items()}
    return changes


def is_of_one_dataset(sources: Sequence[Artifact]) -> bool:
    return len({dataset_of(one).fingerprint for one in sources}) == 1


def _axis_of(key: str, values: Sequence[Any]) -> Axis:
    if isinstance(values, str) or not values:
        raise UsageError(f"To vary {key}, give a list of its values, not {values!r}.")
    folders = [PurePath(str(value)).name for value in values]
    shown = folders if key == "init" and len(set(folders)) == len(values) else values
    return [(f"{key}={label}", {key: value}) for label, value in zip(shown, values, strict=True)]


def _typed(key: str, value: Any) -> Any:
    if _stage_of(key) not in (PRETRAIN, FINETUNE) or not (kind := OPTIONS.get(_own(key))):
        return value
    try:
        return kind(str(value))
    except ValueError:
        raise UsageError(f"{key} must be a {'whole ' * (kind is int)}number, not {value!r}.") from None


def _stage_of(key: str) -> str:
    stage, dot, _ = key.partition(".")
    return stage if dot and stage in (FINETUNE, EXTRACT, EVAL) else PRETRAIN


def _own(key: str) -> str:
    return key if _stage_of(key) == PRETRAIN else key.partition(".")[2]


def _labels_of(sources: Sequence[Artifact]) -> list[str]:
    """The shortest that tell them apart."""
    kinds = [one.manifest.options.get("features", "dataset") for one in sources]
    choices = kinds, list(map(stem, sources)), [one.path.name for one in sources]
    distinct = (labels for labels in choices if len(set(labels)) == len(sources))
    return next(distinct, [str(one.path) for one in sources])


def _refuse_repeats(labels: Iterable[str]) -> None:
    for label, count in Counter(labels).items():
        if count > 1:
            raise UsageError(f"{label} is named {count} times: name it once.")
