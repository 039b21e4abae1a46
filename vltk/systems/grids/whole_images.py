"""One-stream systems that see an image whole, in its own proportions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.nn.convolutions import IMAGENET, Convolutions
from vltk.nn.encoders import Stack
from vltk.nn.layers import Linear
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_presets import QUICK_MATCHING, FusionPreset, bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, PixelPreset, Socket
from vltk.systems.system import DataShape

LONGEST_OVER_SHORTEST = 1333 / 800


def fit_whole(pixels: np.ndarray, size: int, step: int) -> np.ndarray:
    """The short side at `size`, less if the image is very long, and both sides in whole steps."""
    sides = np.array(pixels.shape[:2])
    scale = min(size / sides.min(), int(LONGEST_OVER_SHORTEST * size) / sides.max())
    height, width = np.maximum((sides * scale + 0.5).astype(int) // step, 1) * step
    return resize(pixels, width, height)


@dataclass(frozen=True)
class CellPreset(FusionPreset, PixelPreset):
    layers: int = 12
    network: str = "resnet50"  # see `Convolutions`; a `vision_tower` takes its place
    pooling: int = 2  # the side of the squares of the network's map that become one cell
    image_size: int = 800
    max_tokens: int = 40
    epochs: int = 40
    mlm_weight: float = 1.0
    matching_weight: float = 1.0

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket() | {"vision_tower": Socket({"stack": "convolutions"}, {}, takes_any=True)}


TINY_CELLS: dict[str, Any] = TINY | QUICK_MATCHING | {"layers": 2, "network": "plain8", "image_size": 64}
SMALL_CELLS: dict[str, Any] = SMALL | QUICK_MATCHING | {"layers": 6, "network": "plain16", "image_size": 160}


class OnCells(OneStream):
    """A convolutional network, trained with the rest, turns the image into a grid of cells."""

    preset: CellPreset
    targets_depend_on_cells = False

    def __init__(
        self, preset: CellPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.shape, tower = self.build_text_embedder(), design.vision
        self.convolutions = Convolutions(
            tower.library if tower else preset.network,
            tower.preprocessing if tower else IMAGENET,
            preset.pooling,
            skippable=not self.targets_depend_on_cells,
        )
        self.project = Linear(self.convolutions.width, preset.width)
        self.stack = Stack(self.shape, preset.layers)
        self.build_heads(self.shape, self.text_design)

    @property
    def decoded_size(self) -> int:
        return self.preset.image_size

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        return fit_whole(pixels, self.preset.image_size, self.preset.patch_size)

    def region_boxes(self, visual: Visual) -> Stream:
        return self.convolutions.boxes(visual) if "cells" in visual else visual["boxes"]

    def look(self, visual: Visual) -> Visual:
        cells = self.convolutions(visual, self.project.weight.dtype)
        return {
            "features": cells.with_values(self.project(cells.values)),
            "boxes": self.convolutions.boxes(visual),
        }
