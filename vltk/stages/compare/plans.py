"""The two ways to come by a comparison's runs. Torch is imported only if a model must run."""

import gc
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vltk.errors import UsageError, unknown
from vltk.features import flag
from vltk.progress import say
from vltk.stages.adopt import open_data
from vltk.stages.compare.finished import grouped
from vltk.stages.compare.results import Result
from vltk.stages.compare.summary import ALLOW
from vltk.stages.compare.variants import (
    EVAL,
    FINETUNE,
    LENGTHS,
    MOST_RUNS,
    OPTIONS,
    is_of_one_dataset,
    variants_of,
)
from vltk.store.artifact import Artifact

USUAL_SEEDS = 3
TRAINING = ("size", *OPTIONS)
TUNING = {f"{FINETUNE}_{name}": f"{FINETUNE}.{name}" for name in LENGTHS}
SCORING = ("split", "gallery", "limit", "best")
HARDWARE = ("workers", "device", "precision")

Given = Mapping[str, Any]  # the keywords of `compare`


class OfTraining:
    def __init__(self, sources: Sequence[Artifact], given: Given) -> None:
        if "LOCAL_RANK" in os.environ:
            raise UsageError("`compare` runs in one process, not under torchrun: use --devices.")
        seeds, is_tuned = _seeds(given["seeds"]), bool(given["task"]) and not given["zero_shot"]
        common = {key: given[name] for name, key in TUNING.items()} | {name: given[name] for name in TRAINING}
        common = {key: value for key, value in common.items() if value is not None} | (
            given["settings"] or {}
        )
        axes = (
            _listed(given["arch"]),
            _listed(given["features"]),
            given["vary"] or {},
            given["variants"] or {},
        )
        variants = variants_of(sources, common, *axes, len(seeds))
        names = [one.name for one in variants]
        if given["baseline"] not in (None, *names):
            raise unknown("baseline", given["baseline"], names)
        if not (given["data"] or given["allow_differences"] or is_of_one_dataset(sources)):
            raise UsageError(
                "These inputs are of different datasets, so each would be scored on its own examples: name "
                f"what all are scored on with --data, or {ALLOW}."
            )
        from vltk.stages.compare.outlook import Outlook
        from vltk.stages.compare.recipe import Conditions, recipes_for

        data = _data(given, None if is_tuned else given["split"] or "val")
        also = [open_data(path, "features", "dataset") for path in given["also"]]
        shared = (_some(given, own) for own in (SCORING, HARDWARE, ("devices", "micro_batch_size")))
        self._recipes = recipes_for(variants, Conditions(seeds, given["task"], is_tuned, data, also, *shared))
        self._outlook = Outlook.of_recipes(self._recipes, given["measure"], given["allow_differences"])
        self._seeds, self._devices = seeds, given["devices"]
        self.inputs = [*sources, *also, *filter(None, [data])]
        self.options = {
            "variants": {one.variant.name: one.options for one in self._recipes},
            "seeds": seeds,
            "also": len(also),
        } | _some(given, ("task", "zero_shot", *SCORING, "precision"))

    def forecast(self) -> None:
        self._outlook.survey(self._devices)

    def run(self) -> dict[str, list[Result]]:
        """A seed of every variant comes before the next seed, so that a slow hour slows all alike."""
        from vltk.stages.compare.recipe import twins

        self._outlook.survey(self._devices, extracts=True)
        owners: dict[Path, str] = {}  # what later stages' settings come to shows only when they have run
        results: dict[str, list[Result]] = {one.variant.name: [] for one in self._recipes}
        runs = [(recipe, seed) for seed in self._seeds for recipe in self._recipes]
        for number, (recipe, seed) in enumerate(runs, 1):
            say(f"compare: run {number:,} of {len(runs):,}: {recipe.variant.name}, seed {seed}.")
            with recipe.named_in_errors():
                scores = recipe.run(seed)
            if (owner := owners.setdefault(scores, recipe.variant.name)) != recipe.variant.name:
                raise twins(owner, recipe.variant.name)
            results[recipe.variant.name].append(Result(Artifact.open(scores)))
            gc.collect()
        return results


