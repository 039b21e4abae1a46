"""LXMERT (Tan and Bansal, 2019): a text stack and a region stack, joined by tied cross-attention."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.encoders import CoAttention, Stack
from vltk.nn.heads import Transform
from vltk.nn.layers import Shape
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_presets import QUICK_MATCHING, RegionPreset, bert_socket
from vltk.systems.presets import SMALL, TINY, Socket, off
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class LxmertPreset(RegionPreset):
    text_layers: int = 9
    region_layers: int = 5
    cross_layers: int = 5
    word_share: float = 0.15
    region_share: float = 0.15
    root_features: bool = False
    feature_dropout: float = 0.0
    swap_half: bool = True
    predict_mismatched: bool = True
    region_blank_share: float = off(0.8)
    region_replace_share: float = off(0.1)
    mask_unpredicted: bool = off(True)
    label_every_region: bool = off(True)
    feature_loss: str = off("smooth")
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    region_class_weight: float = 1.0
    region_attribute_weight: float = 1.0
    region_feature_weight: float = 1.0
    qa_weight: float = 1.0
    contrastive_weight: float = 0.0

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("text_stack", "text_layers")


# A short run's few thousand images are soon learned by heart, which the dropouts and the roots delay.
SHORT_RUN: dict[str, Any] = QUICK_MATCHING | {
    "batch_size": 128,
    "dropout": 0.1,
    "feature_dropout": 0.5,
    "root_features": True,
    "region_class_weight": 0.1,
    "region_attribute_weight": 0.1,
    "region_feature_weight": 0.1,
}
PRESETS = {
    "tiny": LxmertPreset(**TINY | SHORT_RUN, text_layers=2, region_layers=1, cross_layers=2),
    "small": LxmertPreset(**SMALL | SHORT_RUN, text_layers=4, region_layers=2, cross_layers=2),
    "base": LxmertPreset(),
}


class Lxmert(Fusion):
    preset: LxmertPreset

    def __init__(
        self, preset: LxmertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, features = self.build_text_embedder(pin_first_rows=True), data.widths["features"]
        self.standardise, self.region_embedder = preset.region_input(shape, features, "mean")
        self.text_stack = Stack(shape, preset.text_layers)
        self.region_stack = Stack(shape, preset.region_layers)
        self.fusion = CoAttention(shape, preset.cross_layers)
        self.build_heads(shape, self.text_design)

    def build_region_heads(self, shape: Shape, widths: dict[str, int]) -> tuple[nn.Module, nn.ModuleDict]:
        """Its checkpoints have the transform even with no head."""
        return Transform(shape), super().build_region_heads(shape, widths)[1]

    def encode_text(self, text: Stream) -> Stream:
        return text.with_values(self.text_stack(self.text_embedder(text)))

    def encode_regions(self, visual: Visual) -> Stream:
        regions = self.region_embedder(visual["features"], visual["boxes"])
        return regions.with_values(self.region_stack(regions))

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        return self.fusion(texts, images, word_rows, region_rows)


SYSTEM = Lxmert
