"""What tasks share that choose one of a fixed list of labels from the pooled state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.examples import Examples
from vltk.errors import VltkError
from vltk.nn.layers import LayerNorm, Linear
from vltk.systems.system import System
from vltk.tasks.ranker import finite
from vltk.tasks.task import Row, Settings, Task, TaskBatch


@dataclass(frozen=True)
class HeadSettings(Settings):
    norm_first: bool = False  # before the GELU, as in ViLT's heads


class Head(nn.Module):
    """A hidden layer, and a logit for each label."""

    def __init__(self, inputs: int, hidden: int, labels: int, norm_first: bool) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.dense = Linear(inputs, hidden)
        self.norm = LayerNorm(hidden, 1e-5 if norm_first else 1e-12)
        self.output = Linear(hidden, labels)

    def forward(self, pooled: Tensor) -> Tensor:
        hidden = self.dense(pooled)
        hidden = F.gelu(self.norm(hidden)) if self.norm_first else self.norm(F.gelu(hidden))
        return self.output(hidden).float()


class Classifying(Task):
    """Its one input column is the text, and an example's images each meet that text."""

    defaults = HeadSettings()
    label_rows = ("head.output.",)

    def __init__(
        self, system: System, settings: HeadSettings, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        width = system.pooled_width
        self.head = Head((self.images or 1) * width, 2 * width, len(labels), settings.norm_first)
        self.numbers = {label: number for number, label in enumerate(labels)}

    @classmethod
    def labels_of(cls, examples: Examples, settings: Any) -> list[str]:
        """In the letter case that each first has."""
        found = pc.unique(examples.table[cls.targets[0]]).to_pylist()
        labels = sorted({label.lower(): label for label in reversed(found)}.values(), key=str.lower)
        if len(labels) < 2:
            raise VltkError(f"Every training example has the label {labels[0]!r}: add some with another.")
        return labels

    def logits(self, batch: TaskBatch) -> Tensor:
        return self.head(self.pooled(batch, batch[self.inputs[0]]))

    def predict(self, batch: TaskBatch) -> list[Row]:
        logits = finite(self.logits(batch))
        best = logits.argmax(1, keepdim=True)
        confidences = self.probabilities(logits).gather(1, best)
        return [
            {"prediction": self.labels[number], "confidence": confidence}
            for (number,), (confidence,) in zip(best.tolist(), confidences.tolist(), strict=True)
        ]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)
