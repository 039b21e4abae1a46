"""BriVL (Huo et al., 2021; Fei et al., 2022): each side is contrasted with a queue of the other's keys."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, on_device_of, one_each
from vltk.batches.visuals import Visual
from vltk.features.cells import cell_boxes
from vltk.features.interface import Size
from vltk.nn.encoders import Stack
from vltk.nn.heads import Projections
from vltk.nn.layers import Linear, Shape
from vltk.systems.dual.base import SMALL_DUAL, TINY_DUAL
from vltk.systems.dual.pixels import ConvolutionalPreset, PixelDualEncoder


@dataclass(frozen=True)
class BrivlPreset(ConvolutionalPreset):
    """`width` is the shared space's. `heads` and `layers` are of the stack on top of each backbone."""

    width: int = 2048
    heads: int = 4
    layers: int = 4
    network: str = "efficientnet_b5"
    image_size: int = 380
    patch_size: int = 20
    boxes_across: int = 6
    max_tokens: int = 80
    epochs: int = 15
    queue: int = 9600
    momentum: float = 0.99


# A queue's keys must not go stale, so the weights move more slowly than in other systems of these sizes.
SHORT: dict[str, Any] = {"learning_rate": 1e-3, "patch_size": 16, "layers": 1, "boxes_across": 3}
PRESETS = {
    "tiny": BrivlPreset(**TINY_DUAL | SHORT, network="plain16", image_size=64, queue=256),
    "small": BrivlPreset(**SMALL_DUAL | SHORT, network="resnet18", image_size=128, queue=1024),
    "base": BrivlPreset(),
}


class Brivl(PixelDualEncoder):
    preset: BrivlPreset

    def build(self) -> Projections:
        preset = self.preset
        self.convolutions = self.convolutions_or_tower(preset.network)
        widths = preset.text_width, self.convolutions.width
        preset.require(
            not any(width % preset.heads for width in widths),
            f"heads must divide both backbones' widths, {widths}",
        )
        self.word_stack, self.box_stack = (
            Stack(Shape(width, preset.heads, preset.dropout, eps=1e-5), preset.layers) for width in widths
        )
        text, vision = (
            nn.Sequential(Linear(width, preset.width), nn.ReLU(), Linear(preset.width, preset.width))
            for width in widths
        )
        return Projections(text, vision, preset.width, learned=False)

    def encode_text(self, text: Stream) -> Stream:
        return self._pool(self.word_stack, self.word_states(text), text.layout)

    def encode_pictures(self, visual: Visual) -> Stream:
        cells = self.convolutions(visual, self.dtype)
        shares = box_shares(self.convolutions.grids(visual)[0], self.preset.boxes_across)
        maps = cells.values.float().unflatten(0, (len(cells.layout), -1))  # the images have one size
        boxes = on_device_of(maps, shares) @ maps  # [images, boxes, width]
        return self._pool(self.box_stack, boxes.flatten(0, 1), Layout([len(shares)] * len(boxes)))

    def _pool(self, stack: Stack, states: Tensor, layout: Layout) -> Stream:
        units = F.normalize(states.float()).to(self.dtype)
        return one_each(Stream(stack(Stream(units, layout)), layout).mean())


def box_shares(cells: Size, across: int) -> np.ndarray:
    """[1 + across * across, cells]: how much of the whole image, then of each box of a grid, each cell is."""
    boxes = np.concatenate([cell_boxes((1, 1)), cell_boxes((across, across))])[:, None]
    parts = cell_boxes(cells)
    sides = np.minimum(boxes, parts)[..., 2:] - np.maximum(boxes, parts)[..., :2]
    areas = sides.clip(0).prod(2)
    return areas / areas.sum(1, keepdims=True)


SYSTEM = Brivl
