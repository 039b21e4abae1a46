"""Visual Dialog (Das et al., 2017): rank each round's options, given the caption and the rounds before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream
from vltk.errors import UsageError, VltkError
from vltk.objectives.losses import Loss
from vltk.systems.specialised.conversing import Conversing, Exchange
from vltk.systems.specialised.vd_bert import VdBert
from vltk.tasks.candidates import PAIRS_AT_ONCE, Matching, by_question, choice_loss, only, pair_scores
from vltk.tasks.faults import require
from vltk.tasks.negatives import as_pairs
from vltk.tasks.task import Row, Settings, TaskBatch, Text

Offered = tuple[int, int, Sequence[int]]  # an example's place in the batch, a round, and some of its options
Said = tuple[Row, int, str]  # an example, a round, and an answer to it


@dataclass(frozen=True)
class DialogueSettings(Settings):
    max_tokens: int = 256
    history: int = 9  # the earlier rounds that the model reads
    rounds: int = 2  # of each dialogue, in a step
    negatives: int = 7  # for each of those
    dense: bool = False  # train on the relevance of all the options of the judged round instead
    generative: bool = False  # rank options by how likely the model is to write them

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "history", "generative")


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
            lambda trues, options: all(
                0 <= trues[at] < len(options[at] or ()) for at in _taught_rounds(trues)
            ),
            "true_options must be positions among each round's options, from 0",
        )
        require(
            rows,
            ["relevance_round", "relevance", "options"],
            lambda number, gains, options: (
                0 < number <= len(options) and len(gains) == len(options[number - 1] or ())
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
        losses = {"answer": choice_loss(self._scores(batch, offered), weights)}
        if isinstance(self.system, Conversing) and not self.settings.dense:
            return losses | self.system.dialogue_losses(self._true_rounds(batch))
        return losses

    def predict(self, batch: TaskBatch) -> list[Row]:
        offered = [
            (at, number, range(len(options or ())))
            for at, rounds in enumerate(batch["options"])
            for number, options in enumerate(rounds)
        ]
        found = (self._likelihoods if self.settings.generative else self._scores)(batch, offered)
        scores = iter(by_question(found, [len(options) for *_, options in offered]))
        return [{"prediction": [next(scores).tolist() for _ in rounds]} for rounds in batch["options"]]

    def exchange_of(self, row: Row, number: int, option: str) -> Exchange:
        answers = row.get("answers") or [None] * number
        earlier = range(max(number - self.settings.history, 0), number)
        past = [row.get("caption"), *(said for at in earlier for said in (row["questions"][at], answers[at]))]
        return tuple(said or "" for said in (*past, row["questions"][number], option))

    def text_of(self, row: Row, number: int, option: str) -> Text:
        """The newest comes first, so that a dialogue that is cut loses its oldest rounds."""
        caption, *past, question, _ = self.exchange_of(row, number, option)
        newest = [said for at in reversed(range(0, len(past), 2)) for said in past[at : at + 2]]
        return self.joined(f"{question} {option}", " ".join(filter(None, [caption, *newest])))

    def _judged(self, batch: TaskBatch) -> Iterator[tuple[Offered, np.ndarray]]:
        for at, row in enumerate(batch.rows):
            yield (at, row["relevance_round"] - 1, range(len(row["relevance"]))), np.array(row["relevance"])

    def _drawn(self, batch: TaskBatch) -> Iterator[tuple[Offered, np.ndarray]]:
        for at, (place, row) in enumerate(zip(batch.places, batch.rows, strict=True)):
            rounds = np.array(_taught_rounds(row["true_options"]))
            order = batch.draws.uniform("round", place, rounds).argsort()
            for number in rounds[order[: self.settings.rounds]]:
                options, true = row["options"][number], row["true_options"][number]
                wrong = np.flatnonzero([option != options[true] for option in options])
                lots = batch.draws.uniform("option", place, number, wrong)
                chosen = [true, *wrong[lots.argsort()[: self.settings.negatives]]]
                yield (at, number, chosen), only(0, len(chosen))

    def _scores(self, batch: TaskBatch, offered: Sequence[Offered]) -> Tensor:
        system, (said, owners) = self.system, _each_option(batch, offered)
        if not isinstance(system, Conversing):
            return self.match(batch, self.tokens([self.text_of(*one) for one in said]), owners)
        text = self._transcribed(said).to(self.device)
        if self.training:  # a round's options share a mask, since they are compared
            lots = batch.draws.uniform("mask", batch.places[owners], [number for _, number, _ in said])
            text = system.under_drawn_masks(text, lots)
        score = self._by_head if self.head else system.pair_scores
        return pair_scores(system, score, text, self.encode_images(batch), np.arange(len(owners)), owners)

    def _likelihoods(self, batch: TaskBatch, offered: Sequence[Offered]) -> Tensor:
        if not isinstance(system := self.system, VdBert):
            raise UsageError("Only vd-bert learns to write its answers: leave out --set generative.")
        (said, owners), images = _each_option(batch, offered), self.encode_images(batch)
        text = self._transcribed(said).to(self.device)
        parts = np.array_split(np.arange(len(owners)), -(-len(owners) // PAIRS_AT_ONCE))
        return torch.cat([system.likelihoods(text.select(one), images.select(owners[one])) for one in parts])

    def _transcribed(self, said: Sequence[Said]) -> Stream:
        assert isinstance(self.system, Conversing)
        exchanges = [self.exchange_of(*one) for one in said]
        text = self.system.transcribe(exchanges, self.max_tokens)
        if self.cut_texts is not None:
            self.cut_texts.update(
                map(hash, compress(exchanges, text.layout.marks["is_cut"][text.layout.firsts]))
            )
        return text

    def _true_rounds(self, batch: TaskBatch) -> Batch:
        """A round of each dialogue with its true answer, as pretraining has a caption."""
        said = []
        for place, row in enumerate(batch.all_rows):
            rounds = _taught_rounds(row["true_options"])
            number = rounds[batch.draws.below(len(rounds), "true round", place)[0]]
            said.append((row, number, row["options"][number][row["true_options"][number]]))
        return as_pairs(batch, self._transcribed(said).to(self.device))

    @property
    def protocol(self) -> dict[str, Any]:
        return {"ranked_by": "the answer's likelihood"} if self.settings.generative else super().protocol


def _each_option(batch: TaskBatch, offered: Sequence[Offered]) -> tuple[list[Said], np.ndarray]:
    """And the place in the batch of each one's example."""
    rows = batch.rows
    said = [
        (rows[at], number, rows[at]["options"][number][one]) for at, number, own in offered for one in own
    ]
    return said, np.array([at for at, _, own in offered for _ in own])


TASK = Dialogue
