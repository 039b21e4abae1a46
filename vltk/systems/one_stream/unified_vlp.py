"""Unified VLP (Zhou et al., 2020): one stack and one loss, under a bidirectional or a causal mask."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, OPEN, Stream, join, on_device_of, one_each
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.errors import VltkError
from vltk.nn.embedders import Standardiser, box_numbers
from vltk.nn.encoders import Stack
from vltk.nn.layers import Dropout, LayerNorm, Linear, Shape
from vltk.nn.perturbation import perturbed
from vltk.objectives.masking import Masked, ranks_within
from vltk.systems.designs import OWN, POSITIONS, Design, TextDesign
from vltk.systems.fusion_presets import FusionPreset, bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, Socket, off
from vltk.systems.system import DataShape

CAUSAL_SEGMENTS = 4  # the causal mask uses segments 4 and 5, and the bidirectional one 0 and 1


@dataclass(frozen=True)
class UnifiedVlpPreset(FusionPreset):
    layers: int = 12
    fc7_width: int = 2048
    max_tokens: int = 22
    epochs: int = 30
    word_share: float = 0.15
    most_masked: int = 3
    bidirectional_share: float = 0.25
    pooler: str = off("product")
    separate_passes: bool = off(True)
    mlm_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_unset("Unified VLP masks up to most_masked single tokens", "word_unit", "node_share")
        self.require(
            self.separate_passes, "nothing else sees a causal caption, so separate_passes must be true"
        )

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket()


PRESETS = {
    "tiny": UnifiedVlpPreset(**TINY, layers=3, fc7_width=256),
    "small": UnifiedVlpPreset(**SMALL, layers=6, fc7_width=512),
    "base": UnifiedVlpPreset(),
}


class VlpRegionEmbedder(nn.Module):
    """The feature takes the place of a word, and the box with its class scores that of a position."""

    def __init__(self, shape: Shape, widths: dict[str, int], fc7_width: int) -> None:
        super().__init__()
        features, classes = widths["features"], widths.get("classes", 0)
        self.standardise = Standardiser(features, root=False)
        self.fc7, self.project = Linear(features, fc7_width), Linear(fc7_width, shape.width)
        self.box_norm = LayerNorm(6)
        self.class_norm = LayerNorm(classes) if classes else None
        self.place = Linear(6 + classes, shape.width)
        self.dropout = Dropout(shape.dropout)

    def forward(self, visual: Visual) -> Stream:
        features = perturbed("images", visual["features"].values, visual["features"].layout)
        boxes = box_numbers(visual["boxes"].values, "box5")
        scores = visual["classes"].values if self.class_norm else torch.ones_like(boxes)
        if (chosen := visual["features"].layout.marks.get("chosen")) is not None:  # they may be the targets
            scores = scores.masked_fill(on_device_of(scores, chosen[:, None]), 0)
        place = self.box_norm(torch.cat([boxes, scores.amax(1, keepdim=True)], 1))
        if self.class_norm:
            place = torch.cat([place, self.class_norm(scores)], 1)
        vectors = self.dropout(self.project(self.fc7(features).relu()).relu())
        return visual["boxes"].with_values(self.dropout(self.place(place).relu(), onto=vectors))


class UnifiedVlp(OneStream):
    preset: UnifiedVlpPreset
    writes_by_masks = True

    def __init__(
        self, preset: UnifiedVlpPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        text = design.text or TextDesign(eps=1e-5, vocabulary=tokenizer.size, positions=POSITIONS)
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = replace(text, segments=CAUSAL_SEGMENTS + 2).embedder(shape)
        self.region_embedder = VlpRegionEmbedder(shape, data.widths, preset.fc7_width)
        self.stack = Stack(shape, preset.layers)
        self.build_heads(shape, text)

    def look(self, visual: Visual) -> Visual:
        features, embedder = visual["features"], self.region_embedder
        standard = embedder.standardise(features.values, embedder.fc7.weight.dtype)
        return visual | {"features": features.with_values(standard)}

    def encode_text(self, text: Stream) -> Stream:
        """Only the words, since their positions follow the regions'. A [SEP] stands in place of [CLS]."""
        firsts = on_device_of(text.values, text.layout.firsts)
        words = self.text_embedder.words(text.values.index_fill(0, firsts, self.tokenizer.end_id))
        return text.with_values(perturbed("text", words, text.layout))

    def encode_regions(self, visual: Visual) -> Stream:
        regions, embedder = self.region_embedder(visual), self.text_embedder
        starts = regions.values.new_full((len(regions.layout),), self.tokenizer.start_id, dtype=torch.long)
        return join(one_each(embedder.words(starts) + embedder.positions.weight[0]), regions)

    def embed(self, texts: Stream, images: Stream) -> Stream:
        """[CLS] regions [SEP] caption [SEP]. A text with any token that is not open is a causal one."""
        layout, before, embedder = texts.layout, images.layout.lengths, self.text_embedder
        if (before[layout.owners] + layout.places).max() >= (most := embedder.positions.num_embeddings):
            raise VltkError(
                f"An image's regions and its caption exceed {most} tokens: extract fewer regions."
            )
        positions = embedder.positions(on_device_of(texts.values, before[layout.owners] + layout.places))
        caption = texts.with_values(texts.values + positions)
        joined = join(images, caption.with_spans(np.where(layout.positions > 0, layout.spans, OPEN)))
        owners, causal = joined.layout.owners, np.maximum.reduceat(layout.spans, layout.firsts) != OPEN
        segments = CAUSAL_SEGMENTS * causal[owners] + (joined.layout.positions > before[owners])
        return joined.with_values(embedder.finish(joined.values, on_device_of(joined.values, segments)))

    def alone(self, encoded: Stream, is_text: bool) -> Stream:
        values, embedder = encoded.values, self.text_embedder
        if is_text:
            values = values + embedder.positions(on_device_of(values, encoded.layout.positions))
        segments = torch.full((len(values),), int(is_text), device=values.device)
        return encoded.with_values(embedder.finish(values, segments))

    def mask_words(self, batch: Batch) -> Masked:
        words, layout = super().mask_words(batch), batch.text.layout
        causal = batch.draws.uniform("mask", np.arange(len(layout))) >= self.preset.bidirectional_share
        return replace(words, stream=words.stream.with_spans(np.where(causal[layout.owners], CAUSAL, OPEN)))

    def choose_words(self, batch: Batch) -> np.ndarray:
        """At least one token of each caption. The closing [SEP] may be chosen, which teaches it to stop."""
        layout = batch.text.layout
        wanted = np.clip(np.round(self.preset.word_share * (layout.lengths - 2)), 1, self.preset.most_masked)
        lots = batch.draws.uniform("word", layout.owners, layout.positions)
        lots[layout.firsts] = np.inf
        return ranks_within(layout, lots) < np.minimum(wanted, layout.lengths - 1)[layout.owners]


SYSTEM = UnifiedVlp
