"""LXMERT (Tan and Bansal, 2019): a text stack and a region stack, joined by tied cross-attention."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import NO_ANSWER, Batch
from vltk.batches.streams import Stream, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder, Standardiser
from vltk.nn.encoders import UNREAD, CoAttention, Stack
from vltk.nn.heads import ContrastHead, MatchHead, Transform, WordHead
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss, classification, contrast, region_labels, regression
from vltk.objectives.masking import Masked, choose_words, mask_regions, mask_words
from vltk.objectives.pairs import Pairs, swap_half, true_and_false, true_pairs
from vltk.systems.designs import OWN, Design, TextDesign
from vltk.systems.presets import SMALL, TINY, Preset, Socket, same_names
from vltk.systems.system import DataShape, System

REGION_TARGETS = {"region_class": "classes", "region_attribute": "attributes", "region_feature": "features"}
PUBLISHED_REGION_SHARE = 0.15  # region losses are means over all regions, divided by this


@dataclass(frozen=True)
class LxmertPreset(Preset):
    text_layers: int = 9
    region_layers: int = 5
    cross_layers: int = 5
    word_share: float = 0.15
    region_share: float = 0.15
    root_features: bool = False
    feature_dropout: float = 0.0
    swap_half: bool = True  # if not, each image meets both its own caption and a wrong one
    predict_mismatched: bool = True  # whether words and regions are predicted in mismatched pairs too
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    region_class_weight: float = 1.0
    region_attribute_weight: float = 1.0
    region_feature_weight: float = 1.0
    qa_weight: float = 1.0
    contrastive_weight: float = 0.0

    @property
    def sockets(self) -> dict[str, Socket]:
        parts = {"embedder": "text_embedder", "stack": "text_stack", "word_head": "word_head"}
        settings = same_names("width", "heads", "tokenizer") | {"layers": "text_layers"}
        return {"text_tower": Socket(parts, settings)}


# A short run spends its few steps on matching, which the published weights let the other losses drown.
# Its few thousand images are soon learned by heart, which the dropouts and the roots delay.
SHORT_RUN: dict[str, Any] = {
    "batch_size": 128,
    "dropout": 0.1,
    "feature_dropout": 0.5,
    "root_features": True,
    "swap_half": False,
    "predict_mismatched": False,
    "matching_weight": 4.0,
    "region_class_weight": 0.1,
    "region_attribute_weight": 0.1,
    "region_feature_weight": 0.1,
}
PRESETS = {
    "tiny": LxmertPreset(**TINY | SHORT_RUN, text_layers=2, region_layers=1, cross_layers=2),
    "small": LxmertPreset(**SMALL | SHORT_RUN, text_layers=4, region_layers=2, cross_layers=2),
    "base": LxmertPreset(),
}


class Lxmert(System):
    preset: LxmertPreset
    needs_spare_images = True
    answer_rows = ("answer_head.1.",)

    def __init__(
        self, preset: LxmertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.text_design = text = design.text or TextDesign(vocabulary=tokenizer.size, positions=512)
        shape, width = text.shape(preset.width, preset.heads, preset.dropout), preset.width
        self.text_embedder = text.embedder(shape, pin_first_rows=True)
        self.standardise = Standardiser(data.widths["features"], preset.root_features)
        self.region_embedder = RegionEmbedder(shape, data.widths["features"], preset.feature_dropout)
        self.text_stack = Stack(shape, preset.text_layers)
        self.region_stack = Stack(shape, preset.region_layers)
        self.fusion = CoAttention(shape, preset.cross_layers)

        self.word_head = WordHead(shape, text.vocabulary, text.tied)
        self.match_head = MatchHead(shape)
        self.region_transform = Transform(shape)
        self.region_heads = nn.ModuleDict(
            {
                name: Linear(width, data.widths[stream])
                for name, stream in REGION_TARGETS.items()
                if stream in data.widths and self.weight(name)
            }
        )
        self.answer_head = None
        if data.answers and preset.qa_weight:
            self.answer_head = nn.Sequential(
                Transform(shape, widening=2), Linear(2 * width, len(data.answers))
            )
        self.contrast_head = ContrastHead(width, width, width) if preset.contrastive_weight else None
        scorers = {"matching logit": preset.matching_weight, "contrastive logit": preset.contrastive_weight}
        self.ranks_by = " + ".join(name for name, weight in scorers.items() if weight) or None

    @property
    def objectives(self) -> list[str]:
        headless = {*REGION_TARGETS} - {*self.region_heads} | (set() if self.answer_head else {"qa"})
        return [name for name in super().objectives if name not in headless]

    def forward(self, batch: Batch) -> dict[str, Loss]:
        return self.losses(batch, *self.corrupt(batch))

    def corrupt(self, batch: Batch) -> tuple[Masked, Masked, Pairs]:
        words = mask_words(batch, self.tokenizer, choose_words(batch, self.tokenizer, self.preset.word_share))
        spare = self._features(batch.spare).values
        regions = mask_regions(batch, self._features(batch.visual), spare, self.preset.region_share)
        pair = swap_half if self.training and self.preset.swap_half else true_and_false
        return words, regions, pair(batch) if self.wants(batch, "matching") else true_pairs(batch)

    def losses(self, batch: Batch, words: Masked, regions: Masked, pairs: Pairs) -> dict[str, Loss]:
        contrast_head = self.contrast_head if self.wants(batch, "contrastive") else None
        region_heads = {name: head for name, head in self.region_heads.items() if self.wants(batch, name)}
        # A caption is encoded once, however many images it meets, and not at all if it meets none.
        needed = np.union1d(pairs.texts, batch.places) if contrast_head else np.unique(pairs.texts)
        texts = self.encode_text(words.stream.select(needed))
        images = self._encode_regions(regions.stream.values, batch.visual["boxes"])
        text, vision = texts.select(needed.searchsorted(pairs.texts)), images.select(pairs.images)

        predicted = pairs.matched | (self.training and self.preset.predict_mismatched)
        word_rows, word_targets = words.targets(pairs.texts, predicted)
        region_rows = np.flatnonzero(predicted[vision.layout.owners]) if region_heads else UNREAD
        text_rows = np.concatenate([text.layout.firsts, word_rows])
        text_states, region_states = self.fusion(text, vision, text_rows, region_rows)
        first_states, word_states = text_states.split([len(pairs.texts), len(word_rows)])
        pooled = self.match_head.pool(first_states)

        losses = {}
        if self.wants(batch, "mlm"):
            losses["mlm"] = classification(
                self.word_head(word_states, self.text_embedder.words), word_targets
            )
        if self.wants(batch, "matching"):
            losses["matching"] = classification(self.match_head(pooled), pairs.matched)
        if region_heads:
            sources = images.layout.select(pairs.images)[1][region_rows]
            losses |= self._region_losses(region_heads, region_states, sources, regions, batch.visual)
        if self.answer_head and self.wants(batch, "qa"):
            answers = batch.answers[pairs.texts]
            asked = np.flatnonzero(pairs.matched & (answers != NO_ANSWER))
            losses["qa"] = classification(self.answer_head(take(pooled, asked)), answers[asked])
        if contrast_head:
            own_texts = take(texts.mean(), needed.searchsorted(batch.places))
            text_vectors, image_vectors = contrast_head(own_texts, images.mean())
            losses["contrastive"] = contrast(text_vectors, image_vectors, batch)
        return losses

    def encode_text(self, text: Stream) -> Stream:
        return text.with_values(self.text_stack(self.text_embedder(text)))

    def encode_images(self, visual: Visual) -> Stream:
        return self._encode_regions(self._features(visual).values, visual["boxes"])

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        scores = texts.values.new_zeros(len(texts.layout)).float()
        if self.preset.matching_weight:
            scores += self.match_head.log_odds(self.fusion(texts, images, texts.layout.firsts, UNREAD)[0])
        if self.contrast_head:
            scores += torch.linalg.vecdot(*self.contrast_head(texts.mean(), images.mean()))
        return scores

    def _features(self, visual: Visual) -> Stream:
        features = visual["features"]
        return features.with_values(
            self.standardise(features.values, self.region_embedder.features.weight.dtype)
        )

    def _encode_regions(self, features: Tensor, boxes: Stream) -> Stream:
        return boxes.with_values(self.region_stack(self.region_embedder(features, boxes)))

    def _region_losses(
        self,
        heads: dict[str, nn.Module],
        states: Tensor,
        sources: np.ndarray,
        regions: Masked,
        visual: Visual,
    ) -> dict[str, Loss]:
        """`sources` gives each state's region in the batch. Labels cover them all; regression, the masked."""
        hidden, count = self.region_transform(states), PUBLISHED_REGION_SHARE * len(sources)
        losses = {}
        for name, head in heads.items():
            if name == "region_feature":
                masked = np.flatnonzero(regions.chosen[sources])
                losses[name] = regression(
                    head(take(hidden, masked)), take(regions.original, sources[masked]), count
                )
            else:
                losses[name] = region_labels(
                    head(hidden), take(visual[REGION_TARGETS[name]].values, sources), count
                )
        return losses


SYSTEM = Lxmert
