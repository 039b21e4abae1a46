"""A stack whose attention is shared, and whose feed-forward networks each serve one modality."""

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream, take
from vltk.nn.attention import Attention, Context, round_rows
from vltk.nn.encoders import Residual, Stage
from vltk.nn.layers import Linear, Shape, activate
from vltk.nn.places import WORD, RelativeBias

TEXT, VISION, JOINT = range(3)


class Expert(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.activation, self.around = shape.activation, Residual(shape)
        self.widen, self.narrow = Linear(shape.width, shape.inner), shape.output(shape.inner)

    def forward(self, states: Tensor) -> Tensor:
        rounded = round_rows(states)
        update = self.narrow(activate(self.widen(self.around.enter(rounded)), self.activation))
        return self.around.leave(rounded, update)[: len(states)]


class MultiwayLayer(nn.Module):
    def __init__(self, shape: Shape, has_joint: bool) -> None:
        super().__init__()
        self.attention, self.around_attention = Attention(shape), Residual(shape)
        self.experts = nn.ModuleList(Expert(shape) for _ in range(2 + has_joint))

    def forward(
        self, states: Tensor, context: Context, sides: np.ndarray, fusing: bool, keep: np.ndarray
    ) -> Tensor:
        mixed = context.attend(self.attention, self.around_attention.enter(round_rows(states)))
        update = self.attention.out(round_rows(take(mixed, keep)))[: len(keep)]
        states, sides = self.around_attention.leave(take(states, keep), update), sides[keep]
        if fusing and len(self.experts) > JOINT:
            return self.experts[JOINT](states)
        parts = [self.experts[side](take(states, np.flatnonzero(sides == side))) for side in (TEXT, VISION)]
        return take(torch.cat(parts), sides.argsort(kind="stable").argsort())


class Multiway(Stage):
    """The last `joint_layers` have a third expert, which takes every token when the two sides are fused."""

    def __init__(self, shape: Shape, depth: int, joint_layers: int, words: int, grid: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MultiwayLayer(shape, at >= depth - joint_layers) for at in range(depth))
        self.offsets = RelativeBias(depth, shape.heads, words, grid)
        self.final_norm = shape.layer_norm()

    def forward(
        self, stream: Stream, kinds: np.ndarray, numbers: np.ndarray, fusing: bool, keep: np.ndarray
    ) -> Tensor:
        """The states of the tokens in `keep`. See `RelativeBias` for `kinds` and `numbers`."""
        if self.is_skipped:
            return self.final_norm(take(stream.values, keep))
        states, sides, every = stream.values, np.where(kinds == WORD, TEXT, VISION), np.arange(len(kinds))
        for layer, context in zip(
            self.layers, self.offsets.contexts(stream.layout, kinds, numbers), strict=True
        ):
            states = self.run(
                layer, states, context, sides, fusing, keep if layer is self.layers[-1] else every
            )
        return self.final_norm(states)
