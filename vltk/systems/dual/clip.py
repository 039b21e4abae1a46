"""CLIP (Radford et al., 2021): an image tower and a causal text tower that meet only in a cosine."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, Layout, Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.features.pixels import fit
from vltk.features.preprocessing import Preprocessing
from vltk.nn.embedders import PatchEmbedder
from vltk.nn.encoders import Stack
from vltk.nn.heads import ContrastHead
from vltk.nn.library import LibraryText, LibraryVision
from vltk.objectives.losses import Loss, contrast
from vltk.systems.designs import OWN, Design, TextDesign, VisionDesign
from vltk.systems.presets import SMALL, TINY, PixelPreset, Socket, same_names
from vltk.systems.system import DataShape, System

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
LAYERS: dict[str, Any] = {"norm": "pre", "eps": 1e-5, "activation": "quick_gelu"}
PIXELS = Preprocessing(224, None, MEAN, DEVIATION, crop=(224, 224), filter="bicubic")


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

    @property
    def sockets(self) -> dict[str, Socket]:
        text = {"width": "text_width", "heads": "text_heads", "layers": "text_layers"}
        return {
            "text_tower": Socket(
                {"embedder": "text_embedder", "stack": "text_stack"},
                text | same_names("tokenizer"),
                takes_any=True,
            ),
            "vision_tower": Socket(
                {"embedder": "patch_embedder", "first_norm": "patch_norm", "stack": "patch_stack"},
                same_names("width", "heads", "layers", "image_size", "patch_size"),
                takes_any=True,
                rate=2e-5,
            ),
        }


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

    def __init__(
        self, preset: ClipPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.text_design = design.text or TextDesign(
            **LAYERS, vocabulary=tokenizer.size, positions=preset.max_tokens, segments=0, pooling="last"
        )
        vision = design.vision or VisionDesign(
            **LAYERS, preprocessing=PIXELS, patch_bias=False, first_norm=True
        )
        self.vision_design = replace(
            vision, preprocessing=vision.preprocessing.with_short_side(preset.image_size)
        )
        self._build_text_tower(self.text_design)
        self._build_vision_tower(self.vision_design)
        shared = design.embedding_width or preset.text_width
        self.contrast_head = ContrastHead(preset.text_width, preset.width, shared)

    def _build_text_tower(self, design: TextDesign) -> None:
        preset = self.preset
        self.text_stack: nn.Module
        if design.library:
            self.text_stack = LibraryText(
                design.library, preset.text_width, preset.dropout > 0, design.pooling
            )
            return
        shape = design.shape(preset.text_width, preset.text_heads, preset.dropout)
        self.text_embedder = design.embedder(shape)
        self.text_stack = Stack(shape, preset.text_layers)

    def _build_vision_tower(self, design: VisionDesign) -> None:
        preset, pixels = self.preset, design.preprocessing
        self.patch_stack: nn.Module
        if design.library:
            preset.require(
                preset.grid == 1, "patch_size must equal image_size, for this tower reads whole images"
            )
            self.patch_stack = LibraryVision(design.library, preset.width, preset.dropout > 0, pixels)
            return
        shape = design.shape(preset.width, preset.heads, preset.dropout)
        self.patch_embedder = PatchEmbedder(
            preset.width, preset.patch_size, preset.grid, pixels.mean, pixels.std, design.patch_bias
        )
        self.patch_norm = shape.layer_norm() if design.first_norm else nn.Identity()
        self.patch_stack = Stack(shape, preset.layers)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        texts, images = self.encode_text(batch.text.select(batch.places)), self.encode_images(batch.visual)
        text_vectors, image_vectors = self.contrast_head(texts.values, images.values)
        return {"contrastive": contrast(text_vectors, image_vectors, batch)}

    @property
    def decoded_size(self) -> int:
        return self.vision_design.preprocessing.short_side

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        if not self.design.crops_first:
            return fit(pixels, self.vision_design.preprocessing).numpy()
        side = min(pixels.shape[:2])
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        return resize(
            pixels[top : top + side, left : left + side], self.preset.image_size, self.preset.image_size
        )

    def encode_text(self, text: Stream) -> Stream:
        if self.text_design.library:
            return _one_each(self.text_stack(text, self.contrast_head.text.weight.dtype))
        words = self.text_embedder(text)
        if self.text_design.pooling == "mean":
            return _one_each(text.with_values(self.text_stack(words)).mean())
        if self.text_design.pooling == "first":
            return _one_each(self.text_stack(words, keep=text.layout.firsts))
        causal = words.with_spans(np.full(len(text.values), CAUSAL))
        return _one_each(self.text_stack(causal, keep=text.layout.lasts))

    def encode_images(self, visual: Visual) -> Stream:
        if self.vision_design.library:
            return _one_each(self.patch_stack(visual["patches"], self.contrast_head.vision.weight.dtype))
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
