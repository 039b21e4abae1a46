"""Sorting finished runs into variants: those that differ only in their seeds belong together."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vltk.errors import UsageError
from vltk.stages.compare.results import Result
from vltk.stages.smaller import DISTILLED
from vltk.store.artifact import Artifact
from vltk.store.manifest import Input

Traits = dict[str, Any]
KINDS = (DISTILLED, "int8")  # traits that a model has or lacks


def grouped(results: Sequence[Result]) -> dict[str, list[Result]]:
    """By a name made of what tells them apart."""
    groups: dict[str, dict[tuple[int, ...], Result]] = {}
    for result in results:
        own = groups.setdefault(json.dumps(traits_of(result), sort_keys=True), {})
        other = own.setdefault(result.seed, result)
        if other.models[0].fingerprint != result.models[0].fingerprint:
            raise UsageError(
                f"{other.models[0].path} and {result.models[0].path} have the same settings and seed, so "
                "they are not independent runs: give only one."
            )
    runs = [list(own.values()) for own in groups.values()]
    if len(runs) < 2:
        raise UsageError("These runs differ in nothing but their seeds: give those of another variant too.")
    folders = {
        _mark(record): model.input_path(record).name
        for own in runs
        for model in own[0].models
        for record in model.manifest.inputs
    } | {
        _mark(model): model.path.name for own in runs for model in own[0].models if not model.manifest.inputs
    }
    is_clear = len(set(folders.values())) == len(folders)  # many folders are called `features`
    names = _names([traits_of(own[0]) for own in runs], folders if is_clear else {})
    return dict(zip(names, runs, strict=True))


def traits_of(result: Result) -> Traits:
    """How it was trained and scored, but for the seeds. Later stages list only what they change."""
    # Nothing tells how a model that is gone was trained, so only runs from the very same one are alike.
    traits: Traits = {"init": _mark(result.lost_start)} if result.lost_start else {}
    before: Traits = {}
    for number, model in enumerate(reversed(result.models)):
        options = dict(model.manifest.options)
        taught, rounded = options.pop(DISTILLED, None), options.pop("int8", None)
        data = [_mark(one) for one in model.manifest.inputs if one.kind != "model"]
        first = {"task": options.get("task"), "data": "+".join(data) or _mark(model)}
        own = first | dict(_flat(options.pop("preset", {}) | options))
        own.pop("seed", None)
        stage = "distil" if taught else "finetune" if "task" in options else "pretrain"
        prefix = "" if not number and stage == "pretrain" else f"{stage}{number if number > 1 else ''}."
        traits |= {prefix + key: value for key, value in own.items() if value != before.get(key)}
        if taught:
            traits |= {DISTILLED: True} | {prefix + key: value for key, value in taught.items()}
        if rounded:  # but not which model, since that differs from seed to seed
            traits |= {"int8": True, "int8.weights": rounded["weights"]}
        before = own
    scoring = result.artifact.manifest.options | {
        "split": result.split,
        "data": result.dataset.fingerprint[:8],
    }
    traits |= {f"eval.{key}": value for key, value in _flat(scoring) if value not in (None, False)}
    return {"arch": before.get("arch", result.models[0].path.name)} | traits


def _mark(record: Input | Artifact) -> str:
    return f"{record.kind}-{record.fingerprint[:8]}"


def _flat(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", one) for inner, one in _flat(value))
        else:
            yield key, value


def _names(variants: Sequence[Traits], folders: Mapping[str, str]) -> list[str]:
    """A system's name, and then each trait in which it departs from most of those that share that name."""
    names = [str(traits["arch"]) for traits in variants]
    keys = list(dict.fromkeys(key for traits in variants for key in traits))
    for key in sorted(keys, key=lambda key: (key not in KINDS, not key.endswith(("size", "task")))):
        earlier = list(zip(names, variants, strict=True))
        for at, (name, traits) in enumerate(earlier):
            agree = [other.get(key) == traits.get(key) for its, other in earlier if its == name]
            if key in KINDS:
                names[at] += f" {key}" * (key in traits and not all(agree))
            elif key in traits and 2 * sum(agree) <= len(agree):
                value = f"{traits[key]:g}" if isinstance(traits[key], float) else str(traits[key])
                names[at] += f" {key}={folders.get(value, value)}"
    return [
        name if names.count(name) == 1 else f"{name} ({names[: at + 1].count(name)})"
        for at, name in enumerate(names)
    ]
