"""A painter that also learns documents whose picture comes first, and so can caption and score a pair."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of, one_each
from vltk.batches.tokenizer import Tokenizer
from vltk.nn.decoding.generators import StackGenerator
from vltk.nn.decoding.search import Generator
from vltk.nn.decoding.writers import Writer
from vltk.nn.packing import linear
from vltk.objectives.likelihood import log_likelihoods
from vltk.systems.designs import OWN, Design
from vltk.systems.painting.base import Painter, PainterPreset
from vltk.systems.painting.documents import Document, Parts
from vltk.systems.system import DataShape

BEGIN_PICTURE, END_PICTURE = PICTURE_MARKS = range(2)


@dataclass(frozen=True)
class BothWaysPreset(PainterPreset):
    picture_first_share: float = 0.25  # of the training documents

    @property
    def unprompted_setting(self) -> str:
        return "picture_first_share"


class BothWays(Painter):
    preset: BothWaysPreset

    def __init__(
        self, preset: BothWaysPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.describes = bool(preset.picture_first_share and preset.next_word_weight)
        self.ranks_by = "caption loss" if self.describes else None

    @property
    def mark_count(self) -> int:
        return len(PICTURE_MARKS)

    @property
    def position_count(self) -> int:
        return self.preset.max_tokens + self.cells + 2 * self.mark_count

    def picture(self, parts: Parts, number: int) -> Document:
        return np.concatenate([parts.marks(BEGIN_PICTURE), parts.codes(number), parts.marks(END_PICTURE)])

    def document(self, parts: Parts, number: int) -> Document:
        return np.concatenate([parts.words(number), self.picture(parts, number)])

    def reading_order(self, parts: Parts, number: int) -> Document:
        return np.concatenate([self.picture(parts, number), parts.words(number)])

    def training_document(self, parts: Parts, number: int, batch: Batch) -> Document:
        if batch.modality != "pairs":
            return parts.words(number) if batch.modality == "texts" else self.picture(parts, number)
        is_swapped = batch.draws.uniform("order", batch.places[number])[0] < self.preset.picture_first_share
        return self.reading_order(parts, number) if is_swapped else self.document(parts, number)

    def are_targets(self, parts: Parts, rows: Document) -> np.ndarray:
        return np.ones(len(rows), bool)

    def writer(self) -> Writer:
        return Captioner(self)

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        """The mean log-probability of the text's tokens, after the picture."""
        writer = self.writer()
        return log_likelihoods(writer, writer.states(images, texts), texts)


@dataclass
class Captioner(Writer):
    system: BothWays

    def __post_init__(self) -> None:
        self.tokenizer = self.system.tokenizer

    def states(self, context: Stream, text: Stream) -> Tensor:
        return self.system.fuse(text, context, text.layout.heads(text.layout.lengths - 1)).words

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self.system.words.weight, None)

    def generator(self, context: Stream) -> Generator:
        system, count = self.system, len(context.layout)
        starts = one_each(on_device_of(context.values, np.full(count, self.tokenizer.start_id)))
        parts = Parts(starts.layout, context.layout)
        prompts = system.embed(starts, context, [system.reading_order(parts, one) for one in range(count)])

        def embed(words: Tensor, places: np.ndarray, owners: np.ndarray) -> Tensor:
            positions = on_device_of(words, prompts.layout.lengths[owners] + places)
            return system.words(words) + system.positions(positions)

        return StackGenerator(system.stack, prompts, embed, self.writable_logits)
