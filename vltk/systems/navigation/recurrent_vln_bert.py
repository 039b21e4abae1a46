"""Recurrent VLN-BERT (Hong et al., 2021): a state token is fed back, and its attention is the policy."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vltk.batches.streams import Layout, Stream, join, on_device_of, one_each, take
from vltk.batches.visuals import Visual
from vltk.nn.attention import Attention, Grid, Projected, round_rows
from vltk.nn.embedders import RegionEmbedder
from vltk.nn.layers import Linear, Shape
from vltk.systems.fusion import Fusion
from vltk.systems.navigation.base import (
    ANGLES,
    CODE_WIDTH,
    Agent,
    Navigator,
    Sight,
    direction_code,
    log_shares,
    slots_of,
    with_directions,
)
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes

PRESETS = sizes(BertPreset(box_code="none", max_tokens=80), root_features=True)


class Consulting:
    """A `Context` in which tokens read one another and some words, which are the same in every layer."""

    scores: Tensor  # of the latest layer, from each first token to each key, as a mean over the heads

    def __init__(self, tokens: Layout, words: Stream, heads: int) -> None:
        keys, device = Layout(tokens.lengths + words.layout.lengths), words.values.device
        self.words, self.grid, self.key_grid = words, Grid(tokens, heads, device), Grid(keys, heads, device)

    def attend(self, attention: Attention, states: Tensor) -> Tensor:
        grid, layout = self.grid, self.key_grid.layout
        both = join(Stream(states[: grid.tokens], grid.layout), self.words)
        read = attention.project(round_rows(both.values), self.key_grid)
        queries, keys, _ = read.values[: len(both.values)].float().chunk(3, 1)
        scale = math.sqrt(grid.heads * queries.shape[1])
        self.scores = torch.linalg.vecdot(take(queries, layout.firsts[layout.owners]), keys) / scale
        own = round_rows(take(read.values, layout.heads(grid.layout.lengths)))
        return attention.mix(Projected(own, grid), read)


def attended(stream: Stream, scores: Tensor) -> Tensor:
    shares = take(log_shares(scores, stream.layout).flatten(), slots_of(stream.layout)).exp()
    means = stream.with_values(shares[:, None] * stream.values).mean()
    return means * on_device_of(means, stream.layout.lengths)[:, None]


class Recurrence(Agent):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.after_action, self.action_norm = Linear(width + CODE_WIDTH, width), shape.layer_norm()
        self.pooler, self.match_norm = Linear(width, width), shape.layer_norm()
        self.refine, self.state_norm = Linear(2 * width, width), shape.layer_norm()

    def begin(self, system: Fusion, texts: Stream) -> tuple[Stream, Tensor]:
        read = texts.with_values(cast(RegionBert, system).stack(texts))
        return read.only(read.layout.positions > 0), take(read.values, read.layout.firsts)

    def forward(self, system: Fusion, texts: Stream, states: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
        stack, counts = cast(RegionBert, system).stack, sight.options.lengths
        states = self.action_norm(self.after_action(torch.cat([states, direction_code(sight.last_turns)], 1)))
        options = self._options(system, sight)
        tokens = join(one_each(states), options)
        context = Consulting(tokens.layout, texts, stack.heads)
        states = stack.read(round_rows(tokens.values), context, tokens.layout.firsts)[: len(counts)]
        keys = context.key_grid.layout
        to_options = take(context.scores, np.setdiff1d(keys.heads(counts + 1), keys.firsts))
        to_words = take(context.scores, keys.tails(texts.layout.lengths))
        matched = self.match_norm(attended(texts, to_words) * attended(options, to_options))
        return to_options, self.state_norm(self.refine(torch.cat([self.pooler(states).tanh(), matched], 1)))

    def _options(self, system: Fusion, sight: Sight) -> Stream:
        """Each is the view that way. To stop is a view of zeros."""
        features, boxes = (take(sight.views[name].values, sight.rows) for name in ("features", "boxes"))
        shown = {"features": features.masked_fill(sight.is_stop, 0), "boxes": boxes, ANGLES: sight.angles}
        encoded = system.encode_images({name: Stream(one, sight.options) for name, one in shown.items()})
        return Stream(take(encoded.values, encoded.layout.tails(sight.options.lengths)), sight.options)


class RecurrentVlnBert(Navigator, RegionBert):
    masks_instructions = False

    def build_embedder(self, shape: Shape, width: int) -> RegionEmbedder:
        return super().build_embedder(shape, width + CODE_WIDTH)

    def encode_regions(self, visual: Visual) -> Stream:
        return super().encode_regions(visual | {"features": with_directions(visual)})

    def agent(self) -> Agent:
        return Recurrence(self.text_design.shape(self.preset.width, self.preset.heads, self.preset.dropout))


SYSTEM = RecurrentVlnBert
