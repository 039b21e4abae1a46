"""The stages that take a variant from its input to its scores, and what each is asked."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.stages.compare.variants import EVAL, EXTRACT, FINETUNE, LENGTHS, PRETRAIN, Variant
from vltk.stages.evaluate import evaluate
from vltk.stages.extract import extract, options_like
from vltk.stages.finetune import finetune
from vltk.stages.finetune.request import TuningRequest
from vltk.stages.pretrain import pretrain
from vltk.stages.training.request import Execution, Request
from vltk.store.artifact import Artifact, PathLike

STAGES: dict[str, Callable[..., Path]] = {PRETRAIN: pretrain, FINETUNE: finetune, EVAL: evaluate}


@dataclass(frozen=True)
class Conditions:
    """What all the variants share."""

    seeds: Sequence[int]
    task: str | None
    is_tuned: bool
    data: Artifact | None  # of the task, or to score on
    also: Sequence[Artifact]
    scoring: Mapping[str, Any]  # keywords of `evaluate`
    hardware: Mapping[str, Any]  # those that every stage takes
    execution: Mapping[str, Any]  # those that only training does


@dataclass(frozen=True)
class Recipe:
    variant: Variant
    conditions: Conditions

    @property
    def stages(self) -> list[str]:
        is_pretrained = self.variant.changes.get("steps") != 0
        return [PRETRAIN] * is_pretrained + [FINETUNE] * self.conditions.is_tuned + [EVAL]

    @property
    def start(self) -> PathLike | None:
        return self.variant.changes.get("init")

    def run(self, seed: int) -> Path:
        """Whatever is left of one seed's stages. It gives the scores."""
        made = self.start
        for stage in self.stages[:-1]:
            made = STAGES[stage](**self.keywords(stage, made, seed))
        return evaluate(**self.keywords(EVAL, made, seed))

    def keywords(self, stage: str, model: PathLike | None, seed: int) -> dict[str, Any]:
        """All of a stage's, where `model` is what the stage before it made. This may extract features."""
        data, own = self.conditions.data, self._keywords(stage, model, seed)
        if stage == EVAL:
            return own | {"data": None if self.conditions.is_tuned else data and data.path}
        if stage == FINETUNE and not data and PRETRAIN in self.stages:
            return own  # the model's own data
        if stage == FINETUNE and data and model:
            return own | {"data": data.path}  # which is extracted as the model's own was
        source = self._source()
        if stage == PRETRAIN or not data:
            return own | {"data": [one.path for one in (source, *self.conditions.also)]}
        if (source.kind, data.kind) == ("features", "dataset"):
            data = self._extracted(data, options_like(source))
        return own | {"data": data.path}

    def request(self) -> Request:
        """That of the first stage, once all that can be refused without the data has been."""
        if self.stages == [EVAL]:
            raise UsageError("steps=0 leaves out pretraining, so it needs a --task to be fine-tuned for.")
        seed, requests = self.conditions.seeds[0], []
        for stage in self.stages[:-1]:
            Execution.settle(given := self._keywords(stage, self.start, seed))
            requests.append((Request if stage == PRETRAIN else TuningRequest).settle(given))
        return requests[0]

    @property
    def options(self) -> dict[str, Any]:
        """For the manifest. The digest notices a changed preset, tower or starting model."""
        request = self.request()
        settled = json.dumps([request.options, request.init and request.init.fingerprint], sort_keys=True)
        changes = {key: str(value) for key, value in self.variant.changes.items() if key != "init"}
        return changes | {"digest": hashlib.sha256(settled.encode()).hexdigest()[:16]}

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except VltkError as error:
            error.args = (f"{self.variant.name}: {error}",)
            raise

    def _keywords(self, stage: str, model: PathLike | None, seed: int) -> dict[str, Any]:
        """But for the data."""
        shared, variant = self.conditions, self.variant
        if stage == EVAL:
            own = {"model": model, "task": shared.task, "settings": variant.keys_of(EVAL), **shared.scoring}
            return {**own, **shared.hardware}
        own = first = variant.keywords_of(PRETRAIN)
        if stage == FINETUNE:
            own = variant.keywords_of(FINETUNE) | {"model": model, "task": shared.task}
            if not shared.data:
                own = {name: first[name] for name in ("train_split", "val_split") if name in first} | own
            if model == self.start:  # no stage has yet built the system
                own |= {name: first.get(name) for name in ("arch", "size")}
                own["settings"] = first["settings"] | own["settings"]
        usual = {name: one.default for name, one in signature(STAGES[stage]).parameters.items()}
        return usual | own | {"seed": seed, **shared.hardware, **shared.execution}

    def _source(self) -> Artifact:
        source, options = self.variant.source, self.variant.keys_of(EXTRACT)
        if not options:
            return source
        is_adjusted = source.kind == "features" and "features" not in options
        return self._extracted(dataset_of(source), options_like(source) | options if is_adjusted else options)

    def _extracted(self, dataset: Artifact, options: Mapping[str, Any]) -> Artifact:
        return Artifact.open(extract(dataset.path, **{**self.conditions.hardware, **options}))


def recipes_for(variants: Sequence[Variant], conditions: Conditions) -> list[Recipe]:
    """Where presets would give the systems different budgets, all get the first's."""
    recipes, requests = [Recipe(variant, conditions) for variant in variants], {}
    for recipe in recipes:
        for key in () if conditions.is_tuned else recipe.variant.keys_of(FINETUNE):
            raise UsageError(f"Nothing is fine-tuned: name a --task, or leave out {FINETUNE}.{key}.")
        with recipe.named_in_errors():
            requests[recipe.variant.name] = recipe.request()
    for key, deciding in (("epochs", {*LENGTHS}), ("batch_size", {"batch_size"})):
        usual = {
            one.variant.name: getattr(requests[one.variant.name].preset, key)
            for one in recipes
            if PRETRAIN in one.stages and not deciding & one.variant.changes.keys()
        }
        if len(set(usual.values())) < 2:
            continue
        name, value = next(iter(usual.items()))
        say(f"compare: the presets differ in {key}, so all get the {value:,} of {name}.")
        recipes = [
            replace(one, variant=one.variant.with_changes({key: value}))
            if usual.get(one.variant.name, value) != value
            else one
            for one in recipes
        ]
    _refuse_twins(recipes)
    return recipes


def _refuse_twins(recipes: Sequence[Recipe]) -> None:
    names: dict[str, str] = {}
    for recipe in recipes:
        variant = recipe.variant
        later = [variant.keys_of(stage) for stage in (EXTRACT, FINETUNE)]
        identity = json.dumps([variant.source.fingerprint, recipe.options["digest"], later], default=str)
        if (twin := names.setdefault(identity, variant.name)) != variant.name:
            raise twins(twin, variant.name)


def twins(first: str, second: str) -> UsageError:
    return UsageError(f"{first} and {second} come to the same settings: leave one out.")
