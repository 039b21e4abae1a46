"""Systems that put a fusion encoder on a text tower and a vision transformer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from vltk.batches.streams import Stream
from vltk.batches.visuals import Visual
from vltk.features.pixels import fit
from vltk.nn.embedders import PatchEmbedder
from vltk.nn.encoders import Stack
from vltk.nn.layers import Shape
from vltk.systems.designs import TextDesign, VisionDesign
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.presets import PixelPreset, Socket, same_names


@dataclass(frozen=True)
class TowersPreset(FusionPreset, PixelPreset):
    """`width` and `heads` are the fusion encoder's."""

    text_width: int = 768
    text_heads: int = 12
    text_layers: int = 12
    patch_width: int = 768
    patch_heads: int = 12
    patch_layers: int = 12
    fusion_layers: int = 6
    patch_size: int = 16
    mlm_weight: float = 1.0
    matching_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("text_width", "text_heads")
        self.require_multiple("patch_width", "patch_heads")

    @property
    def sockets(self) -> dict[str, Socket]:
        text, patches = (
            {size: f"{side}_{size}" for size in ("width", "heads", "layers")} for side in ("text", "patch")
        )
        return {
            "text_tower": Socket(
                {"embedder": "text_embedder", "stack": "text_stack"}, text | same_names("tokenizer")
            ),
            "vision_tower": Socket(
                {"embedder": "patch_embedder", "first_norm": "patch_norm", "stack": "patch_stack"},
                patches | same_names("image_size", "patch_size"),
            ),
        }


def tower_sizes(width: int, heads: int, layers: int) -> dict[str, Any]:
    sizes = {"width": width, "heads": heads, "layers": layers}
    return {f"{side}_{name}": size for side in ("text", "patch") for name, size in sizes.items()}


class TwoTowers(Fusion):
    preset: TowersPreset
    masked_stream = "patches"

    def build_towers(self, own_text: TextDesign, own_vision: VisionDesign) -> tuple[Shape, Shape]:
        """The designs are those of a tower that is not a pretrained one. Returns each tower's shape."""
        preset, vision = self.preset, self.design.vision or own_vision
        pixels = vision.preprocessing.with_short_side(preset.image_size)
        self.text_design = replace(self.design.text or own_text, tied=False)  # its heads are not the tower's
        self.vision_design = replace(vision, preprocessing=pixels)
        text = self.text_design.shape(preset.text_width, preset.text_heads, preset.dropout)
        patches = vision.shape(preset.patch_width, preset.patch_heads, 0)
        self.text_embedder = self.text_design.embedder(text)
        self.text_stack = Stack(text, preset.text_layers)
        self.patch_embedder = PatchEmbedder(
            patches.width, preset.patch_size, preset.grid, pixels.mean, pixels.std, vision.patch_bias
        )
        self.patch_norm = patches.layer_norm() if vision.first_norm else nn.Identity()
        self.patch_stack = Stack(patches, preset.patch_layers)
        return text, patches

    @property
    def decoded_size(self) -> int:
        return self.vision_design.preprocessing.short_side

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        return fit(pixels, self.vision_design.preprocessing).numpy()

    def look(self, visual: Visual) -> Visual:
        return {name: visual[name] for name in ("patches", "cells")}

    def embed_patches(self, visual: Visual, mask_token: Tensor | None = None) -> Stream:
        patches = self.patch_embedder(visual, mask_token)
        return patches.with_values(self.patch_norm(patches.values))
