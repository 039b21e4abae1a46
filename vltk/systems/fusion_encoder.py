"""A system in which words and pictures meet: its heads, and how it encodes and scores a pair."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream
from vltk.batches.visuals import Visual
from vltk.nn.embedders import Standardiser, TextEmbedder
from vltk.nn.encoders import UNREAD
from vltk.nn.heads import ContrastHead, MatchHead, Transform, WordHead
from vltk.nn.layers import Linear, Shape
from vltk.systems.designs import POSITIONS, TextDesign
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.system import Fused, System, every_pair

# The stream that each loss on regions predicts.
REGION_TARGETS = {
    "region_class": "classes",
    "region_distribution": "classes",
    "region_attribute": "attributes",
    "region_feature": "features",
}


class FusionEncoder(System):
    preset: FusionPreset
    text_design: TextDesign
    text_embedder: TextEmbedder
    standardise: Standardiser
    answer_rows = ("answer_head.1.",)
    masked_stream = "features"
    region_targets: Mapping[str, str] = REGION_TARGETS
    match_classes = 2  # of which 1 is a match

    def build_text_embedder(self, pin_first_rows: bool = False) -> Shape:
        """A text tower's, or else BERT's. Returns the shape of the layers that read it."""
        preset = self.preset
        self.text_design = self.design.text or TextDesign(vocabulary=self.tokenizer.size, positions=POSITIONS)
        shape = self.text_design.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = self.text_design.embedder(shape, pin_first_rows)
        return shape

    def build_heads(self, shape: Shape, text: TextDesign, region_shape: Shape | None = None) -> None:
        preset, region_shape = self.preset, region_shape or shape
        self.text_width, self.region_width = shape.width, region_shape.width
        self.image_width = region_shape.width
        self.word_head = WordHead(shape, text.vocabulary, text.tied)
        self.match_head = MatchHead(
            shape.width,
            region_shape.width,
            preset.pooler,
            preset.pooler_width,
            self.match_classes,
            classifies=preset.matching_weight > 0,
        )
        self.pooled_width = self.match_head.width
        widths = {
            name: width
            for name, stream in self.region_targets.items()
            if self.weight(name) and (width := self.target_widths.get(stream))
        }
        self.region_transform, self.region_heads = self.build_region_heads(region_shape, widths)
        is_unequal = preset.alignment_weight and region_shape.width != shape.width
        self.to_word_width = Linear(region_shape.width, shape.width) if is_unequal else nn.Identity()
        self.answer_head = None
        if self.data.answers and preset.qa_weight:
            pooled = replace(shape, width=self.pooled_width)
            self.answer_head = nn.Sequential(
                Transform(pooled, widening=2), Linear(2 * pooled.width, len(self.data.answers))
            )
        self.contrast_head = None
        if preset.contrastive_weight:
            self.contrast_head = ContrastHead(shape.width, region_shape.width, shape.width)
        self.has_vectors = self.contrast_head is not None
        self.needs_spare_images = self.needs_spare_images or preset.region_replace_share > 0
        self.mines_negatives = "hard" in preset.negatives
        scorers = {"matching logit": preset.matching_weight, "contrastive logit": preset.contrastive_weight}
        self.ranks_by = " + ".join(name for name, weight in scorers.items() if weight) or None

    def build_region_heads(self, shape: Shape, widths: dict[str, int]) -> tuple[nn.Module, nn.ModuleDict]:
        """What the heads share, and a head for each loss."""
        heads = nn.ModuleDict({name: Linear(shape.width, width) for name, width in widths.items()})
        return Transform(shape) if widths else nn.Identity(), heads

    @property
    def target_widths(self) -> dict[str, int]:
        """Of the streams that `look` gives."""
        return self.data.widths

    @property
    def objectives(self) -> list[str]:
        headless = {*self.region_targets} - {*self.region_heads} | (set() if self.answer_head else {"qa"})
        return [name for name in super().objectives if name not in headless]

    def look(self, visual: Visual) -> Visual:
        """The streams that are masked and predicted, with a row for each region."""
        features = visual["features"]
        standard = self.standardise(features.values, self.word_head.transform.dense.weight.dtype)
        return visual | {"features": features.with_values(standard)}

    def encode_regions(self, visual: Visual) -> Stream:
        """`visual` comes from `look`. A region that was blanked has the mark `masked`."""
        raise NotImplementedError

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        """The final states of these rows of the texts and of the images."""
        raise NotImplementedError

    def encode_images(self, visual: Visual) -> Stream:
        return self.encode_regions(self.look(visual))

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        pairs, leading = len(texts.layout), len(images.layout) * self.match_head.reads_images
        word_rows = np.concatenate([self.pooled_rows(texts), word_rows])
        if leading:
            region_rows = np.concatenate([images.layout.firsts, region_rows])
        words, regions = self.meet(texts, images, word_rows, region_rows)
        return Fused(self.match_head.pool(words[:pairs], regions[:leading]), words[pairs:], regions[leading:])

    def pooled_rows(self, texts: Stream) -> np.ndarray:
        """The row of each encoded text whose final state stands for its pair."""
        return texts.layout.firsts

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        """A vector for each sequence of one side, made without the other."""
        return encoded.mean()

    def text_vectors(self, texts: Stream) -> Tensor:
        assert self.contrast_head
        return self.contrast_head.text_vectors(self.summary(texts, is_text=True))

    def image_vectors(self, images: Stream) -> Tensor:
        assert self.contrast_head
        return self.contrast_head.image_vectors(self.summary(images, is_text=False))

    def match_scores(self, texts: Stream, images: Stream) -> Tensor:
        if not self.preset.matching_weight:
            return texts.values.new_zeros(len(texts.layout), dtype=torch.float32)
        return self.match_head.log_odds(self.fuse(texts, images).pooled)

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        scores = self.match_scores(texts, images)
        if self.contrast_head:
            return scores + torch.linalg.vecdot(self.text_vectors(texts), self.image_vectors(images))
        return scores

    def similarity(self, texts: Stream, images: Stream) -> Tensor:
        scores = every_pair(self.match_scores, texts, images)
        return (
            scores + self.text_vectors(texts) @ self.image_vectors(images).T if self.has_vectors else scores
        )
