"""DALL-E (Ramesh et al., 2021): a text padded to one length, then codes that attend sparsely."""

from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.nn.axial import AxialStack
from vltk.nn.encoders import Stack
from vltk.nn.layers import Shape
from vltk.objectives.losses import Loss, classification
from vltk.systems.painting.base import Painter, PainterPreset, sizes
from vltk.systems.painting.documents import Document, Parts
from vltk.systems.presets import off


@dataclass(frozen=True)
class DallEPreset(PainterPreset):
    width: int = 3968
    heads: int = 62
    layers: int = 64
    dropout: float = 0.0
    max_tokens: int = 256
    window: int = 11  # the side of the last layer's mask
    no_text_share: float = off(0.0)  # of the training pictures, which follow padding alone
    batch_size: int = 1024
    learning_rate: float = 4.5e-4
    beta2: float = 0.96
    weight_decay: float = 0.045
    clip_norm: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.window % 2 == 1, "window must be odd")

    @property
    def unprompted_setting(self) -> str:
        return "no_text_share"


class DallE(Painter):
    """Its marks are the padding, of which each position has its own."""

    preset: DallEPreset

    @property
    def mark_count(self) -> int:
        return self.preset.max_tokens

    @property
    def position_count(self) -> int:
        return self.preset.max_tokens

    def new_stack(self, shape: Shape) -> Stack:
        preset = self.preset
        return AxialStack(shape, preset.layers, preset.max_tokens, self.data.grid, preset.window)

    def document(self, parts: Parts, number: int) -> Document:
        padding = parts.marks(*range(parts.text.lengths[number], self.preset.max_tokens))
        return np.concatenate([parts.words(number), padding, parts.codes(number)])

    def training_document(self, parts: Parts, number: int, batch: Batch) -> Document:
        if batch.modality == "texts":
            return parts.words(number)
        if batch.draws.uniform("no text", batch.places[number])[0] < self.preset.no_text_share:
            return np.concatenate([parts.marks(*range(self.preset.max_tokens)), parts.codes(number)])
        return self.document(parts, number)

    def are_targets(self, parts: Parts, rows: Document) -> np.ndarray:
        return rows < parts.first_mark

    def token_loss(self, states: Tensor, targets: Tensor, are_codes: bool) -> Loss:
        """The position says whether a word or a code comes next, so each has a softmax of its own."""
        if are_codes:
            return classification(self.code_logits(states), targets - self.tokenizer.size)
        return classification(F.linear(states, self.words.weight), targets)


PRESETS = sizes(DallEPreset(), window=5)
PRESETS["tiny"] = replace(PRESETS["tiny"], no_text_share=0.1)
SYSTEM = DallE
