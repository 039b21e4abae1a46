"""Unified VLP (Zhou et al., 2020): one stack and one loss, under a bidirectional or a causal mask."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, OPEN, Layout, Stream, join, on_device_of
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.errors import VltkError
from vltk.nn.embedders import Standardiser
from vltk.nn.encoders import Stack
from vltk.nn.heads import WordHead
from vltk.nn.layers import Dropout, LayerNorm, Linear, Shape
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import mask_words
from vltk.systems.designs import OWN, Design, TextDesign
from vltk.systems.presets import SMALL, TINY, Preset, Socket, same_names
from vltk.systems.system import DataShape, System

POSITIONS = 512
CAUSAL_SEGMENTS = 4  # the causal mask uses segments 4 and 5, and the bidirectional one 0 and 1


@dataclass(frozen=True)
class UnifiedVlpPreset(Preset):
    layers: int = 12
    fc7_width: int = 2048
    max_tokens: int = 22
    epochs: int = 30
    word_share: float = 0.15
    most_masked: int = 3
    bidirectional_share: float = 0.25
    mlm_weight: float = 1.0

    @property
    def sockets(self) -> dict[str, Socket]:
        parts = same_names("stack", "word_head") | {"embedder": "text_embedder"}
        return {"text_tower": Socket(parts, same_names("width", "heads", "layers", "tokenizer"))}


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
        features = self.standardise(visual["features"].values, self.fc7.weight.dtype)
        boxes = visual["boxes"].values.float()
        area = (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True)
        confidence = (
            visual["classes"].values.amax(1, keepdim=True) if self.class_norm else torch.ones_like(area)
        )
        place = self.box_norm(torch.cat([boxes, area, confidence], 1))
        if self.class_norm:
            place = torch.cat([place, self.class_norm(visual["classes"].values)], 1)
        vectors = self.dropout(self.project(self.fc7(features).relu()).relu())
        return visual["boxes"].with_values(self.dropout(self.place(place).relu(), onto=vectors))


class UnifiedVlp(System):
    preset: UnifiedVlpPreset

    def __init__(
        self, preset: UnifiedVlpPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        text = design.text or TextDesign(eps=1e-5, vocabulary=tokenizer.size, positions=POSITIONS)
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = replace(text, segments=CAUSAL_SEGMENTS + 2).embedder(shape)
        self.region_embedder = VlpRegionEmbedder(shape, data.widths, preset.fc7_width)
        self.stack = Stack(shape, preset.layers)
        self.word_head = WordHead(shape, text.vocabulary, text.tied)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        words = mask_words(batch, self.tokenizer, self.choose_words(batch))
        rows, targets = words.targets(batch.places)
        causal = batch.draws.uniform("mask", batch.places) >= self.preset.bidirectional_share
        states = self.states(words.stream.select(batch.places), batch.visual, causal, rows)
        return {"mlm": classification(self.word_head(states, self.text_embedder.words), targets)}

    def states(self, text: Stream, visual: Visual, causal: np.ndarray, text_rows: np.ndarray) -> Tensor:
        """Encode [CLS] regions [SEP] caption [SEP], and return the states of some tokens of `text`.

        The [SEP] after the regions stands where `text` has its [CLS]. `causal` has a flag per sequence.
        """
        embedder, layout, regions = self.text_embedder, text.layout, self.region_embedder(visual)
        before = 1 + regions.layout.lengths  # tokens ahead of each text
        if (before + layout.lengths).max() > (most := embedder.positions.num_embeddings):
            raise VltkError(
                f"An image's regions and its caption exceed {most} tokens: extract fewer regions."
            )

        def embed(tokens: Tensor, positions: np.ndarray) -> Tensor:
            return embedder.words(tokens) + embedder.positions(on_device_of(tokens, positions))

        starts = embed(
            text.values.new_full((len(layout),), self.tokenizer.start_id), np.zeros(len(layout), int)
        )
        tokens = text.values.index_fill(0, on_device_of(starts, layout.firsts), self.tokenizer.end_id)
        caption = text.with_values(embed(tokens, before[layout.owners] + layout.positions))
        joined = join(Stream(starts, Layout(np.ones(len(layout)))), regions, caption)

        owners = joined.layout.owners
        in_caption = joined.layout.positions > before[owners]
        segments = on_device_of(starts, CAUSAL_SEGMENTS * causal[owners] + in_caption)
        joined = joined.with_values(embedder.finish(joined.values, segments))
        joined = joined.with_spans(np.where(causal[owners] & in_caption, CAUSAL, OPEN))
        return self.stack(joined, keep=text_rows + before.cumsum()[layout.owners[text_rows]])

    def choose_words(self, batch: Batch) -> np.ndarray:
        """At least one token of each caption. The closing [SEP] may be chosen, which teaches it to stop."""
        layout = batch.text.layout
        wanted = np.clip(np.round(self.preset.word_share * (layout.lengths - 2)), 1, self.preset.most_masked)
        lots = batch.draws.uniform("word", layout.owners, layout.positions)
        lots[layout.firsts] = np.inf
        chosen = np.zeros(len(lots), bool)
        chosen[np.lexsort((lots, layout.owners))] = (
            layout.positions < np.minimum(wanted, layout.lengths - 1)[layout.owners]
        )
        return chosen


SYSTEM = UnifiedVlp
