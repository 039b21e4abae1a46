"""UNIMO (Li et al., 2021): texts, images and pairs teach one stack, which must see through rewritings."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, OPEN, Layout, Stream, join, on_device_of
from vltk.objectives.losses import Loss, classification
from vltk.objectives.pairs import belongs, wrong_texts
from vltk.objectives.rewriting import many_positives, rewrite
from vltk.systems.designs import POSITIONS
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes

MOST_POSITIVES = 4


@dataclass(frozen=True)
class UnimoPreset(BertPreset):
    tokenizer: str = "FacebookAI/roberta-base"
    max_tokens: int = 64
    learning_rate: float = 5e-5
    box_code: str = "box5"
    global_region: bool = True
    pooler: str = "twin"
    word_unit: str = "span"
    overlap_share: float = 0.3
    fragment_share: float = 0.25  # of a text, which is cut out and then generated
    rewrites: int = 0  # of each caption; with none, matching is the usual classification
    mlm_generation_weight: float = 1.0
    region_distribution_weight: float = 1.0
    region_feature_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.max_tokens < POSITIONS, "max_tokens must be below 512")

    def controlled_settings(self) -> dict[str, Any]:
        return super().controlled_settings() | {"rewrites": 0}


class Unimo(RegionBert):
    preset: UnimoPreset
    segments = 1

    def forward(self, batch: Batch) -> dict[str, Loss]:
        own = {"mlm_generation": self.generate}
        if self.preset.rewrites:
            own["matching"] = self.contrast
        wanted = self.wanted(batch)
        usual = frozenset(wanted) - own.keys()
        losses = super().forward(replace(batch, objectives=usual)) if usual else {}
        if names := [name for name in wanted if name in own]:
            images = self.encode_images(batch.visual)
            losses |= {name: own[name](batch, images) for name in names}
        return losses

    def generate(self, batch: Batch, images: Stream) -> Loss:
        text, targets = self.cut_fragments(batch)
        rows = np.flatnonzero(text.layout.spans == CAUSAL)
        states = self.fuse(self.encode_text(text), images, rows).words
        return classification(self.word_head(states, self.text_embedder.words), targets)

    def cut_fragments(self, batch: Batch) -> tuple[Stream, torch.Tensor]:
        """Each text less a fragment, then a causal [CLS] and the fragment; and what those predict."""
        text = batch.text.select(batch.places)
        layout, pieces = text.layout, text.layout.lengths - 2
        lengths = np.ceil(self.preset.fragment_share * pieces).astype(np.int64)
        starts = 1 + batch.draws.below(pieces - lengths + 1, "fragment", batch.places)
        steps = layout.positions - starts[layout.owners]
        inside = (steps >= 0) & (steps < lengths[layout.owners])

        def only(kept: np.ndarray, span: int) -> Stream:
            return text.only(kept).with_spans(np.full(kept.sum(), span))

        is_first, is_last = layout.positions == 0, layout.positions > pieces[layout.owners]
        return join(only(~inside, OPEN), only(inside | is_first, CAUSAL)), only(inside | is_last, OPEN).values

    def contrast(self, batch: Batch, images: Stream) -> Loss:
        texts, numbers, is_positive = self.candidates(batch)
        owners, columns = np.nonzero(numbers >= 0)
        encoded = self.encode_text(texts.select(numbers[owners, columns]))
        scores = self.match_scores(encoded, images.select(owners))
        table = scores.new_full(numbers.shape, -torch.inf)
        table = table.index_put((on_device_of(table, owners), on_device_of(table, columns)), scores)
        return many_positives(table, on_device_of(table, is_positive))

    def candidates(self, batch: Batch) -> tuple[Stream, np.ndarray, np.ndarray]:
        """Texts; [images, candidates] of their numbers, or -1; and which of those columns are positives."""
        places, count = batch.places, len(batch.image_ids)
        true = belongs(batch, places).astype(int)
        true[np.arange(len(places)), places] += 1  # its own comes first
        positives = np.argsort(-true, axis=1, kind="stable")[:, :MOST_POSITIVES]
        columns = [np.where(np.take_along_axis(true, positives, 1), positives, -1)]
        is_random = self.preset.negatives == "random" or not self.training
        scores = None if is_random else self.negative_scores(batch, self.look(batch.visual))
        wrong, found = wrong_texts(batch, scores)
        columns.append(np.where(found, wrong, -1)[:, None])
        versions = [batch.tokens]
        for number in range(1, self.preset.rewrites + 1):
            tokens, is_changed = rewrite(batch, number)
            versions.append(tokens)
            columns.append(np.where(is_changed[places], number * count + places, -1)[:, None])
        layout = Layout(np.tile(batch.text.layout.lengths, len(versions)))
        texts = Stream(on_device_of(batch.text.values, np.concatenate(versions)), layout)
        numbers = np.concatenate(columns, 1)
        return texts, numbers, np.arange(numbers.shape[1]) < positives.shape[1]


PRESETS = sizes(
    UnimoPreset(rewrites=3),
    rewrites=1,
    mlm_generation_weight=0.3,
    region_distribution_weight=0.1,
    region_feature_weight=0.1,
)
SYSTEM = Unimo
