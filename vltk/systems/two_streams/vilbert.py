"""ViLBERT (Lu et al., 2019): BERT and a wider region stack, which read each other by untied co-attention."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.bridges import Bridges
from vltk.nn.encoders import Stack
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_presets import RegionPreset, bert_socket
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape
from vltk.systems.two_streams.laptop import SMALL_REGIONS, TINY_REGIONS


@dataclass(frozen=True)
class VilbertPreset(RegionPreset):
    """`width` and `heads` are the text's. The streams meet in the regions' width."""

    text_layers: int = 12
    cross_layers: int = 6  # each comes before one of the last text layers, and before a region layer
    region_width: int = 1024
    region_heads: int = 8
    region_widening: int = 1  # of its feed-forward networks
    max_tokens: int = 36
    batch_size: int = 512
    epochs: int = 10
    warmup: float = 0.1
    box_code: str = "box5"
    global_region: bool = True
    pooler: str = "twin"
    pooler_width: int = 1024
    predict_mismatched: bool = True
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    region_distribution_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("region_width", "region_heads")
        self.require(self.cross_layers <= self.text_layers, "cross_layers must be at most text_layers")

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("text_stack", "text_layers")

    def controlled_settings(self) -> dict[str, Any]:
        alike = {"region_width": self.width, "region_heads": self.heads, "region_widening": 4}
        return super().controlled_settings() | alike


SIZES: dict[str, dict[str, Any]] = {
    "tiny": TINY_REGIONS
    | {"text_layers": 3, "cross_layers": 2, "region_width": 192, "region_heads": 3, "pooler_width": 192},
    "small": SMALL_REGIONS
    | {"text_layers": 6, "cross_layers": 3, "region_width": 320, "region_heads": 5, "pooler_width": 320},
    "base": {},
}
PRESETS = {size: VilbertPreset(**settings) for size, settings in SIZES.items()}


class Vilbert(Fusion):
    preset: VilbertPreset

    def __init__(
        self, preset: VilbertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, features = self.build_text_embedder(), data.widths["features"]
        width = preset.region_width
        regions = replace(
            shape, width=width, heads=preset.region_heads, widened=preset.region_widening * width
        )
        self.standardise, self.region_embedder = preset.region_input(regions, features)
        self.text_stack = Stack(shape, preset.text_layers)
        self.region_stack = Stack(regions, preset.cross_layers)
        self.fusion = Bridges(shape, regions, preset.cross_layers)
        self.build_heads(shape, self.text_design, regions)

    def embed_text(self, text: Stream) -> Stream:
        return self.text_embedder(text)

    def encode_text(self, text: Stream) -> Stream:
        words = self.embed_text(text)
        return words.with_values(self.text_stack.partway(words, slice(-self.preset.cross_layers)))

    def encode_regions(self, visual: Visual) -> Stream:
        return self.region_embedder(visual["features"], visual["boxes"])

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        return self.fusion([texts, images], [word_rows, region_rows], [self.text_stack, self.region_stack])


SYSTEM = Vilbert
