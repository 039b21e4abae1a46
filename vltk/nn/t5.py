"""T5 on the shared layers: norms that only scale, no biases, and positions as a bias on attention."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import CAUSAL, Layout, Stream, take
from vltk.nn.attention import Across, Attention, Grid, round_rows
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.generators import DecoderGenerator, Head
from vltk.nn.encoders import Stack
from vltk.nn.layers import Dropout, LayerNorm, Linear, Shape, Vocabulary
from vltk.nn.packing import linear
from vltk.nn.perturbation import perturbed

BUCKETS, FARTHEST = 32, 128
SLOPE, LEAST_BIAS = 0.4, -4  # of a new head that favours neighbours


class RootNorm(LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        normed = F.rms_norm(input.float(), self.normalized_shape, eps=self.eps)
        return normed.to(self.weight.dtype) * self.weight


@dataclass(frozen=True)
class T5Shape(Shape):
    def layer_norm(self) -> LayerNorm:
        return RootNorm(self.width, self.eps, bias=False)


class Distances(nn.Embedding):
    """A bias for each head, by how far a key is from its query: exactly if near, else by its logarithm."""

    def __init__(self, heads: int, both_ways: bool) -> None:
        super().__init__(BUCKETS, heads)
        self.both_ways = both_ways

    def between(self, queries: np.ndarray, keys: np.ndarray) -> Tensor:
        """[1, heads, queries, keys], from their places."""
        buckets = self._buckets(keys - queries[:, None])
        return take(self.weight, buckets.ravel()).T.reshape(1, -1, *buckets.shape)

    @torch.no_grad()
    def favour_neighbours(self) -> None:
        """In half of the heads. Nothing else tells T5 the order, and from zero the biases grow slowly."""
        ahead = np.arange(-FARTHEST, FARTHEST + 1)
        buckets = self._buckets(ahead)
        distances = np.bincount(buckets, np.abs(ahead)) / np.bincount(buckets).clip(1)
        biases = torch.from_numpy((-SLOPE * distances).clip(LEAST_BIAS))
        self.weight[: len(biases), : (self.embedding_dim + 1) // 2] = biases[:, None]

    def _buckets(self, ahead: np.ndarray) -> np.ndarray:
        count = BUCKETS >> self.both_ways
        distance, exact = np.abs(ahead), count // 2
        far = np.log(distance.clip(1) / exact) / math.log(FARTHEST / exact) * (count - exact)
        buckets = np.where(
            distance < exact, distance, (exact + far + 1e-9).astype(np.int64).clip(max=count - 1)
        )
        return buckets + (ahead > 0) * count * self.both_ways


class BiasedGrid(Grid):
    def __init__(self, layout: Layout, distances: Distances) -> None:
        super().__init__(layout, distances.embedding_dim, distances.weight.device)
        self.bias = distances.between(*2 * [np.arange(self.longest)])

    def attend(self, attention: Attention, states: Tensor, pattern: Tensor | None = None) -> Tensor:
        projected = attention.project(states, self)
        return attention.mix(projected, projected, self.bias if pattern is None else self.bias + pattern)


class WordEmbedder(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.words = Vocabulary(vocabulary, width)

    def forward(self, text: Stream) -> Stream:
        return text.with_values(perturbed("text", self.words(text.values), text.layout))

    def logits(self, states: Tensor) -> Tensor:
        return linear(states * self.words.embedding_dim**-0.5, self.words.weight, None)


class T5(nn.Module):
    """It reads and gives vectors. The scale of attention's scores is that of all the shared layers."""

    def __init__(self, shape: T5Shape, depth: int) -> None:
        super().__init__()
        self.encoder, self.decoder = Stack(shape, depth), Decoder(shape, depth)
        self.encoder_distances = Distances(shape.heads, both_ways=True)
        self.decoder_distances = Distances(shape.heads, both_ways=False)
        self.dropout = Dropout(shape.dropout)
        for module in self.modules():
            if isinstance(module, Linear):
                module.register_parameter("bias", None)

    def encode(self, stream: Stream) -> Stream:
        if self.encoder.is_skipped:
            return stream.with_values(self.encoder(stream))
        grid = BiasedGrid(Layout(stream.layout.lengths, marks=stream.layout.marks), self.encoder_distances)
        states = self.encoder.read(round_rows(self.dropout(stream.values)), grid)
        return stream.with_values(self.dropout(states[: grid.tokens]))

    def decode(self, text: Stream, memory: Stream) -> Tensor:
        if self.decoder.is_skipped:
            return self.decoder(text, memory)
        own = BiasedGrid(
            Layout(text.layout.lengths, np.full(len(text.values), CAUSAL)), self.decoder_distances
        )
        read = Across(
            own, round_rows(memory.values), Grid(Layout(memory.layout.lengths), own.heads, own.device)
        )
        return self.dropout(self.decoder.read(round_rows(self.dropout(text.values)), own, read)[: own.tokens])


class T5Generator(DecoderGenerator):
    def __init__(self, t5: T5, memory: Stream, words: Vocabulary, head: Head, start_id: int) -> None:
        super().__init__(t5.decoder, memory, lambda tokens, *_: words(tokens), head, start_id)
        self.distances, self.places = t5.decoder_distances, np.empty(0, np.int64)  # of the cached keys

    def step(self, beams: int, place: int) -> None:
        super().step(beams, place)
        self.places = np.append(self.places, np.full(beams, place))
        keys = np.pad(self.places, (0, self.cache.bias.shape[3] - len(self.places)))
        self.cache.bias = self.cache.bias + self.distances.between(np.array([place]), keys)
