"""InterBERT (Lin et al., 2020): words and regions meet first, and then each goes on alone."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from vltk.batches.streams import Stream, join, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.encoders import UNREAD, Stack
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_presets import RegionPreset, bert_socket
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape
from vltk.systems.two_streams.laptop import SMALL_REGIONS, TINY_REGIONS


@dataclass(frozen=True)
class InterbertPreset(RegionPreset):
    layers: int = 12  # the joint ones, and then the text's own
    separate_layers: int = 6  # of each side
    region_heads: int = 8
    max_tokens: int = 36
    epochs: int = 15
    box_code: str = "box5"
    global_region: bool = True
    pooler: str = "twin"
    word_unit: str = "span"
    word_share: float = 0.2  # a tenth of the words begin a span of one to three
    region_share: float = 0.1
    region_blank_share: float = 1.0
    overlap_share: float = 0.4
    negatives: str = "similar"
    predict_mismatched: bool = True
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    region_distribution_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple("width", "region_heads")
        self.require(self.separate_layers < self.layers, "separate_layers must be fewer than layers")

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket()


PRESETS = {
    "tiny": InterbertPreset(**TINY_REGIONS, layers=3, separate_layers=1, region_heads=2),
    "small": InterbertPreset(**SMALL_REGIONS, layers=6, separate_layers=2, region_heads=4),
    "base": InterbertPreset(),
}


class Interbert(Fusion):
    preset: InterbertPreset

    def __init__(
        self, preset: InterbertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, features = self.build_text_embedder(), data.widths["features"]
        self.standardise, self.region_embedder = preset.region_input(shape, features)
        self.stack = Stack(shape, preset.layers)
        self.region_stack = Stack(replace(shape, heads=preset.region_heads), preset.separate_layers)
        self.joint, self.separate = slice(-preset.separate_layers), slice(-preset.separate_layers, None)
        self.build_heads(shape, self.text_design)

    def encode_text(self, text: Stream) -> Stream:
        return self.text_embedder(text)

    def encode_regions(self, visual: Visual) -> Stream:
        return self.region_embedder(visual["features"], visual["boxes"])

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        joined = join(images, texts)
        states = self.stack.partway(joined, self.joint)
        words = texts.with_values(take(states, joined.layout.tails(texts.layout.lengths)))
        regions = images.with_values(take(states, joined.layout.heads(images.layout.lengths)))
        return [
            self.stack.partway(words, self.separate, word_rows),
            regions.values[:0] if region_rows is UNREAD else self.region_stack(regions, region_rows),
        ]

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        alone = encoded.with_values(self.stack.partway(encoded, self.joint))
        states = self.stack.partway(alone, self.separate) if is_text else self.region_stack(alone)
        return alone.with_values(states).mean()


SYSTEM = Interbert
