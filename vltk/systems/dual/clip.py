"""CLIP (Radford et al., 2021): an image tower and a causal text tower that meet only in a cosine."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from vltk.batches.streams import Stream, one_each
from vltk.batches.visuals import Visual
from vltk.features.preprocessing import Preprocessing
from vltk.nn.embedders import PatchEmbedder
from vltk.nn.encoders import Stack
from vltk.nn.heads import ContrastHead, Projections
from vltk.nn.library import LibraryVision
from vltk.systems.designs import TextDesign, VisionDesign
from vltk.systems.dual.base import SMALL_DUAL, TINY_DUAL
from vltk.systems.dual.pixels import TOWER_RATE, PixelDualEncoder, PixelDualPreset
from vltk.systems.presets import Socket, same_names

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
LAYERS: dict[str, Any] = {"norm": "pre", "eps": 1e-5, "activation": "quick_gelu"}
PIXELS = Preprocessing(224, None, MEAN, DEVIATION, crop=(224, 224), filter="bicubic")


@dataclass(frozen=True)
class ClipPreset(PixelDualPreset):
    """`width` and `heads` are the image tower's."""

    layers: int = 12
    text_width: int = 512
    text_heads: int = 8
    dropout: float = 0.0
    max_tokens: int = 77
    epochs: int = 32
    learning_rate: float = 5e-4
    weight_decay: float = 0.2
    beta2: float = 0.98

    @property
    def sockets(self) -> dict[str, Socket]:
        parts = {"embedder": "patch_embedder", "first_norm": "patch_norm", "stack": "patch_stack"}
        sizes = same_names("width", "heads", "layers", "image_size", "patch_size")
        return super().sockets | {"vision_tower": Socket(parts, sizes, takes_any=True, rate=TOWER_RATE)}


PRESETS = {
    "tiny": ClipPreset(**TINY_DUAL, layers=2, image_size=64, patch_size=16),
    "small": ClipPreset(**SMALL_DUAL, layers=6, image_size=128, patch_size=16),
    "base": ClipPreset(),
    "large": ClipPreset(width=1024, heads=16, layers=24, patch_size=14, text_width=768, text_heads=12),
}


class Clip(PixelDualEncoder):
    preset: ClipPreset
    own_vision_design = VisionDesign(**LAYERS, preprocessing=PIXELS, patch_bias=False, first_norm=True)

    def own_text_design(self) -> TextDesign:
        positions = self.preset.max_tokens
        return TextDesign(
            **LAYERS, vocabulary=self.tokenizer.size, positions=positions, segments=0, pooling="last"
        )

    def build(self) -> Projections:
        self.build_vision_tower()
        shared = self.design.embedding_width or self.preset.text_width
        return ContrastHead(self.preset.text_width, self.preset.width, shared)

    def build_vision_tower(self) -> None:
        preset, design, pixels = self.preset, self.vision_design, self.vision_design.preprocessing
        self.patch_stack: nn.Module
        if design.library:
            self.patch_stack = LibraryVision(design.library, preset.width, preset.dropout > 0, pixels)
            return
        shape = design.shape(preset.width, preset.heads, preset.dropout)
        self.patch_embedder = PatchEmbedder(
            preset.width, preset.patch_size, preset.grid, pixels.mean, pixels.std, design.patch_bias
        )
        self.patch_norm = shape.layer_norm() if design.first_norm else nn.Identity()
        self.patch_stack = Stack(shape, preset.layers)

    def encode_pictures(self, visual: Visual) -> Stream:
        if self.vision_design.library:
            return one_each(self.patch_stack(visual["patches"], self.dtype))
        patches = self.patch_embedder(visual)
        patches = patches.with_values(self.patch_norm(patches.values))
        return one_each(self.patch_stack(patches, keep=patches.layout.firsts))


SYSTEM = Clip
