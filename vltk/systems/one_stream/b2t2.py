"""B2T2 (Alberti et al., 2019): no region is a token. Each is added to the words that name it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream, on_device_of, take
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder
from vltk.nn.layers import Shape
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes

BINS = 56  # of a box's coordinates
CARRIER = 1  # the position of the token that the whole image is added to


@dataclass(frozen=True)
class B2t2Preset(BertPreset):
    width: int = 1024
    heads: int = 16
    layers: int = 24
    max_tokens: int = 64
    learning_rate: float = 2e-5
    box_code: str = "none"
    global_region: bool = True
    predict_mismatched: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.global_region, "B2T2 sees the whole image as its global_region")


class B2t2(RegionBert):
    @property
    def merge(self) -> Literal["raw"]:
        return "raw"

    def build_embedder(self, shape: Shape, width: int) -> RegionEmbedder:
        self.corners = nn.Embedding(2 * BINS, -(-width // 4))  # for x, and then for y
        return super().build_embedder(shape, width)

    def encode_regions(self, visual: Visual) -> Stream:
        features, boxes = self.regions(visual)
        bins = (BINS * boxes.values.float()).long().clamp(0, BINS - 1)
        bins[:, 1::2] += BINS
        placed = features.values + self.corners(bins).flatten(1)[:, : features.values.shape[1]]
        projected = self.region_embedder.project(features.with_values(placed), boxes)
        return projected.with_values(projected.values.tanh())

    def embed(self, texts: Stream, images: Stream) -> Stream:
        carriers = np.flatnonzero(texts.layout.positions == CARRIER)
        words, regions = self.mentions(texts, images)
        shown = take(images.values, np.append(images.layout.firsts[texts.layout.owners[carriers]], regions))
        return texts.with_values(
            texts.values.index_add(0, on_device_of(shown, np.append(carriers, words)), shown)
        )

    def writer(self) -> None:
        """The first word would be written before the image is seen."""

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        """A region has no state. In its place is its vector times the state of the image's carrier."""
        carriers = CARRIER + texts.layout.firsts[images.layout.owners[region_rows]]
        states = self.stack(self.embed(texts, images), keep=np.concatenate([word_rows, carriers]))
        words, carried = torch.split(states, [len(word_rows), len(carriers)])
        return [words, carried * take(images.values, region_rows)]


PRESETS = sizes(B2t2Preset())
SYSTEM = B2t2
