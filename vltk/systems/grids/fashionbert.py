"""FashionBERT (Gao et al., 2020): patches that a frozen CNN saw one by one, and losses that balance."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from vltk.batches.streams import Stream, on_device_of
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.errors import UsageError
from vltk.nn.encoders import Stack
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_presets import QUICK_MATCHING, RegionPreset, bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, Socket
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class FashionBertPreset(RegionPreset):
    layers: int = 12
    patches: int = 64  # the most in an image, for each has a position of its own
    max_tokens: int = 64
    box_code: str = "none"
    word_unit: str = "word"
    region_share: float = 0.1
    region_blank_share: float = 1.0
    feature_loss: str = "kl"
    adaptive: bool = True
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    region_feature_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_unset("FashionBERT numbers all of an image's patches", "most_regions")

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket()


SHORT_RUN: dict[str, Any] = QUICK_MATCHING | {"region_feature_weight": 0.1}
PRESETS = {
    "tiny": FashionBertPreset(**TINY | SHORT_RUN, layers=2),
    "small": FashionBertPreset(**SMALL | SHORT_RUN, layers=6),
    "base": FashionBertPreset(),
}


class FashionBert(OneStream):
    preset: FashionBertPreset

    def __init__(
        self, preset: FashionBertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, features = self.build_text_embedder(), data.widths["features"]
        self.standardise, self.region_embedder = preset.region_input(shape, features)
        self.patch_positions = nn.Embedding(preset.patches + preset.global_region, preset.width)
        self.stack = Stack(shape, preset.layers)
        self.build_heads(shape, self.text_design)

    def encode_regions(self, visual: Visual) -> Stream:
        if (most := visual["features"].layout.lengths.max()) > self.preset.patches:
            raise UsageError(
                f"An image has {most} patches, and this model has positions for {self.preset.patches}: "
                f"extract fewer, or pretrain with --set patches={most}."
            )
        embedder = self.region_embedder
        patches = embedder.project(visual["features"], visual["boxes"])
        positions = self.patch_positions(on_device_of(patches.values, patches.layout.positions))
        return patches.with_values(embedder.dropout(embedder.norm(patches.values + positions)))


SYSTEM = FashionBert
