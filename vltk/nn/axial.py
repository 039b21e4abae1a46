"""DALL-E's sparse attention: in each layer a code reads all the text, but only some of the earlier codes."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vltk.nn.attention import Attention, Context, Grid
from vltk.nn.decoding.cache import Cache
from vltk.nn.encoders import Stack
from vltk.nn.layers import Shape

ROW, COLUMN, WINDOW = range(3)


def mask_of_layer(number: int, depth: int) -> int:
    """Counting from 0."""
    return WINDOW if number == depth - 1 else COLUMN if number % 4 == 1 else ROW


def patterns(text_length: int, side: int, window: int) -> Tensor:
    """[3, queries, keys] biases over a text and then a grid. Rows and windows wrap round its edges."""
    cells, reach = side * side, window // 2
    back = np.arange(cells)  # how many cells before the query's own
    in_window = np.arange(reach + 1)[:, None] * side + np.arange(-reach, reach + 1)
    is_read = np.stack([back <= side, back % side == 0, np.isin(back, in_window)])
    biases = np.zeros((3, text_length + cells, text_length + cells), np.float32)
    # What lies ahead is hidden already, since the tokens are causal.
    biases[:, text_length:, text_length:][~is_read[:, abs(back[:, None] - back)]] = -np.inf
    return torch.from_numpy(biases)


@dataclass
class Patterned:
    context: Grid | Cache
    pattern: Tensor

    def attend(self, attention: Attention, states: Tensor) -> Tensor:
        if isinstance(self.context, Cache):
            return self.context.attend(attention, states, self.pattern)
        projected = attention.project(states, self.context)
        return attention.mix(projected, projected, self.context.cut(self.pattern))


class AxialStack(Stack):
    """For causal sequences that begin with exactly `text_length` tokens of text."""

    patterns: Tensor

    def __init__(self, shape: Shape, depth: int, text_length: int, side: int, window: int) -> None:
        super().__init__(shape, depth)
        self.register_buffer("patterns", patterns(text_length, side, window), persistent=False)

    def read(self, states: Tensor, context: Context, keep: np.ndarray | None = None) -> Tensor:
        for number, layer in enumerate(self.layers):
            pattern = self.patterns[mask_of_layer(number, len(self.layers))]
            sparse = Patterned(cast(Grid | Cache, context), pattern)
            states = self.run(layer, states, sparse, keep if layer is self.layers[-1] else None)
        return self.final_norm(states)
