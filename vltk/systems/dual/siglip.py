"""SigLIP (Zhai et al., 2023): a sigmoid for each pair in place of a softmax over the batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of, one_each, take
from vltk.batches.visuals import Visual
from vltk.features.pixels import fit
from vltk.features.preprocessing import Preprocessing
from vltk.nn.attention import Attention, Grid, round_rows
from vltk.nn.heads import Projections
from vltk.nn.layers import Linear, Shape, activate
from vltk.objectives.contrasts import sigmoid_contrast
from vltk.objectives.losses import Loss
from vltk.systems.designs import HALF, TextDesign, VisionDesign
from vltk.systems.dual.base import SMALL_DUAL, TINY_DUAL
from vltk.systems.dual.clip import Clip, ClipPreset

LAYERS: dict[str, Any] = {"norm": "pre", "eps": 1e-6, "activation": "gelu_pytorch_tanh"}
PIXELS = Preprocessing(224, None, HALF, HALF, squash=(224, 224), filter="bicubic")
FIRST_TEMPERATURE = 0.1


@dataclass(frozen=True)
class SiglipPreset(ClipPreset):
    patch_size: int = 16
    text_width: int = 768
    text_heads: int = 12
    max_tokens: int = 64
    learning_rate: float = 1e-3
    weight_decay: float = 0.1
    beta2: float = 0.95
    doubt: float = 10.0  # the bias starts at minus this, since nearly all pairs are false

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(not self.queue, "queue needs a softmax, and this system's loss has none")


PRESETS = {
    "tiny": SiglipPreset(**TINY_DUAL, layers=2, image_size=64),
    "small": SiglipPreset(**SMALL_DUAL, layers=6, image_size=128),
    "base": SiglipPreset(),
}


class AttentionPool(nn.Module):
    """A probe reads each sequence, and a feed-forward network follows."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.attention, self.norm = Attention(shape), shape.layer_norm()
        self.widen, self.narrow = Linear(shape.width, shape.inner), Linear(shape.inner, shape.width)

    def forward(self, probes: Stream, states: Stream) -> Tensor:
        queries, keys = (
            self.attention.project(
                round_rows(one.values), Grid(one.layout, self.shape.heads, one.values.device)
            )
            for one in (probes, states)
        )
        read = self.attention.out(self.attention.mix(queries, keys))[: len(probes.values)]
        return read + self.narrow(activate(self.widen(self.norm(read)), self.shape.activation))


class Siglip(Clip):
    """A `text_tower` or `vision_tower` is pooled in its own way, as in CLIP."""

    preset: SiglipPreset
    own_vision_design = VisionDesign(**LAYERS, preprocessing=PIXELS)

    def own_text_design(self) -> TextDesign:
        return TextDesign(
            **LAYERS, vocabulary=self.tokenizer.size, positions=self.preset.max_tokens, segments=0
        )

    def build(self) -> Projections:
        preset = self.preset
        self.build_vision_tower()
        if not preset.vision_tower:
            self.pool = AttentionPool(self.vision_design.shape(preset.width, preset.heads, preset.dropout))
        self.logit_bias = nn.Parameter(torch.tensor(-preset.doubt))
        return Projections(
            Linear(preset.text_width, preset.width), nn.Identity(), preset.width, FIRST_TEMPERATURE
        )

    def contrast(self, texts: Tensor, images: Tensor, batch: Batch) -> Loss:
        return sigmoid_contrast(texts, images, self.logit_bias, batch)

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        """Some released models resize to more than their patches cover, and lose the far edges."""
        published, side = self.design.vision and self.design.vision.preprocessing, self.preset.image_size
        if published and 0 < published.side - side < self.preset.patch_size:
            return fit(pixels, published).numpy()[:side, :side]
        return super().fit_image(pixels)

    def encode_text(self, text: Stream) -> Stream:
        """The last position's state, which sees the whole text."""
        if self.preset.text_tower:
            return super().encode_text(text)
        if self.text_design.pad_id is not None:
            text = self._as_published(text, self.text_design.pad_id)
        return one_each(self.word_states(text, text.layout.lasts))

    def _as_published(self, text: Stream, pad_id: int) -> Stream:
        """Released weights expect no start token, and attend to padding that fills every position."""
        layout, positions = text.layout, self.text_design.positions
        rows = np.flatnonzero(layout.positions)
        places = on_device_of(text.values, (layout.owners * positions + layout.positions - 1)[rows])
        tokens = text.values.new_full([len(layout) * positions], pad_id)
        return Stream(
            tokens.index_copy_(0, places, take(text.values, rows)), Layout([positions] * len(layout))
        )

    def encode_pictures(self, visual: Visual) -> Stream:
        if self.preset.vision_tower:
            return super().encode_pictures(visual)
        # The class token stays out of the stack, and is the probe.
        embedded, layout = self.patch_embedder(visual), visual["patches"].layout
        probes = one_each(take(embedded.values, embedded.layout.firsts))
        patches = Stream(take(embedded.values, np.flatnonzero(embedded.layout.positions)), layout)
        return one_each(self.pool(probes, patches.with_values(self.patch_stack(patches))))

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        return super().pair_scores(texts, images) + self.logit_bias

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        return super().similarity(texts, images) + self.logit_bias


SYSTEM = Siglip
