"""Open-ended questions, answered from a fixed list: each answer's target is the score that it would earn."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.examples import Examples
from vltk.batches.streams import on_device_of
from vltk.errors import UsageError
from vltk.metrics.answers import normalise, soft_scores
from vltk.nn.layers import copy_rows
from vltk.objectives.losses import Loss
from vltk.progress import say
from vltk.tasks.classifying import Classifying, HeadSettings
from vltk.tasks.task import TaskBatch


@dataclass(frozen=True)
class AnswerSettings(HeadSettings):
    most_answers: int = 3129

    def __post_init__(self) -> None:
        if self.most_answers < 2:
            raise UsageError(f"most_answers must be at least 2, not {self.most_answers}.")


class Vqa(Classifying):
    table, inputs, targets = "qa", ("question",), ("answers",)
    defaults = AnswerSettings()

    @staticmethod
    def earned(answers: Sequence[str]) -> Mapping[str, float]:
        """The score of each answer that has one."""
        return soft_scores(answers)

    @classmethod
    def labels_of(cls, examples: Examples, settings: AnswerSettings) -> list[str]:
        """The answers that would earn the most."""
        totals: Counter[str] = Counter()
        for part in examples.table.select(["answers"]).to_batches(1 << 14):
            for answers in part["answers"].to_pylist():
                totals.update(cls.earned(answers))
        return sorted(totals, key=lambda answer: (-totals[answer], answer))[: settings.most_answers]

    def start(self) -> None:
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
        targets = np.zeros((len(batch), len(self.labels)), np.float32)
        for row, answers in zip(targets, batch["answers"], strict=True):
            for answer, score in self.earned(answers).items():
                if answer in self.numbers:
                    row[self.numbers[answer]] = score
        logits = self.logits(batch)
        total = F.binary_cross_entropy_with_logits(logits, on_device_of(logits, targets), reduction="sum")
        return {"answer": Loss(total, len(batch), logits=logits)}

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


TASK = Vqa
