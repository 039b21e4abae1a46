"""What the systems share that put words and stored regions through one BERT."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor

from vltk.batches.streams import OPEN, Layout, Stream, on_device_of
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder, Standardiser, with_global_region
from vltk.nn.encoders import Stack
from vltk.nn.layers import Shape
from vltk.systems.designs import OWN, POSITIONS, Design, TextDesign
from vltk.systems.fusion_presets import QUICK_MATCHING, RegionPreset, bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, Socket
from vltk.systems.system import DataShape

# Where only masked words tie the text to the image, a short run needs more of them.
MANY_MASKS: dict[str, Any] = {"word_share": 0.4}


@dataclass(frozen=True)
class BertPreset(RegionPreset):
    layers: int = 12
    mlm_weight: float = 1.0
    matching_weight: float = 1.0

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket()


Published = TypeVar("Published", bound=BertPreset)


def sizes(base: Published, **own: Any) -> dict[str, Published]:
    """The published preset, and those for a laptop, which also take the system's `own` changes."""
    short: dict[str, Any] = {"warmup": 0.05, "clip_norm": 1.0}
    short |= (QUICK_MATCHING if base.matching_weight else {}) | own
    return {
        "tiny": replace(base, **TINY | short, layers=3),
        "small": replace(base, **SMALL | short, layers=6),
        "base": base,
    }


class RegionBert(OneStream):
    """As it stands, a region is the normalised sum of its feature's and its box's projections."""

    preset: BertPreset
    segments = 2

    def __init__(
        self, preset: BertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        text = design.text or TextDesign(vocabulary=tokenizer.size, positions=POSITIONS, segments=1)
        self.text_design = text = replace(text, segments=max(text.segments, self.segments))
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = text.embedder(shape)
        self.standardise = Standardiser(data.widths["features"], preset.root_features)
        self.region_embedder = self.build_embedder(shape, data.widths["features"])
        self.stack = Stack(shape, preset.layers)
        self.build_heads(shape, text)

    @property
    def merge(self) -> Literal["sum", "normed", "raw"]:
        return "sum"

    def build_embedder(self, shape: Shape, width: int) -> RegionEmbedder:
        """And whatever else the system embeds regions with. `width` is the features'."""
        return RegionEmbedder(shape, width, self.preset.feature_dropout, self.merge, self.preset.box_code)

    def encode_regions(self, visual: Visual) -> Stream:
        return self.region_embedder(*self.regions(visual))

    def regions(self, visual: Visual) -> tuple[Stream, Stream]:
        """Features and boxes, after the global region's if there is one."""
        features, boxes = visual["features"], visual["boxes"].values
        if self.preset.global_region:
            features, boxes = with_global_region(features, boxes)
        return features, features.with_values(boxes)

    def each_region(self, notes: np.ndarray, layout: Layout, of_global: int) -> np.ndarray:
        """Notes on the stored regions of `layout`, as notes on the rows of `regions`."""
        return np.insert(notes, layout.firsts, of_global) if self.preset.global_region else notes

    def mentions(self, texts: Stream, images: Stream) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the words that name a region, and of those regions."""
        named = texts.layout.marks.get("mentions", np.empty(0, np.int64))
        words = np.flatnonzero(named >= 0)
        firsts = images.layout.firsts[texts.layout.owners[words]]
        return words, firsts + self.preset.global_region + named[words]

    def positions_after(self, texts: Layout, following: Layout, steps: np.ndarray | int = 0) -> Tensor:
        """Position vectors for the rows of `following`, each `steps` past the end of its text.

        They must not tell a causal text its own length, so there they start at a fixed place.
        """
        is_causal = np.maximum.reduceat(texts.spans, texts.firsts) != OPEN
        positions = np.where(is_causal, self.preset.max_tokens, texts.lengths)[following.owners] + steps
        table = self.text_embedder.positions
        return table(on_device_of(table.weight, positions.clip(max=table.num_embeddings - 1)))

    def segment(self, number: int) -> Tensor:
        assert self.text_embedder.segments
        return self.text_embedder.segments.weight[number]


def blanked(features: Stream) -> np.ndarray:
    return features.layout.marks.get("masked", np.zeros(len(features.values), bool))


def with_mask_vector(visual: Visual, vector: Tensor) -> Visual:
    """A learned vector stands for each feature that was blanked."""
    features = visual["features"]
    if "masked" not in features.layout.marks:
        return visual
    shown = on_device_of(vector, blanked(features))[:, None] * vector.to(features.values.dtype)
    return visual | {"features": features.with_values(features.values + shown)}
