"""Multimodal sentiment: a number for a clip, from what is seen and heard, and from any transcript."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.streams import on_device_of
from vltk.metrics.measures import Scored
from vltk.metrics.scoring import score
from vltk.objectives.losses import Loss
from vltk.systems.system import System
from vltk.tasks.classifying import Head
from vltk.tasks.ranker import finite
from vltk.tasks.task import Row, Settings, Task, TaskBatch


class Sentiment(Task):
    table, inputs, targets = "sentiment", (), ("score",)
    defaults = Settings(max_tokens=80)
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {"cmu-mosi": {"split": "test"}}

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        self.head = Head(system.pooled_width, system.pooled_width, 1, norm_first=False)

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        scores = self._scores(batch)
        truths = on_device_of(scores, np.array(batch["score"], np.float32))
        return {"score": Loss(F.smooth_l1_loss(scores, truths, reduction="sum"), len(batch))}

    def predict(self, batch: TaskBatch) -> list[Row]:
        return [{"prediction": one} for one in finite(self._scores(batch)).tolist()]

    def part_scorer(self, whole: pa.Table) -> Callable[[pa.Table, pa.Table], Scored]:
        """A group that is all of one sign still has its polarity scored."""
        return partial(score, self.name, scale=tuple(pc.min_max(whole["score"]).as_py().values()))

    def _scores(self, batch: TaskBatch) -> Tensor:
        return self.head(self.pooled(batch, [text or "" for text in batch["text"]]))[:, 0]


TASK = Sentiment
