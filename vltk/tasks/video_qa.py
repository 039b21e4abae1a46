"""Open-ended questions about a video. As in GQA, the one right answer must be matched exactly."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from vltk.batches.streams import take
from vltk.objectives.losses import Loss, classification
from vltk.tasks.gqa import Gqa
from vltk.tasks.task import TaskBatch


class VideoQa(Gqa):
    """The listed answers compete in a softmax. A question whose answer is not listed teaches nothing."""

    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        if self.settings.generate:
            return super().forward(batch)
        targets = np.array([self.numbers.get(answers[0], -1) for answers in batch["answers"]])
        listed = np.flatnonzero(targets >= 0)
        return {"answer": classification(take(self.logits(batch), listed), targets[listed])}

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


TASK = VideoQa
