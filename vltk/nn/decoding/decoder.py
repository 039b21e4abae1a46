"""A causal stage that also reads the states of an encoder."""

import numpy as np
from torch import Tensor, nn

from vltk.batches.streams import CAUSAL, Layout, Stream, take
from vltk.nn.attention import Across, Attention, Context, Grid, round_rows
from vltk.nn.encoders import Layer, Residual, Stage
from vltk.nn.layers import Shape


class DecoderLayer(nn.Module):
    """Self-attention, then a layer whose attention reads the memory."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention, self.around_attention = Attention(shape), Residual(shape)
        self.cross = Layer(shape)

    def forward(self, states: Tensor, own: Context, memory: Context) -> Tensor:
        mixed = own.attend(self.attention, self.around_attention.enter(states))
        return self.cross(self.around_attention.leave(states, self.attention.out(mixed)), memory)


class Decoder(Stage):
    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__()
        self.heads = shape.heads
        self.layers = nn.ModuleList(DecoderLayer(shape) for _ in range(depth))
        self.final_norm = shape.layer_norm() if shape.norm == "pre" else nn.Identity()

    def forward(self, text: Stream, memory: Stream, keep: np.ndarray | None = None) -> Tensor:
        """The states of the tokens in `keep`, or of all. Each text reads the memory in its place."""
        states, device = text.values, text.values.device
        if self.is_skipped:
            states = self.final_norm(states)
        else:
            own = Grid(Layout(text.layout.lengths, np.full(len(states), CAUSAL)), self.heads, device)
            read = Grid(Layout(memory.layout.lengths), self.heads, device)
            states = self.read(round_rows(states), own, Across(own, round_rows(memory.values), read))
        return states[: len(text.values)] if keep is None else take(states, keep)

    def read(self, states: Tensor, own: Context, memory: Context) -> Tensor:
        for layer in self.layers:
            states = self.run(layer, states, own, memory)
        return self.final_norm(states)
