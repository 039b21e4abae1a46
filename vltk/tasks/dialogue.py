"""Visual Dialog (Das et al., 2017): rank each round's options, given the caption and the rounds before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from vltk.errors import UsageError, VltkError
from vltk.objectives.losses import Loss
from vltk.tasks.candidates import Matching, by_question, choice_loss, only
from vltk.tasks.faults import require
from vltk.tasks.task import Row, Settings, TaskBatch, Text

Offered = tuple[int, int, Sequence[int]]  # an example's place in the batch, a round, and some of its options


@dataclass(frozen=True)
class DialogueSettings(Settings):
    max_tokens: int = 256
    history: int = 9  # the earlier rounds that the model reads
    rounds: int = 2  # of each dialogue, in a step
    negatives: int = 7  # for each of those
    dense: bool = False  # train on the relevance of all the options of the judged round instead

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "history")


def _taught_rounds(true_options: Sequence[int | None] | None) -> list[int]:
    return [number for number, true in enumerate(true_options or ()) if true is not None]


class Dialogue(Matching):
    table = "dialogues"
    inputs = ("questions", "options")
    targets = ("true_options",)
    defaults = DialogueSettings()
    examples_at_once = 16
    validated = 200
    settings: DialogueSettings

    @classmethod
    def choose(cls, rows: pa.Table, settings: DialogueSettings, training: bool) -> pa.Table:
        if min(settings.rounds, settings.negatives) < 1 or settings.history < 0:
            raise UsageError("rounds and negatives must be at least 1, and history at least 0.")
        require(rows, ["options"], any, "some round must have options")
        for column in ("options", "answers", "true_options"):
            require(
                rows, [column, "questions"], lambda a, b: len(a) == len(b), f"{column} needs an entry a round"
            )
        require(
            rows,
            ["true_options", "options"],
            lambda trues, options: all(0 <= trues[at] < len(options[at]) for at in _taught_rounds(trues)),
            "true_options must be positions among each round's options, from 0",
        )
        require(
            rows,
            ["relevance_round", "relevance", "options"],
            lambda number, gains, options: (
                0 < number <= len(options) and len(gains) == len(options[number - 1])
            ),
            "relevance needs a number for each option of relevance_round, which counts from 1",
        )
        if not (training and len(rows)):
            return rows
        if not settings.dense:
            return rows.filter([bool(_taught_rounds(trues)) for trues in rows["true_options"].to_pylist()])
        judged = zip(rows["relevance_round"].to_pylist(), rows["relevance"].to_pylist(), strict=True)
        if not any(kept := [bool(number and any(gains or ())) for number, gains in judged]):
            raise VltkError(
                "No training dialogue has a relevance: leave dense out, or train on another split."
            )
        return rows.filter(kept)

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        offered, weights = zip(*(self._judged if self.settings.dense else self._drawn)(batch), strict=True)
        return {"answer": choice_loss(self._scores(batch, offered), weights)}

    def predict(self, batch: TaskBatch) -> list[Row]:
        offered = [
            (at, number, range(len(options or ())))
            for at, rounds in enumerate(batch["options"])
            for number, options in enumerate(rounds)
        ]
        scores = iter(by_question(self._scores(batch, offered), [len(options) for *_, options in offered]))
        return [{"prediction": [next(scores).tolist() for _ in rounds]} for rounds in batch["options"]]

    def text_of(self, row: Row, number: int, option: str) -> Text:
        """The newest comes first, so that a dialogue that is cut loses its oldest rounds."""
        answers = row.get("answers") or [None] * number
        earlier = reversed(range(max(number - self.settings.history, 0), number))
        past = [row.get("caption"), *(said for at in earlier for said in (row["questions"][at], answers[at]))]
        return self.joined(f"{row['questions'][number]} {option}", " ".join(filter(None, past)))

    def _judged(self, batch: TaskBatch) -> Iterator[tuple[Offered, np.ndarray]]:
        for at, row in enumerate(batch.rows):
            yield (at, row["relevance_round"] - 1, range(len(row["relevance"]))), np.array(row["relevance"])

    def _drawn(self, batch: TaskBatch) -> Iterator[tuple[Offered, np.ndarray]]:
        for at, (place, row) in enumerate(zip(batch.places, batch.rows, strict=True)):
            rounds = np.array(_taught_rounds(row["true_options"]))
            for number in rounds[
                batch.draws.uniform("round", place, rounds).argsort()[: self.settings.rounds]
            ]:
                options, true = row["options"][number], row["true_options"][number]
                wrong = np.flatnonzero([option != options[true] for option in options])
                lots = batch.draws.uniform("option", place, number, wrong)
                chosen = [true, *wrong[lots.argsort()[: self.settings.negatives]]]
                yield (at, number, chosen), only(0, len(chosen))

    def _scores(self, batch: TaskBatch, offered: Sequence[Offered]) -> Tensor:
        rows = batch.rows
        texts = [
            self.text_of(rows[at], number, rows[at]["options"][number][option])
            for at, number, options in offered
            for option in options
        ]
        owners = np.array([at for at, _, options in offered for _ in options])
        return self.match(batch, self.tokens(texts), owners)


TASK = Dialogue
