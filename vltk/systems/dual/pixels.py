"""Dual encoders that read a square of pixels, with a transformer or with convolutions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vltk.batches.visuals import resize
from vltk.features.pixels import fit
from vltk.nn.convolutions import IMAGENET, Convolutions
from vltk.systems.designs import VisionDesign
from vltk.systems.dual.base import DualEncoder, DualPreset
from vltk.systems.presets import PixelPreset, Socket, same_names

TOWER_RATE = 2e-5


@dataclass(frozen=True)
class PixelDualPreset(DualPreset, PixelPreset):
    pass


@dataclass(frozen=True)
class ConvolutionalPreset(PixelDualPreset):
    """Patches only carry the pixels, so any `patch_size` that divides `image_size` gives the same."""

    network: str = "resnet50"  # see `Convolutions`; a `vision_tower` takes its place

    @property
    def sockets(self) -> dict[str, Socket]:
        sizes = same_names("image_size", "patch_size")
        return super().sockets | {
            "vision_tower": Socket({"stack": "convolutions"}, sizes, takes_any=True, rate=TOWER_RATE)
        }


class PixelDualEncoder(DualEncoder):
    preset: PixelDualPreset
    own_vision_design = VisionDesign(preprocessing=IMAGENET)

    @cached_property
    def vision_design(self) -> VisionDesign:
        design = self.design.vision or self.own_vision_design
        return replace(design, preprocessing=design.preprocessing.with_short_side(self.preset.image_size))

    def convolutions_or_tower(self, network: str) -> Convolutions:
        tower = self.design.vision
        return Convolutions(tower.library if tower else network, self.vision_design.preprocessing)

    @property
    def decoded_size(self) -> int:
        return self.vision_design.preprocessing.short_side

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        if not self.design.crops_first:
            return fit(pixels, self.vision_design.preprocessing).numpy()
        side, size = min(pixels.shape[:2]), self.preset.image_size
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        return resize(pixels[top : top + side, left : left + side], size, size)
