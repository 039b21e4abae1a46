"""Open-ended questions about a video. Any of a question's answers is right, if matched exactly."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from vltk.batches.streams import take
from vltk.objectives.losses import Loss, classification
from vltk.tasks.gqa import Gqa
from vltk.tasks.task import TaskBatch


class VideoQa(Gqa):
    """The listed answers compete in a softmax. A question with none of them teaches nothing."""

    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    @staticmethod
    def earned(answers: Sequence[str]) -> Mapping[str, float]:
        return dict.fromkeys(answers, 1.0)

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        if self.settings.generate:
            return super().forward(batch)
        known = [
            [self.numbers[one] for one in own if one in self.numbers] or [-1] for own in batch["answers"]
        ]
        drawn = batch.draws.below(list(map(len, known)), "answer", batch.places)
        targets = np.array([own[at] for own, at in zip(known, drawn, strict=True)])
        listed = np.flatnonzero(targets >= 0)
        return {"answer": classification(take(self.logits(batch), listed), targets[listed])}

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


TASK = VideoQa
