"""A finished run: its scores example by example, how they were taken, and what its training cost."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError, unknown
from vltk.metrics import scoring
from vltk.metrics.measures import Scored, Tally
from vltk.sources.tables import table_for
from vltk.stages.score import RETRIEVALS
from vltk.stages.score.artifacts import Evaluation, references_in
from vltk.stages.score.retrieval import rescore
from vltk.store.artifact import Artifact
from vltk.store.manifest import Input
from vltk.store.names import METRICS, PREDICTIONS, TOKENIZER
from vltk.store.parquet import read_parquet
from vltk.store.shards import CARRIER, EXTRA
from vltk.tasks import PRETRAINING

RECALLS = "rsum"
OF_TOKENS = ("perplexity", "mlm_accuracy")
# With another value of one of these in its protocol, a score means something else.
RULES = ("split", "gallery", "language", "other_network", "picture_size")
HARMLESS = ("probabilities", "whole_videos")  # settings of scoring that add measures, or spare a check
ROUNDING = 0.0051  # of scores.json


@dataclass(frozen=True)
class Result(Evaluation):
    @cached_property
    def models(self) -> list[Artifact]:
        """The one that was scored, and then those behind it that still exist as they were."""
        behind, models = self.artifact.first_input.models_behind(), []
        with suppress(VltkError):
            for model in behind:
                models.append(model)
        return models

    @property
    def lost_start(self) -> Input | None:
        """The record of a model behind these that has gone or changed."""
        return next((record for record in self.models[-1].manifest.inputs if record.kind == "model"), None)

    @property
    def tokenizer(self) -> str:
        return self.models[0].manifest.files[TOKENIZER][:8]

    @property
    def seed(self) -> tuple[int, ...]:
        """Of its stages in turn, each named once."""
        options = (model.manifest.options for model in reversed(self.models))
        return tuple(dict.fromkeys(own["seed"] for own in options if "seed" in own))

    @property
    def scores(self) -> dict[str, float]:
        return self.report["scores"]

    @cached_property
    def cost(self) -> dict[str, float | None]:
        """Of all its stages of training. That of an imported model, or of one that is gone, is not known."""
        counted = self.models[0].manifest.counts.get("parameters")
        if self.lost_start or not all(METRICS in model.manifest.files for model in self.models):
            return {"parameters": counted, "steps": None, "examples_seen": None, "seconds": None}
        steps = seen = seconds = 0
        for model in self.models:
            counts, batch_size = model.manifest.counts, model.manifest.options["preset"]["batch_size"]
            steps += counts["steps"]
            seen += counts["steps"] * min(batch_size, counts["examples"])
            seconds += read_parquet(model.file(METRICS))["seconds"][-1].as_py()
        return {"parameters": counted, "steps": steps, "examples_seen": seen, "seconds": seconds}

    def tally(self, measure: str) -> Tally | None:
        """None for a measure that is kept only as a total."""
        again = self._rescored[0]
        is_alike = again and abs(again.scores.get(measure, float("inf")) - self.scores[measure]) <= ROUNDING
        return again.tally if again and is_alike else None

    def score(self, measure: str) -> float:
        """Not rounded, if it can be computed again."""
        again = self._rescored[0]
        return again.scores[measure] if again and self.tally(measure) else self.scores[measure]

    def conditions(self, measure: str) -> dict[str, Any]:
        """All that must be equal for two scores to be compared."""
        protocol, is_recall = self.report["protocol"], measure == RECALLS or measure[:4] in ("t2i_", "i2t_")
        found = {"task": "retrieval" if is_recall and self.task == PRETRAINING else self.task}
        found |= {name: protocol[name] for name in RULES if name in protocol}
        found |= {name: one for name, one in protocol.get("scoring", {}).items() if name not in HARMLESS}
        count = protocol["captions" if is_recall else "examples"]
        examples = self._rescored[1]
        if self.task == PRETRAINING and not is_recall:  # whether or not the model also ranked them
            found.pop("gallery", None)
            examples = self.dataset.fingerprint[:8]
        found["examples"] = f"{count:,} (fingerprint {examples})"
        if measure in OF_TOKENS:
            found["tokenizer"] = self.tokenizer
        return found

    @cached_property
    def _rescored(self) -> tuple[Scored | None, str]:
        """And a fingerprint of the examples, whose order it covers, since resamples go by place."""
        predictions = read_parquet(self.artifact.file(PREDICTIONS))
        if "query" in predictions.column_names and len(predictions):
            asked = predictions.select(["direction", "fold", "query"])
            text_task = RETRIEVALS.get(self.task, RETRIEVALS["retrieval"])
            scorer = scoring.scorer_of(text_task)
            table = table_for(self.task, scorer.table, self.dataset.table_names())
            texts = self.dataset.table(table, ["id", scorer.truth])
            texts = texts.filter(pc.field("id").isin(asked["query"].combine_chunks()))
            return rescore(self, text_task), _fingerprint(asked, texts)
        if self.task in scoring.SCORERS:
            with suppress(VltkError):  # the task made examples of its own from the table's rows
                given = self.predictions()
                rows = references_in(self.dataset, self.task, self.split)[0]
                rows = scoring.only(self.task, rows, set(given["id"].to_pylist())).sort_by("id")
                settings = self.report["protocol"].get("scoring", {})
                scored = scoring.score(self.task, rows, given, intervals=False, **settings)
                return scored, _fingerprint(rows.drop_columns([*{CARRIER, EXTRA} & {*rows.column_names}]))
        ids = predictions.select(["id"] * ("id" in predictions.column_names))
        return None, _fingerprint(ids, pa.table({"dataset": [self.dataset.fingerprint]}))


def choose_measure(asked: str | None, task: str, measures: Mapping[str, Sequence[str]]) -> str:
    """The task's main one, unless another is asked for. `measures` are those that each variant has."""
    for name in (name for name, own in measures.items() if not own):
        raise UsageError(f"{name} has no scores, since the split has no answers: choose another --split.")
    first = next(iter(measures.values()))
    shared = [one for one in first if all(one in own for own in measures.values())]
    known = list(dict.fromkeys(one for own in measures.values() for one in own))
    if asked and asked not in known:
        raise unknown("measure", asked, known)
    main = scoring.SCORERS[task].main if task in scoring.SCORERS else RECALLS
    chosen = asked or (main if main in known else (shared or known)[0])
    if chosen not in shared:
        lacking = ", ".join(name for name, own in measures.items() if chosen not in own)
        other = f", or choose a --measure that all have ({', '.join(shared)})" if shared else ""
        raise UsageError(f"There is no {chosen} for {lacking}: score all on one --task{other}.")
    return chosen


def _fingerprint(*tables: pa.Table) -> str:
    digest = hashlib.sha256()
    for table in tables:
        for column in table.columns:
            digest.update(json.dumps(column.to_pylist(), default=str).encode())
    return digest.hexdigest()[:8]
