"""VisualBERT (Li et al., 2019): regions have no geometry, only the places of words that name them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vltk.batches.streams import Stream, join, on_device_of
from vltk.batches.visuals import Visual
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes


@dataclass(frozen=True)
class VisualBertPreset(BertPreset):
    max_tokens: int = 64
    batch_size: int = 48
    epochs: int = 10
    learning_rate: float = 5e-5
    warmup: float = 0.1
    box_code: str = "none"
    predict_mismatched: bool = True


class VisualBert(RegionBert):
    """All regions have one visual segment and position, which are thus part of the projection's bias."""

    @property
    def merge(self) -> Literal["raw"]:
        return "raw"

    def encode_regions(self, visual: Visual) -> Stream:
        return self.region_embedder.project(*self.regions(visual))

    def embed(self, texts: Stream, images: Stream) -> Stream:
        words, regions = self.mentions(texts, images)
        if len(words):
            values = images.values.float()
            positions = self.text_embedder.positions(on_device_of(values, texts.layout.positions[words]))
            means = positions / on_device_of(values, np.bincount(regions)[regions, None])
            images = images.with_values(values.index_add(0, on_device_of(values, regions), means))
        return join(self.alone(images, is_text=False), texts)

    def alone(self, encoded: Stream, is_text: bool) -> Stream:
        embedder = self.text_embedder  # whose norm the regions share
        return encoded if is_text else encoded.with_values(embedder.dropout(embedder.norm(encoded.values)))


PRESETS = sizes(VisualBertPreset())
SYSTEM = VisualBert
