"""Open-ended questions, answered from a fixed list or by writing. An answer counts by what it would earn."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.examples import Examples
from vltk.batches.spelling import spell
from vltk.batches.streams import on_device_of
from vltk.errors import UsageError
from vltk.metrics.answers import normalise, soft_scores
from vltk.nn.decoding.search import GREEDY
from vltk.nn.decoding.writers import Continuer, Writer
from vltk.nn.layers import copy_rows
from vltk.objectives.likelihood import next_tokens
from vltk.objectives.losses import Loss
from vltk.progress import say
from vltk.systems.system import System
from vltk.tasks.classifying import Classifying, HeadSettings
from vltk.tasks.task import Row, Task, TaskBatch
from vltk.tasks.writing import write

SHORTEST_QUESTION = 4  # in tokens


@dataclass(frozen=True)
class AnswerSettings(HeadSettings):
    most_answers: int = 3129
    generate: bool = False  # whether the system writes the answer, with no head and no list
    answer_tokens: int = 10  # the most that it writes, with the end token; they count towards `max_tokens`

    def __post_init__(self) -> None:
        if self.answer_tokens < 2:
            raise UsageError(f"answer_tokens must be at least 2, not {self.answer_tokens}.")
        if self.most_answers < 2:
            raise UsageError(f"most_answers must be at least 2, not {self.most_answers}.")
        if self.generate:
            _require_room(self.max_tokens - self.answer_tokens)


def _require_room(question_tokens: int) -> None:
    if question_tokens < SHORTEST_QUESTION:
        raise UsageError("answer_tokens leaves no room for a question: lower it, or raise max_tokens.")


class Vqa(Classifying):
    table, inputs, targets = "qa", ("question",), ("answers",)
    defaults = AnswerSettings()

    def __init__(
        self, system: System, settings: AnswerSettings, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        if not settings.generate:
            super().__init__(system, settings, labels, zero_shot)
            return
        Task.__init__(self, system, settings, labels, zero_shot)
        if not isinstance(system.writer(), Continuer):
            raise UsageError("This system cannot write after a question: leave out --set generate=true.")
        _require_room(self.max_tokens)  # the system may have fewer positions than the settings ask for

    @property
    def max_tokens(self) -> int:
        return super().max_tokens - self.settings.answer_tokens * self.settings.generate

    @staticmethod
    def earned(answers: Sequence[str]) -> Mapping[str, float]:
        """The score of each answer that has one."""
        return soft_scores(answers)

    @classmethod
    def labels_of(cls, examples: Examples, settings: AnswerSettings) -> list[str]:
        """The answers that would earn the most."""
        if settings.generate:
            return []
        totals: Counter[str] = Counter()
        for part in examples.table.select(["answers"]).to_batches(1 << 14):
            for answers in part["answers"].to_pylist():
                totals.update(cls.earned(answers))
        return sorted(totals, key=lambda answer: (-totals[answer], answer))[: settings.most_answers]

    def start(self) -> None:
        if self.settings.generate:
            return
        if pretrained := getattr(self.system, "answer_head", None):
            transform, output = pretrained
            ours, theirs = (list(map(normalise, one)) for one in (self.labels, self.system.data.answers))
            if not self.settings.norm_first and (known := len(set(ours) & set(theirs))):
                self.head.dense.load_state_dict(transform.dense.state_dict())
                self.head.norm.load_state_dict(transform.norm.state_dict())
                # Where two of theirs are one of ours, the commoner comes last, and wins.
                copy_rows(self.head.output.weight, ours, output.weight.flip(0), theirs[::-1])
                copy_rows(self.head.output.bias, ours, output.bias.flip(0), theirs[::-1])
                say(f"finetune: {known:,} of the {len(ours):,} answers keep their pretrained rows.")
        # Nearly every target is 0, which the first steps would otherwise be spent on learning.
        self.head.output.bias.sub_(math.log(len(self.labels)))

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        if self.settings.generate:
            return {"answer": self._written_loss(batch)}
        targets = np.zeros((len(batch), len(self.labels)), np.float32)
        for row, answers in zip(targets, batch["answers"], strict=True):
            for answer, score in self.earned(answers).items():
                if answer in self.numbers:
                    row[self.numbers[answer]] = score
        logits = self.logits(batch)
        total = F.binary_cross_entropy_with_logits(logits, on_device_of(logits, targets), reduction="sum")
        return {"answer": Loss(total, len(batch), logits=logits)}

    def predict(self, batch: TaskBatch) -> list[Row]:
        if not self.settings.generate:
            return super().predict(batch)
        writer = self._writer(batch)
        return [
            {"prediction": spell(writer.tokenizer, one.tokens), "confidence": math.exp(one.log_probability)}
            for one in write(writer, self.encode_images(batch), self.settings.answer_tokens, GREEDY)
        ]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def _writer(self, batch: TaskBatch) -> Writer:
        return cast(Continuer, self.system.writer()).after(self.tokens(batch[self.inputs[0]]))

    def _written_loss(self, batch: TaskBatch) -> Loss:
        """On one of each question's answers, drawn in proportion to what they would earn."""
        drawn = []
        for answers, lot in zip(batch["answers"], batch.draws.uniform("answer", batch.places), strict=True):
            earned = self.earned(answers)
            bounds = np.cumsum(list(earned.values()))
            drawn.append(list(earned)[bounds.searchsorted(lot * bounds[-1])])
        writer = self._writer(batch)
        text = writer.tokenizer.encode(drawn, self.settings.answer_tokens + 1).to(self.device)
        return next_tokens(writer, self.encode_images(batch), text)


TASK = Vqa
