"""ALIGN (Jia et al., 2021): BERT is projected into the space of an EfficientNet's pooled map."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, one_each
from vltk.batches.visuals import Visual
from vltk.nn.heads import Projections
from vltk.nn.layers import Linear
from vltk.objectives.contrasts import smoothed_contrast
from vltk.objectives.losses import Loss
from vltk.systems.dual.base import SMALL_DUAL, TINY_DUAL
from vltk.systems.dual.pixels import ConvolutionalPreset, PixelDualEncoder


@dataclass(frozen=True)
class AlignPreset(ConvolutionalPreset):
    """The network decides the image's width, so `width` sets only the scale of the first weights."""

    width: int = 1024
    heads: int = 16
    network: str = "efficientnet_l2"
    image_size: int = 289
    patch_size: int = 17
    text_width: int = 1024
    text_heads: int = 16
    text_layers: int = 24
    max_tokens: int = 64
    epochs: int = 12
    weight_decay: float = 1e-5
    temperature: float = 1.0  # at the start
    smoothing_share: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature > 0, "temperature must be above 0")


# A short run would spend itself on lowering a temperature of 1.
SHORT: dict[str, Any] = {"temperature": 0.07, "patch_size": 16}
PRESETS = {
    "tiny": AlignPreset(**TINY_DUAL, **SHORT, network="plain16", image_size=64),
    "small": AlignPreset(**SMALL_DUAL, **SHORT, network="efficientnet_b0", image_size=128),
    "base": AlignPreset(),
}


class Align(PixelDualEncoder):
    preset: AlignPreset

    def build(self) -> Projections:
        self.convolutions = self.convolutions_or_tower(self.preset.network)
        width = self.convolutions.width
        return Projections(
            Linear(self.preset.text_width, width), nn.Identity(), width, self.preset.temperature
        )

    def contrast(self, texts: Tensor, images: Tensor, batch: Batch) -> Loss:
        return smoothed_contrast(texts, images, batch, self.preset.smoothing_share)

    def encode_pictures(self, visual: Visual) -> Stream:
        return one_each(self.convolutions(visual, self.dtype).mean())


SYSTEM = Align
