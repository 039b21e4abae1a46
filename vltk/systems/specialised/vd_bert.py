"""VD-BERT (Wang et al., 2020): one stream over a dialogue, whose last answer is open or causal."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import CAUSAL, OPEN, UNSEEN, Layout, Stream, on_device_of, take
from vltk.batches.visuals import Visual
from vltk.objectives.losses import Loss
from vltk.objectives.masking import Masked
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes
from vltk.systems.specialised.conversing import ANSWER, ASKED, CAPTION, OPTION, QUESTION, Conversing
from vltk.systems.specialised.laptop import EVERY_WORD

IMAGE, END_OF_TURN, PREDICT = 2, 3, 4  # segments. The last two make the paper's [EOT] and [PRED] of a [SEP]


@dataclass(frozen=True)
class VdBertPreset(BertPreset):
    max_tokens: int = 40
    batch_size: int = 32
    learning_rate: float = 3e-5
    box_code: str = "box5"
    causal_share: float = 0.5  # of the texts in training

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_unset("a dialogue brings no spare images", "region_replace_share")


class VdBert(Conversing, RegionBert):
    preset: VdBertPreset
    segments = 5
    writes_by_masks = True
    turn_segments: ClassVar = {
        CAPTION: (0, END_OF_TURN),
        QUESTION: (0, None),
        ANSWER: (0, END_OF_TURN),
        ASKED: (0, PREDICT),
        OPTION: (0, 0),
    }

    def encode_regions(self, visual: Visual) -> Stream:
        return self.region_embedder(*self.regions(visual), self.segment(IMAGE))

    def pooled_rows(self, texts: Stream) -> np.ndarray:
        """Under the causal mask, no other token has seen the whole answer."""
        return texts.layout.lasts

    def under_drawn_masks(self, text: Stream, lots: np.ndarray) -> Stream:
        is_causal = _is_written(text.layout) & (lots < self.preset.causal_share)[text.layout.owners]
        return text.with_spans(np.where(is_causal, CAUSAL, OPEN))

    def mask_words(self, batch: Batch) -> Masked:
        words, lots = super().mask_words(batch), batch.draws.uniform("mask", np.arange(len(batch.image_ids)))
        return replace(words, stream=self.under_drawn_masks(words.stream, lots))

    def dialogue_losses(self, batch: Batch) -> dict[str, Loss]:
        text = batch.text.select(batch.places)
        total = -self.likelihoods(text, self.encode_images(batch.visual)).sum()
        return super().dialogue_losses(batch) | {"words": Loss(total, int(_is_written(text.layout).sum()))}

    def likelihoods(self, text: Stream, images: Stream) -> Tensor:
        """The log-probability of writing each transcript's last answer, given the encoded image in its place.

        Each of its tokens is predicted by an unseen mask that stands before it, so one pass does for all.
        """
        layout, is_written = text.layout, _is_written(text.layout)
        rows, is_itself = np.nonzero(np.stack([is_written, np.ones_like(is_written)], 1))
        spans = np.where(is_itself, np.where(is_written[rows], CAUSAL, OPEN), UNSEEN)
        marks = {name: one[rows] for name, one in layout.marks.items()} | {"place": layout.positions[rows]}
        is_mask = on_device_of(text.values, is_itself == 0)
        tokens = take(text.values, rows).masked_fill(is_mask, self.tokenizer.mask_id)
        texts = self.encode_text(Stream(tokens, Layout(np.bincount(layout.owners[rows]), spans, marks)))
        states = self.fuse(texts, images, np.flatnonzero(is_itself == 0)).words
        logits, written = self.word_head(states, self.text_embedder.words), np.flatnonzero(is_written)
        each = F.cross_entropy(logits.float(), take(text.values, written), reduction="none")
        return -each.new_zeros(len(layout)).index_add(0, on_device_of(each, layout.owners[written]), each)


def _is_written(layout: Layout) -> np.ndarray:
    """A transcript's last answer, or all of any other text."""
    return layout.marks["turn"] == OPTION if "turn" in layout.marks else layout.positions > 0


PRESETS = sizes(VdBertPreset(), **EVERY_WORD)
SYSTEM = VdBert
