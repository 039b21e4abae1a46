"""All the work that a comparison has left: what would fail is refused, and the rest is added up."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from vltk.errors import UsageError
from vltk.progress import format_seconds, say, show_table
from vltk.stages.budget import announce
from vltk.stages.compare.recipe import Recipe
from vltk.stages.compare.rehearsal import Forecast, Rehearsal
from vltk.stages.compare.results import OF_TOKENS, choose_measure
from vltk.stages.compare.summary import ALLOW
from vltk.stages.compare.variants import EVAL
from vltk.stages.training.needs import KEPT_SHARE
from vltk.store import workspace

Rehearse = Callable[[Rehearsal], Forecast]


class Outlook:
    """`rehearsals` are by the names of the variants, or of the models that are to be scored."""

    def __init__(
        self, rehearsals: Mapping[str, Rehearse], runs: int, measure: str | None, allows_differences: bool
    ) -> None:
        self._rehearsals, self._runs = rehearsals, runs
        self._measure, self._allows_differences = measure, allows_differences
        self._forecasts: dict[str, Forecast] = {}

    @classmethod
    def of_recipes(
        cls, recipes: Sequence[Recipe], measure: str | None, allows_differences: bool
    ) -> "Outlook":
        rehearsals = {
            one.variant.name: partial(Rehearsal.of_recipe, recipe=one, measure=measure) for one in recipes
        }
        return cls(rehearsals, len(recipes) * len(recipes[0].conditions.seeds), measure, allows_differences)

    @classmethod
    def of_models(cls, keywords: Sequence[Mapping[str, Any]]) -> "Outlook":
        rehearsals = {str(one["model"]): partial(Rehearsal.of_model, keywords=one) for one in keywords}
        return cls(rehearsals, len(rehearsals), None, True)

    def survey(self, devices: int, extracts: bool = False) -> None:
        """Of whatever is not yet known. With `extracts`, the features that this waits for are made."""
        if not (waiting := [name for name in self._rehearsals if self._is_waiting(name)]):
            return
        if not extracts:
            say(f"compare: checking {len(waiting):,} variants before any work starts.")
        for name in waiting:
            self._forecasts[name] = self._rehearsals[name](Rehearsal(extracts))
            gc.collect()  # a model refers to itself, and may fill most of the device
        self._check()
        self._announce(devices)

    def _is_waiting(self, name: str) -> bool:
        return name not in self._forecasts or bool(self._forecasts[name].extraction)

    def _check(self) -> None:
        if not (known := {name: one for name, one in self._forecasts.items() if one.task}):
            return
        lead, first = next(iter(known.items()))
        measure = self._measure
        if measure is None or len(known) == len(self._forecasts):
            measure = choose_measure(measure, first.task, {name: one.measures for name, one in known.items()})
        for name, one in {} if self._allows_differences else known.items():
            if measure in OF_TOKENS and one.tokenizer != first.tokenizer:
                raise UsageError(
                    f"{lead} and {name} have different tokenizers, so their {measure} would not compare: "
                    f"choose another --measure, or {ALLOW}."
                )
            if odd := one.images ^ first.images:
                raise UsageError(
                    f"{lead} and {name} would not be scored on the same images: only one has features for "
                    f"{len(odd):,} of them, such as {min(odd)}. `vltk filter` those out, or {ALLOW}."
                )

    def _announce(self, devices: int) -> None:
        def seconds(forecast: Forecast) -> float:
            return sum(one.seconds / (1 if one.stage == EVAL else devices) for one in forecast.work)

        forecasts = self._forecasts.values()
        extractions = {one.extraction.output: one.extraction for one in forecasts if one.extraction}.values()
        show_table(
            ["variant", "runs left", "time"],
            (
                [name, "", "known once its features exist"]
                if one.extraction
                else [name, one.runs_left, format_seconds(seconds(one))]
                for name, one in self._forecasts.items()
            ),
        )
        for extraction in extractions:
            say(f"{extraction.work} come first.")
        sizes = [one.disk_bytes for forecast in forecasts for one in forecast.work]
        left = f"{sum(one.runs_left for one in forecasts):,} of {self._runs:,} runs"
        announce(
            f"compare: {'extraction and ' * bool(extractions)}{left}",
            workspace.home(),
            # Only one run at a time has a checkpoint.
            disk_bytes=KEPT_SHARE * sum(sizes)
            + (1 - KEPT_SHARE) * max(sizes, default=0)
            + sum(one.disk_bytes for one in extractions),
            seconds=sum(map(seconds, forecasts)) + sum(one.seconds for one in extractions),
        )
