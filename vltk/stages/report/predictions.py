"""The best and worst examples of a task, by the task's own scorer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.metrics import scoring
from vltk.metrics.examples import Paired
from vltk.metrics.scales import is_higher_better
from vltk.reports.page import Block, Card, Gallery, Note, Timeline
from vltk.reports.wording import label
from vltk.sources.tables import table_for
from vltk.stages.report.album import Stored
from vltk.stages.report.answers import ANSWERS, LEGEND, Answer
from vltk.stages.report.judged import Judged, extremes
from vltk.stages.report.subject import Rows
from vltk.stages.report.texts import text_column

MOST_MEDIA = 2
# Where the main score says little of one example.
OWN_MEASURES = {"translation": "sacrebleu", "sentiment": "mae", "moments": "map", "navigation": "error"}


class Predictions(Judged):
    @cached_property
    def _examples(self) -> Paired:
        task, ids = self.evaluation.task, self.table["id"]
        kind = scoring.SCORERS[task].table
        name = table_for(task, kind, self.evaluation.dataset.table_names())
        rows = self.references(name, ids, by_image=kind == "captions")
        if self.evaluation.report["scores"]:
            return scoring.pair(task, rows, self.table)
        rows = pa.table({"id": ids}) if kind == "captions" else rows.take(pc.index_in(ids, rows["id"]))
        return Paired(rows, self.table["prediction"].to_pylist())

    @cached_property
    def _merits(self) -> tuple[str, np.ndarray]:
        """The name of a measure, and its value on each example alone."""
        task, examples, report = self.evaluation.task, self._examples, self.evaluation.report
        if not report["scores"]:
            return "", np.zeros(len(examples.predicted))
        scorer = scoring.SCORERS[task]
        measures, _ = scorer.measure(examples, **report["protocol"].get("scoring", {}))
        if "spearman" in measures:  # a correlation is of no one example
            return "error", abs(np.array(examples.predicted, float) - np.array(examples["label"], float))
        measure = measures[name := OWN_MEASURES.get(task, scorer.main)]
        with np.errstate(divide="ignore", invalid="ignore"):
            return name, measure.combine(
                measure.counts if measure.classes is None else measure.counts[:, None]
            )

    @cached_property
    def _confidences(self) -> np.ndarray | None:
        if "confidence" not in self.table.column_names:
            return None
        places = pc.index_in(self._examples.references["id"], self.table["id"])
        return self.table["confidence"].take(places).to_numpy()

    @cached_property
    def _media(self) -> list[list[str]]:
        """The keys of each example. A caption is asked of an image by its key."""
        if scoring.SCORERS[self.evaluation.task].table == "captions":
            return [[key] for key in self._examples["id"]]
        return [keys or [] for keys in self._examples["media"]]

    def _answer(self, at: int) -> tuple[dict[str, Any], Answer]:
        [row] = self._examples.references.slice(at, 1).to_pylist()
        column = text_column(scoring.SCORERS[self.evaluation.task].table)
        answer = ANSWERS[self.evaluation.task](row, self._examples.predicted[at])
        return row, replace(answer, text=answer.text or row.get(column) or "")

    def rows(self) -> Rows:
        (name, merits), confidences = self._merits, self._confidences

        def each() -> Iterator[list[Any]]:
            for at, merit in enumerate(merits.tolist()):
                if self._examples.predicted[at] is not None:
                    row, answer = self._answer(at)
                    figures = [merit if np.isfinite(merit) else None] * bool(name)
                    figures += [] if confidences is None else [float(confidences[at])]
                    yield [row["id"], self._media[at], answer.text, answer.given, answer.truth, *figures]

        figures = [name] * bool(name) + ["confidence"] * (confidences is not None)
        return ["id", "media", "text", "prediction", "truth", *figures], each()

    def blocks(self, are_best: bool) -> Iterator[Block]:
        (name, merits), confidences = self._merits, self._confidences
        firsts = [keys[0] if keys else None for keys in self._media]
        places = extremes(merits if is_higher_better(name) else -merits, are_best, firsts, confidences)
        most = 1 if self.evaluation.task == "navigation" else MOST_MEDIA  # whose media are a whole building
        stored = Stored.find(
            self.evaluation.dataset, [key for at in places for key in self._media[at][:most]]
        )
        cards = []
        for at in places:
            (row, answer), samples = self._answer(at), [stored[key] for key in self._media[at][:most]]
            footer = [row["id"], *[f"{label(name)} {round(merits[at], 2):g}"] * bool(name)]
            footer += [] if confidences is None else [f"confidence {confidences[at]:.2f}"]
            timeline = None
            if samples and samples[0].is_video and (answer.spans or answer.marks):
                timeline = Timeline(samples[0].row["duration"], answer.marks, answer.spans)
            pictures = [picture for sample in samples for picture in sample.pictures(answer.boxes)]
            facts = {"predicted": answer.given, "truth": answer.truth}
            cards.append(Card(pictures, answer.text, facts, " \u00b7 ".join(footer), timeline))
        legend = [f"By each example's own {label(name)}."] * bool(name)
        legend += ["Among equals, those that the model was surest of."] * (confidences is not None)
        legend += [LEGEND] * any(self._answer(at)[1].is_drawn for at in places)
        yield Note(" ".join(legend))
        yield Gallery(cards, 340 if any(card.pictures[2:] for card in cards) else 250)
