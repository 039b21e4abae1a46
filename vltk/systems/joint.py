"""Systems that put words and pictures through one stack."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vltk.batches.streams import Stream, join
from vltk.nn.decoding.writers import Writer
from vltk.nn.encoders import Stack
from vltk.systems.fusion import Fusion
from vltk.systems.stack_writer import StackWriter


class OneStream(Fusion):
    """Here an encoded text or image is merely embedded."""

    stack: Stack
    writes_by_masks = False  # whether it predicts an appended mask, and not the last token's successor

    def encode_text(self, text: Stream) -> Stream:
        return self.text_embedder(text)

    def embed(self, texts: Stream, images: Stream) -> Stream:
        """The stack's input. A sequence begins with its image's rows and ends with its text's.

        The order is unseen by the stack, except that it lets a causal text read the whole image.
        """
        return join(images, texts)

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        return states_of(self.stack, self.embed(texts, images), texts, images, word_rows, region_rows)

    def writer(self) -> Writer | None:
        return StackWriter(self, self.writes_by_masks)

    def alone(self, encoded: Stream, is_text: bool) -> Stream:
        """The stack's input for one side without the other."""
        return encoded

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        stream = self.alone(encoded, is_text)
        return stream.with_values(self.stack(stream)).mean()


def states_of(
    stack: Callable[..., Tensor],
    joined: Stream,
    texts: Stream,
    images: Stream,
    word_rows: np.ndarray,
    region_rows: np.ndarray,
) -> list[Tensor]:
    """As `Fusion.meet`, for sequences that begin with their image's rows and end with their text's."""
    words = joined.layout.tails(texts.layout.lengths)[word_rows]
    regions = joined.layout.heads(images.layout.lengths)[region_rows]
    states = stack(joined, keep=np.concatenate([words, regions]))
    return list(torch.split(states, [len(words), len(regions)]))
