"""Visual entailment: the image is the premise, and a sentence the hypothesis. Any labels will do."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from vltk.objectives.losses import Loss, classification
from vltk.tasks.classifying import Classifying
from vltk.tasks.task import TaskBatch


class Entailment(Classifying):
    table, inputs, targets = "statements", ("sentence",), ("label",)
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {"violin": {"split": "test"}}

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        numbers = {label.lower(): number for label, number in self.numbers.items()}
        targets = np.array([numbers[label.lower()] for label in batch["label"]])
        return {"label": classification(self.logits(batch), targets)}


TASK = Entailment
