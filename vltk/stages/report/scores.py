"""The report of scores: the measures with their intervals, the protocol, and the best and worst examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from vltk.errors import VltkError
from vltk.metrics.scales import is_percentage
from vltk.metrics.scoring import SCORERS
from vltk.reports.page import Bar, Block, Note, Table
from vltk.reports.wording import NO_VALUE, caveats, label, some_groups
from vltk.stages.report.judged import Judged
from vltk.stages.report.paintings import Paintings
from vltk.stages.report.predictions import Predictions
from vltk.stages.report.rankings import Rankings
from vltk.stages.report.subject import Rows, Subject, facts
from vltk.stages.score.artifacts import Evaluation
from vltk.store.names import PREDICTIONS
from vltk.store.parquet import read_parquet

HEADLINES = 4
MOST_TYPES = 30
SHOWN_APART = ("intervals", "chance", "by_question_type")


class Scores(Subject):
    @cached_property
    def _evaluation(self) -> Evaluation:
        if not self.artifact.manifest.complete:
            raise VltkError(f"{self.artifact.path} has no scores yet: {self.artifact.how_to_finish}")
        return Evaluation(self.artifact)

    @cached_property
    def _judged(self) -> Judged:
        table = read_parquet(self.artifact.file(PREDICTIONS))
        if "direction" in table.column_names:
            return Rankings(self._evaluation, table)
        return (Predictions if self._evaluation.task in SCORERS else Paintings)(self._evaluation, table)

    def headlines(self) -> Mapping[str, Any]:
        evaluation = self._evaluation
        scores, task = evaluation.report["scores"], evaluation.task
        first = [SCORERS[task].main] if task in SCORERS else ["t2i_r1", "i2t_r1"]
        names = [name for name in dict.fromkeys([*first, *scores]) if name in scores][:HEADLINES]
        found = {"task": task, f"examples of {evaluation.split}": evaluation.report["protocol"]["examples"]}
        return found | {label(name): _figure(scores[name]) for name in names}

    def warnings(self) -> Iterator[str]:
        return caveats(self._evaluation.report["protocol"])

    def sections(self) -> Mapping[str, Callable[[], Iterable[Block]]]:
        is_ranked = bool(self._evaluation.report["scores"])
        examples = {"Best": lambda: self._examples(True), "Worst": lambda: self._examples(False)}
        return {
            "Scores": self._measures,
            "Groups": self._groups,
            **(examples if is_ranked else {"Predictions": examples["Best"]}),
            "Protocol": self._protocol,
        }

    def rows(self) -> Rows:
        return self._judged.rows()

    def _measures(self) -> Iterator[Block]:
        report = self._evaluation.report
        if not (scores := report["scores"]):
            yield Note("This split has no answers, so there are only predictions.")
            return
        intervals, chance = (report["protocol"].get(name, {}) for name in ("intervals", "chance"))
        header = ["measure", "score", *["95% interval"] * bool(intervals), *["chance"] * bool(chance)]
        rows = [
            [label(name), _bar(name, score, intervals.get(name))]
            + [_span(intervals.get(name))] * bool(intervals)
            + [chance.get(name)] * bool(chance)
            for name, score in scores.items()
        ]
        yield Table(header, rows)

    def _groups(self) -> Iterator[Block]:
        """Those of `eval --by`, which are stored with the weakest first."""
        report = self._evaluation.report
        for column, found in report.get("by", {}).items():
            shown, remark = some_groups(found["groups"], name := found["measure"])
            rows = [_group_row(name, group) for group in shown]
            yield Table([column, "examples", label(name), "95% interval"], rows, f"By {column}, worst first")
            yield from [Note(remark)] * bool(remark)
        if "question_type" not in report.get("by", {}) and (
            types := report["protocol"].get("by_question_type")
        ):
            weakest = sorted(types.items(), key=lambda pair: pair[1])[:MOST_TYPES]
            rows = [[name, _bar("accuracy", score)] for name, score in weakest]
            some = f": {MOST_TYPES} of {len(types):,}" * (len(types) > MOST_TYPES)
            yield Table(["question type", "accuracy"], rows, f"By question type, worst first{some}")

    def _examples(self, are_best: bool) -> Iterator[Block]:
        yield from self._judged.blocks(are_best)

    def _protocol(self) -> Iterator[Block]:
        protocol = self._evaluation.report["protocol"]
        yield facts({name: value for name, value in protocol.items() if name not in SHOWN_APART})


def _group_row(measure: str, group: Mapping[str, Any] | None) -> list[Any]:
    if group is None:
        return ["\u2026", None, Bar("", None), ""]
    score, interval = group["scores"].get(measure), group["intervals"].get(measure)
    bar = Bar("", None) if score is None else _bar(measure, score, interval)
    return [NO_VALUE if group["value"] is None else group["value"], group["examples"], bar, _span(interval)]


def _bar(name: str, score: float, interval: list[float] | None = None) -> Bar:
    if not is_percentage(name) or not 0 <= score <= 100:
        return Bar(_figure(score), None)
    return Bar(
        _figure(score), score / 100, (max(interval[0], 0) / 100, interval[1] / 100) if interval else None
    )


def _figure(score: float) -> str:
    return f"{score:,.2f}"


def _span(interval: list[float] | None) -> str:
    return " to ".join(map(_figure, interval or ()))


SUBJECT = Scores
