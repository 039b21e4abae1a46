"""NLVR2, by the "pair" method: the sentence meets each image alone, and the two pooled states are joined."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vltk.batches.streams import on_device_of
from vltk.systems.system import System
from vltk.tasks.classifying import HeadSettings
from vltk.tasks.entailment import Entailment
from vltk.tasks.task import TaskBatch


@dataclass(frozen=True)
class PairSettings(HeadSettings):
    max_tokens: int = 60


class Nlvr2(Entailment):
    images = 2
    defaults = PairSettings()

    def __init__(
        self, system: System, settings: PairSettings, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        # Sentences speak of "the right image", which must therefore look different.
        self.second_image = nn.Parameter(torch.zeros(system.image_width))

    def logits(self, batch: TaskBatch) -> Tensor:
        texts, images = self.system.encode_text(self.tokens(batch["sentence"])), self.encode_images(batch)
        is_second = on_device_of(images.values, batch.images.positions[images.layout.owners] == 1)
        marked = (images.values + is_second[:, None] * self.second_image).to(images.values.dtype)
        fused = self.system.fuse(texts.select(batch.images.owners), images.with_values(marked))
        return self.head(fused.pooled.reshape(len(batch), -1))


TASK = Nlvr2