class OfFinishedRuns:
    def __init__(self, runs: Sequence[Artifact], given: Given) -> None:
        self._runs = runs
        settings = {key.removeprefix(f"{EVAL}."): value for key, value in (given["settings"] or {}).items()}
        self._scoring: dict[str, Any] = _some(given, ("task", *SCORING, *HARDWARE)) | {"settings": settings}
        for name in _asked(
            given, ("arch", "features", "vary", "variants", "also", "seeds", *TRAINING, *TUNING)
        ):
            raise UsageError(
                f"These runs are finished, so {flag(name.removesuffix('s') if name == 'variants' else name)} "
                "cannot apply: leave it out. To train on from models, name the data and give --vary init=A,B."
            )
        if len(runs) < 2:
            raise UsageError(f"{runs[0].path} is only one run: name the others to compare it with.")
        data = None
        if models := [one for one in runs if one.kind == "model"]:
            data = _data(given, given["split"] or "val", models[0])
            self._scoring["data"] = data and data.path
        else:
            for name in _asked(given, ("task", "data", "settings", *SCORING)):
                raise UsageError(
                    f"These are already scored, so {flag('set' if name == 'settings' else name)} cannot "
                    "apply: leave it out, or give the models."
                )
        # Scores stand here as what they were made from, since `eval --by` adds to them in place.
        self.inputs = [one for run in runs for one in (run.inputs() if run.kind == "scores" else [run])]
        self.inputs += filter(None, [data])
        self.options = {
            "scores": [run.manifest.options if run.kind == "scores" else None for run in runs],
            "settings": {key: str(value) for key, value in settings.items()},
        } | _some(given, ("task", *SCORING, "precision"))

    def forecast(self) -> None:
        if models := [self._scoring | {"model": one.path} for one in self._runs if one.kind == "model"]:
            from vltk.stages.compare.outlook import Outlook

            Outlook.of_models(models).survey(devices=1)
        else:
            say("compare: all the runs are scored, so there is only their testing to do.")

    def run(self) -> dict[str, list[Result]]:
        return grouped([Result(one if one.kind == "scores" else self._scored(one)) for one in self._runs])

    def _scored(self, model: Artifact) -> Artifact:
        from vltk.stages.evaluate import evaluate

        return Artifact.open(evaluate(model.path, **self._scoring))


def _data(given: Given, as_split: str | None, model: Artifact | None = None) -> Artifact | None:
    """Rows that are not all of one split are to be trained on."""
    if given["data"] is None:
        return None
    if not given["task"]:
        return open_data(given["data"], "features", "dataset")
    from vltk.stages.task_data import open_task_data

    return open_task_data(
        given["data"], given["task"], given["workers"], as_split, training=not as_split, model=model
    )


def _seeds(asked: int | Sequence[int] | None) -> Sequence[int]:
    seeds = range(USUAL_SEEDS) if asked is None else range(asked) if isinstance(asked, int) else sorted(asked)
    if (
        not 0 < len(seeds) <= MOST_RUNS
        or len(set(seeds)) < len(seeds)
        or not 0 <= seeds[0] <= seeds[-1] < 2**63
    ):
        raise UsageError(f"--seeds takes a number from 1 to {MOST_RUNS:,}, or distinct seeds, as in 0,7,8.")
    return list(seeds)


def _listed(names: str | Sequence[str]) -> list[str]:
    given = [names] if isinstance(names, str) else names
    return [name.strip() for one in given for name in one.split(",") if name.strip()]


def _some(given: Given, names: Sequence[str]) -> dict[str, Any]:
    return {name: given[name] for name in names}


def _asked(given: Given, names: Sequence[str]) -> list[str]:
    return [name for name in names if given[name] != "usual" and (given[name] or name == "gallery")]
