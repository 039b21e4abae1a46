"""VL-BERT (Su et al., 2020): every token has a word and a picture. A word's picture is the whole image."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, join, on_device_of, take
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder
from vltk.nn.layers import Dropout, Shape
from vltk.nn.perturbation import perturbed
from vltk.nn.places import sines
from vltk.systems.one_stream.base import MANY_MASKS, BertPreset, RegionBert, blanked, sizes, with_mask_vector

REGION, MASKED_REGION, END = range(3)  # the words that regions have, and the token after them
REGION_SEGMENT = 2


@dataclass(frozen=True)
class VlBertPreset(BertPreset):
    max_tokens: int = 64
    epochs: int = 10
    learning_rate: float = 2.56e-5
    weight_decay: float = 1e-4
    clip_norm: float = 10.0
    box_frequencies: int = 256
    box_code: str = "none"
    global_region: bool = True
    pooler: str = "first"
    matching_weight: float = 0.0
    region_distribution_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.global_region, "VL-BERT's words see the image as its global_region")


def box_waves(boxes: Tensor, frequencies: int) -> Tensor:
    """For each box's centre and sides, in hundredths: so many sines, and as many cosines."""
    corner, opposite = boxes.float().chunk(2, 1)
    return sines(100 * torch.cat([(corner + opposite) / 2, opposite - corner], 1), 8 * frequencies, 1000)


class VlBert(RegionBert):
    preset: VlBertPreset
    segments = 3

    @property
    def merge(self) -> Literal["raw"]:
        return "raw"

    def build_embedder(self, shape: Shape, width: int) -> RegionEmbedder:
        self.masked_feature, self.region_words = nn.Embedding(1, width), nn.Embedding(3, shape.width)
        self.picture_dropout = Dropout(shape.dropout)
        # With no gain at first, a pretrained BERT starts out undisturbed.
        self.word_picture_norm, self.region_picture_norm = shape.layer_norm(), shape.layer_norm()
        for norm in (self.word_picture_norm, self.region_picture_norm):
            nn.init.zeros_(norm.weight)
        return super().build_embedder(shape, 8 * self.preset.box_frequencies + width)

    def encode_text(self, text: Stream) -> Stream:
        """Not yet normalised, since the image is still to be added."""
        embedder, layout = self.text_embedder, text.layout
        words = perturbed("text", embedder.words(text.values), layout)
        return text.with_values(words + embedder.positions(on_device_of(words, layout.places)))

    def encode_regions(self, visual: Visual) -> Stream:
        features, boxes = self.regions(with_mask_vector(visual, self.masked_feature.weight))
        waves = box_waves(boxes.values, self.preset.box_frequencies).to(features.values.dtype)
        both = self.picture_dropout(torch.cat([waves, features.values], 1))
        pictures = self.region_embedder.project(features.with_values(both), boxes).values.relu()
        masked = self.each_region(blanked(visual["features"]), visual["features"].layout, of_global=False)
        return features.with_values(pictures).with_marks(masked=masked)

    def embed(self, texts: Stream, images: Stream) -> Stream:
        """A word that names a region has that region's picture."""
        shown = images.layout.firsts[texts.layout.owners]
        naming, named = self.mentions(texts, images)
        shown[naming] = named
        return self.embed_showing(texts, images, take(self.word_picture_norm(images.values), shown))

    def embed_showing(self, texts: Stream, images: Stream, word_pictures: Tensor) -> Stream:
        words = texts.with_values(texts.values + word_pictures)
        regions = self._regions(images, self.positions_after(texts.layout, images.layout))
        ends = Layout(np.ones(len(texts.layout)))
        end = self.region_words.weight[END] + self.positions_after(texts.layout, ends, steps=1)
        return join(regions, self._in_region_segment(Stream(end, ends)), self.alone(words, is_text=True))

    def alone(self, encoded: Stream, is_text: bool) -> Stream:
        if not is_text:
            return self._regions(encoded, self.text_embedder.positions.weight[0])
        embedder = self.text_embedder
        return encoded.with_values(embedder.finish(encoded.values, embedder.segments_of(encoded)))

    def _regions(self, images: Stream, positions: Tensor) -> Stream:
        words = self.region_words(on_device_of(positions, np.where(blanked(images), MASKED_REGION, REGION)))
        return self._in_region_segment(
            images.with_values(words + self.region_picture_norm(images.values) + positions)
        )

    def _in_region_segment(self, tokens: Stream) -> Stream:
        segments = torch.full((len(tokens.values),), REGION_SEGMENT, device=tokens.values.device)
        return tokens.with_values(self.text_embedder.finish(tokens.values, segments))


PRESETS = sizes(VlBertPreset(), **MANY_MASKS, box_frequencies=8, region_distribution_weight=0.3)
SYSTEM = VlBert
