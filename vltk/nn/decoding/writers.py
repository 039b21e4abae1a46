"""What a task that writes text asks of a model, and the usual model: a decoder with its own words."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.spelling import writable
from vltk.batches.streams import Stream, on_device_of, send, take
from vltk.batches.tokenizer import Tokenizer
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.generators import DecoderGenerator
from vltk.nn.decoding.search import Generator
from vltk.nn.embedders import TextEmbedder
from vltk.nn.heads import WordHead
from vltk.nn.layers import Linear, Shape

POSITIONS = 512


class Writer:
    """Writes a text for each sequence of a context, such as encoded images."""

    tokenizer: Tokenizer

    def states(self, context: Stream, text: Stream) -> Tensor:
        """For each token but a text's first, the state that predicts it from those before it."""
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def generator(self, context: Stream) -> Generator:
        raise NotImplementedError

    def writable_logits(self, states: Tensor) -> Tensor:
        """With no chance for padding, masks or the unknown word."""
        logits = self.logits(states)[:, : self.tokenizer.size]  # a published table may have spare rows
        return logits + send(self._bans, logits.device)

    @cached_property
    def _bans(self) -> Tensor:
        bans = np.full(self.tokenizer.size, -np.inf, np.float32)
        bans[writable(self.tokenizer)] = 0
        return torch.from_numpy(bans)


class Continuer(Writer):
    """A writer that can also be given a text to go on from, such as a question."""

    def after(self, prompts: Stream) -> Writer:
        """It reads each of these token sequences whole, beside the context in its place."""
        raise NotImplementedError


def following(text: Stream) -> Tensor:
    """The tokens that `Writer.states` predict."""
    return take(text.values, text.layout.tails(text.layout.lengths - 1))


def preceding(text: Stream) -> Stream:
    """The tokens that a decoder reads to predict those."""
    return text.only(text.layout.positions < text.layout.lengths[text.layout.owners] - 1)


class DecoderWriter(Writer, nn.Module):
    def __init__(self, shape: Shape, depth: int, tokenizer: Tokenizer, context_width: int) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.bridge = nn.Sequential(Linear(context_width, shape.width), shape.layer_norm())
        self.embedder = TextEmbedder(shape, tokenizer.size, POSITIONS, segments=1)
        self.decoder = Decoder(shape, depth)
        self.word_head = WordHead(shape, tokenizer.size)

    def states(self, context: Stream, text: Stream) -> Tensor:
        read = preceding(text)
        return self.decoder(
            read.with_values(self._embed(read.values, read.layout.positions)), self._memory(context)
        )

    def logits(self, states: Tensor) -> Tensor:
        return self.word_head(states, self.embedder.words)

    def generator(self, context: Stream) -> Generator:
        return DecoderGenerator(
            self.decoder,
            self._memory(context),
            lambda tokens, places, _: self._embed(tokens, places),
            self.writable_logits,
            self.tokenizer.start_id,
        )

    def _memory(self, context: Stream) -> Stream:
        return context.with_values(self.bridge(context.values))

    def _embed(self, tokens: Tensor, positions: np.ndarray) -> Tensor:
        vectors = self.embedder.words(tokens) + self.embedder.positions(on_device_of(tokens, positions))
        return self.embedder.finish(vectors, torch.zeros_like(tokens))
