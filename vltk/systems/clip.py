"""CLIP (Radford et al., 2021): an image tower and a causal text tower that meet only in a cosine."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, Layout, Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.nn.embedders import PatchEmbedder, TextEmbedder
from vltk.nn.encoders import Stack
from vltk.nn.heads import ContrastHead
from vltk.nn.layers import Shape
from vltk.objectives.losses import Loss, contrast
from vltk.systems.presets import SMALL, TINY, PixelPreset
from vltk.systems.system import DataShape, System

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class ClipPreset(PixelPreset):
    """`width` and `heads` are the image tower's."""

    layers: int = 12
    text_width: int = 512
    text_heads: int = 8
    text_layers: int = 12
    dropout: float = 0.0
    max_tokens: int = 77
    epochs: int = 32
    learning_rate: float = 5e-4
    weight_decay: float = 0.2
    beta2: float = 0.98
    contrastive_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.text_width % self.text_heads == 0, "text_width must be a multiple of text_heads")


PRESETS = {
    "tiny": ClipPreset(
        **TINY, layers=2, text_width=128, text_heads=2, text_layers=2, image_size=64, patch_size=16
    ),
    "small": ClipPreset(
        **SMALL, layers=6, text_width=256, text_heads=4, text_layers=4, image_size=128, patch_size=16
    ),
    "base": ClipPreset(),
}


class Clip(System):
    preset: ClipPreset
    ranks_by = "contrastive logit"
    fuses = False

    def __init__(self, preset: ClipPreset, tokenizer: Tokenizer, data: DataShape) -> None:
        super().__init__(preset, tokenizer, data)
        vision = Shape(preset.width, preset.heads, preset.dropout, "pre", 1e-5, "quick_gelu")
        text = Shape(preset.text_width, preset.text_heads, preset.dropout, "pre", 1e-5, "quick_gelu")
        self.text_embedder = TextEmbedder(text, tokenizer.size, preset.max_tokens, plain=True)
        self.text_stack = Stack(text, preset.text_layers)
        self.patch_embedder = PatchEmbedder(
            preset.width, preset.patch_size, preset.grid, MEAN, DEVIATION, bias=False
        )
        self.patch_norm = vision.layer_norm()
        self.patch_stack = Stack(vision, preset.layers)
        self.contrast_head = ContrastHead(preset.text_width, preset.width, preset.text_width)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        texts, images = self.encode_text(batch.text.select(batch.places)), self.encode_images(batch.visual)
        return {"contrastive": contrast(*self.contrast_head(texts.values, images.values), batch=batch)}

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        """The central square."""
        side = min(pixels.shape[:2])
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        return resize(
            pixels[top : top + side, left : left + side], self.preset.image_size, self.preset.image_size
        )

    def encode_text(self, text: Stream) -> Stream:
        causal = self.text_embedder(text).with_spans(np.full(len(text.values), CAUSAL))
        return _one_each(self.text_stack(causal, keep=text.layout.lasts))

    def encode_images(self, visual: Visual) -> Stream:
        patches = self.patch_embedder(visual)
        patches = patches.with_values(self.patch_norm(patches.values))
        return _one_each(self.patch_stack(patches, keep=patches.layout.firsts))

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        return torch.linalg.vecdot(*self.contrast_head(texts.values, images.values))

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        return self.contrast_head.logits(texts.values, images.values)


def _one_each(vectors: Tensor) -> Stream:
    return Stream(vectors, Layout(np.ones(len(vectors))))


SYSTEM = Clip
