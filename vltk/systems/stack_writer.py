"""A one-stream system writes with its own stack: a causal text follows the image and the start token."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from vltk.batches.streams import CAUSAL, OPEN, UNSEEN, Layout, Stream, join, on_device_of, one_each, take
from vltk.nn.decoding.generators import StackGenerator
from vltk.nn.decoding.search import Generator
from vltk.nn.decoding.writers import Continuer, Writer

if TYPE_CHECKING:
    from vltk.systems.joint import OneStream


@dataclass
class StackWriter(Continuer):
    """`by_masks`, it predicts a mask that is appended to the text, and otherwise each token's successor.

    Training then puts an unseen mask before every word, so one pass gives all the steps of decoding.
    """

    system: "OneStream"
    by_masks: bool
    prompts: Stream | None = None  # which stand in place of the start token

    def __post_init__(self) -> None:
        self.tokenizer = self.system.tokenizer

    def after(self, prompts: Stream) -> Writer:
        return replace(self, prompts=prompts)

    def states(self, context: Stream, text: Stream) -> Tensor:
        layout = text.layout
        # For each token, its mask and then itself. Start and end tokens are not read as words.
        is_word = layout.positions > 0
        is_read = is_word & (layout.positions < layout.lengths[layout.owners] - 1)
        rows, is_itself = np.nonzero(np.stack([is_word & self.by_masks, is_read], 1))
        is_mask = on_device_of(text.values, is_itself == 0)
        tokens = take(text.values, rows).masked_fill(is_mask, self.tokenizer.mask_id)
        lengths = np.bincount(layout.owners[rows], minlength=len(layout))
        places = self._places(layout.positions[rows], layout.owners[rows])
        words = self._words(context, Stream(tokens, Layout(lengths)), places)
        spans = np.where(is_itself, CAUSAL, UNSEEN)
        joined = join(self._prompts(context), Stream(words, Layout(lengths, spans)))
        if self.by_masks:
            return self.system.stack(joined, np.flatnonzero(joined.layout.spans == UNSEEN))
        return self.system.stack(joined, joined.layout.tails(lengths + 1))

    def logits(self, states: Tensor) -> Tensor:
        return self.system.word_head(states, self.system.text_embedder.words)

    def generator(self, context: Stream) -> Generator:
        def embed(tokens: Tensor, places: np.ndarray, owners: np.ndarray) -> Tensor:
            images, lengths = np.unique(owners, return_counts=True)
            words = Stream(tokens, Layout(lengths))
            return self._words(context.select(images), words, self._places(places + 1, owners))

        mask_id = self.tokenizer.mask_id if self.by_masks else None
        return StackGenerator(self.system.stack, self._prompts(context), embed, self.writable_logits, mask_id)

    def _prompts(self, images: Stream) -> Stream:
        """Made without the text, so that they cannot give away its length."""
        prompts = self._embed(self.prompts or self._starts(images), images)
        return prompts.with_spans(np.full(len(prompts.values), OPEN))

    def _places(self, positions: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Where the words at these positions of what is written stand, after their prompts."""
        return positions + self.prompts.layout.lengths[owners] - 1 if self.prompts else positions

    def _words(self, images: Stream, words: Stream, places: np.ndarray) -> Tensor:
        """The stack's input for `words`, which stand at these places of their images' texts."""
        text = join(self._starts(images), words).with_marks(place=np.insert(places, words.layout.firsts, 0))
        joined = self._embed(text, images)
        return take(joined.values, joined.layout.tails(words.layout.lengths))

    def _starts(self, images: Stream) -> Stream:
        return one_each(on_device_of(images.values, np.full(len(images.layout), self.tokenizer.start_id)))

    def _embed(self, text: Stream, images: Stream) -> Stream:
        causal = text.with_spans(np.full(len(text.values), CAUSAL))
        return self.system.embed(self.system.encode_text(causal), images)
