"""Each variant goes through its stages untrained, so that a mistake shows before any training starts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.compute as pc

from vltk.features.codebook import CODEBOOK
from vltk.metrics.scoring import SCORERS
from vltk.progress import silence
from vltk.stages.budget import Estimate, overheard
from vltk.stages.compare.recipe import Recipe
from vltk.stages.compare.results import Result
from vltk.stages.compare.variants import EVAL, EXTRACT, FINETUNE, PRETRAIN
from vltk.stages.evaluate import evaluate
from vltk.stages.finetune.request import TuningRequest
from vltk.stages.finetune.run import FineTuning
from vltk.stages.pretrain.run import Pretraining
from vltk.stages.score.artifacts import Evaluation
from vltk.stages.training.inputs import find_output
from vltk.stages.training.request import Execution, Request
from vltk.stages.training.run import Course, Training
from vltk.store.artifact import Artifact, PathLike
from vltk.store.names import BEST_WEIGHTS, CONFIG, LAST_WEIGHTS, TOKENIZER
from vltk.store.output import Output
from vltk.store.paths import listed
from vltk.train.ranks import ALONE, Team
from vltk.train.run import Run

TRIAL_IMAGES = 12
MORE_TRIAL_IMAGES = 500  # for a measure of a rare kind of example


@dataclass
class Forecast:
    """Of one variant."""

    extraction: Estimate | None = None  # with one, nothing else is known yet
    work: list[Estimate] = field(default_factory=list)  # each stage that is left, of each seed
    runs_left: int = 0
    task: str = ""
    measures: Sequence[str] = ()
    tokenizer: str = ""
    images: frozenset[str] = frozenset()  # the keys of those that it is scored on


class _Unextracted(Exception):
    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate


class _FarEnough(Exception):
    """Ends a stage that has shown what was wanted of it."""


class _StandIn(Training):
    """A stage whose model is complete as it stands before the first step."""

    def begin(self, course: Course, run: Run, out: Output, team: Team) -> None:
        run.record_step_zero({})
        (out.path / BEST_WEIGHTS).rename(out.path / LAST_WEIGHTS)
        files = [name for name in (CONFIG, TOKENIZER, LAST_WEIGHTS, CODEBOOK) if (out.path / name).exists()]
        out.finish({}, files=files)
        raise _FarEnough


class _Pretraining(_StandIn, Pretraining):
    pass


class _FineTuning(_StandIn, FineTuning):
    pass


STAND_INS: dict[str, tuple[type[Training], type[Request]]] = {
    PRETRAIN: (_Pretraining, Request),
    FINETUNE: (_FineTuning, TuningRequest),
}


class Rehearsal:
    """It is silent, and keeps nothing. With `extracts`, the features that it comes to need are made."""

    def __init__(self, extracts: bool) -> None:
        self._extracts, self._stops = extracts, False
        self._heard: dict[str, Estimate] = {}
        self._aloud = ExitStack()

    def of_recipe(self, recipe: Recipe, measure: str | None) -> Forecast:
        forecast = Forecast()
        with recipe.named_in_errors(), self._listening(forecast), TemporaryDirectory() as scratch:
            runs = [(*self._progress(recipe, seed), seed) for seed in recipe.conditions.seeds]
            left, made, seed = max(runs, key=lambda run: len(run[0]))
            for stage in left[:-1]:
                with suppress(_FarEnough):
                    _stand_in(stage, recipe.keywords(stage, made, seed), Path(scratch, stage))(ALONE, None)
                made = Path(scratch, stage)
            if left:
                keywords = recipe.keywords(EVAL, made, seed) | {"best": False}
                made = self._tried(keywords, measure, Path(scratch))
            assert made
            _describe(Result(Artifact.open(made)), forecast)
            counts = Counter(stage for stages, _, _ in runs for stage in stages)
            forecast.work = [self._heard[stage] for stage in counts.elements()]
            forecast.runs_left = counts[EVAL]
        return forecast

    def of_model(self, keywords: Mapping[str, Any]) -> Forecast:
        """Of scoring one that is trained."""
        forecast = Forecast()
        with self._listening(forecast):
            if not self._scores(keywords):
                forecast.work, forecast.runs_left = [self._heard[EVAL]], 1
        return forecast

    def _progress(self, recipe: Recipe, seed: int) -> tuple[list[str], PathLike | None]:
        """The stages that are left of a run, and what those before them made."""
        made = recipe.start
        for at, stage in enumerate(recipe.stages):
            keywords = recipe.keywords(stage, made, seed)
            if stage == EVAL:
                found = self._scores(keywords)
            else:
                training = _stand_in(stage, keywords, None)
                out, _ = find_output(training.open_inputs() or [], training.request, None)
                found = out.path if out.is_complete else None
            if not found:
                return recipe.stages[at:], made
            made = found
        return [], made

    def _tried(self, keywords: Mapping[str, Any], measure: str | None, scratch: Path) -> Path:
        """The scores of a few images, which show what measures there will be."""
        self._scores({**keywords, "output": scratch / EVAL})
        whole = self._heard[EVAL]
        for images in (TRIAL_IMAGES, MORE_TRIAL_IMAGES):
            limit = min(images, keywords["limit"] or images)
            path = evaluate(**{**keywords, "limit": limit}, output=scratch / str(images))
            report = Evaluation(Artifact.open(path)).report
            if measure in (None, *report["scores"]) or report["task"] not in SCORERS:
                break
        self._heard[EVAL] = whole
        return path

    def _scores(self, keywords: Mapping[str, Any]) -> Path | None:
        """If they exist. Otherwise `eval` gets as far as its estimate."""
        self._stops = True
        try:
            return evaluate(**keywords)
        except _FarEnough:
            return None
        finally:
            self._stops = False

    @contextmanager
    def _listening(self, forecast: Forecast) -> Iterator[None]:
        try:
            with silence(True), self._aloud, overheard(self._hear):
                yield
        except _Unextracted as waiting:
            forecast.extraction = waiting.estimate

    def _hear(self, estimate: Estimate) -> bool:
        self._aloud.close()
        if estimate.stage == EXTRACT:
            if not self._extracts:
                raise _Unextracted(estimate)
            self._aloud.enter_context(silence(False))
            return False
        self._heard[estimate.stage] = estimate
        if self._stops:
            raise _FarEnough
        return True


def _stand_in(stage: str, keywords: Mapping[str, Any], folder: Path | None) -> Training:
    training, request = STAND_INS[stage]
    execution = Execution.settle({**keywords, "devices": 1})
    return training(listed(keywords["data"]), request.settle(keywords), execution, folder, False)


def _describe(scored: Result, forecast: Forecast) -> None:
    source = scored.artifact.input(scored.artifact.manifest.inputs[-1])
    in_split = scored.dataset.stored(["key", "split"]).filter(pc.field("split").isin(scored.split.split("+")))
    forecast.images = frozenset(in_split["key"].to_pylist()) & {*source.stored(["key"])["key"].to_pylist()}
    forecast.task, forecast.measures = scored.task, list(scored.report["scores"])
    forecast.tokenizer = scored.tokenizer
