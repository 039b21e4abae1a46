"""A stack or a decoder, with its cache, as something that `search` can drive."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.streams import Layout, Stream
from vltk.nn.attention import round_rows
from vltk.nn.decoding.cache import Cache, Memory
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.search import Generator
from vltk.nn.encoders import Stack

# Token ids, each one's place in what is being written (from 0), and its prompt's number, to vectors.
Embed = Callable[[Tensor, np.ndarray, np.ndarray], Tensor]
# States to logits. A token that must not be written gets minus infinity.
Head = Callable[[Tensor], Tensor]


class CachedGenerator:
    cache: Cache

    def __init__(self, prompts: Stream, embed: Embed, head: Head) -> None:
        self.prompts, self.device = len(prompts.layout), prompts.values.device
        self.embed, self.head, self.rows = embed, head, np.arange(self.prompts)

    def keep(self, rows: np.ndarray) -> None:
        self.rows = self.rows[rows]
        self.cache.keep(rows)

    def follow(self, parents: Tensor) -> None:
        self.cache.follow(parents)

    def _vectors(self, tokens: Tensor, first: int) -> Tensor:
        """[rows, beams, tokens] ids to the flat vectors that the cache expects."""
        row, place, _ = np.indices(tokens.mT.shape).reshape(3, -1)
        return self.embed(tokens.mT.flatten(), first + place, self.rows[row])


class StackGenerator(CachedGenerator):
    """Continues embedded prompts, whose tokens may be open or causal, with causal tokens.

    The next token is read off the last one's state, and the first off `start_rows` of the prompts (by default
    their last). With a `mask_id`, each is instead read off a mask that stands in its place.
    """

    def __init__(
        self,
        stack: Stack,
        prompts: Stream,
        embed: Embed,
        head: Head,
        mask_id: int | None = None,
        start_rows: np.ndarray | None = None,
    ) -> None:
        super().__init__(prompts, embed, head)
        self.stack, self.mask_id = stack, mask_id
        self.cache = Cache(prompts.layout, stack.heads, self.device)
        keep = prompts.layout.lasts if start_rows is None else start_rows
        with torch.no_grad():
            self.starts = stack.read(round_rows(prompts.values), self.cache, keep)

    def next_logits(self, written: Tensor) -> Tensor:
        rows, beams, length = written.shape
        if self.mask_id is None and not length:
            return self.head(self.starts[torch.from_numpy(self.rows)])[:, None]
        masks = int(self.mask_id is not None)
        tokens = F.pad(written[..., -1:], (0, masks), value=self.mask_id)
        step = self.cache.step(tokens.shape[2], beams, unseen=masks)
        states = self.stack.read(self._vectors(tokens, max(length - 1, 0)), step)
        last = states.unflatten(0, (rows, -1, beams))[:, -1]
        return self.head(last.flatten(0, 1)).view(rows, beams, -1)


class DecoderGenerator(CachedGenerator):
    """Writes a text for each sequence of `memory`. The token `start_id` stands at place 0."""

    def __init__(self, decoder: Decoder, memory: Stream, embed: Embed, head: Head, start_id: int) -> None:
        super().__init__(memory, embed, head)
        self.decoder, self.start_id = decoder, start_id
        self.cache = Cache(Layout(np.zeros(self.prompts)), decoder.heads, self.device)
        self.memory = Memory(memory, decoder.heads)

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self.memory.keep(rows)

    def step(self, beams: int, place: int) -> None:
        """Ready the cache for each beam's token at that place."""
        self.cache.step(1, beams)

    def next_logits(self, written: Tensor) -> Tensor:
        rows, beams, length = written.shape
        tokens = F.pad(written, (1, 0), value=self.start_id)[..., -1:]
        self.step(beams, length)
        states = self.decoder.read(self._vectors(tokens, length), self.cache, self.memory)
        return self.head(states).view(rows, beams, -1)


class Guided:
    """Classifier-free guidance (Ho and Salimans, 2022): what the prompt adds to a logit is multiplied."""

    def __init__(self, prompted: Generator, unprompted: Generator, scale: float) -> None:
        self.both, self.scale = (unprompted, prompted), scale
        self.prompts, self.device = prompted.prompts, prompted.device

    def next_logits(self, written: Tensor) -> Tensor:
        unprompted, prompted = (one.next_logits(written).float() for one in self.both)
        return unprompted.lerp(prompted, self.scale)

    def keep(self, rows: np.ndarray) -> None:
        for one in self.both:
            one.keep(rows)

    def follow(self, parents: Tensor) -> None:
        for one in self.both:
            one.follow(parents)
