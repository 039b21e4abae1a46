"""A stack whose feed-forward networks are sparse mixtures of experts."""

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import take
from vltk.nn.attention import Attention, Context, round_rows
from vltk.nn.encoders import Residual, Stack
from vltk.nn.layers import Linear, Shape


class Experts(nn.Module):
    """Each token goes through the `active` networks that a router likes best, weighted by its softmax.

    An expert has no limit on its tokens, so a token's result does not depend on the rest of its batch.
    """

    def __init__(self, shape: Shape, count: int, active: int) -> None:
        super().__init__()
        self.active, self.activation = active, shape.activation
        self.router = Linear(shape.width, count, bias=False)
        self.widen = nn.ModuleList(Linear(shape.width, shape.inner) for _ in range(count))
        self.narrow = nn.ModuleList(shape.output(shape.inner) for _ in range(count))

    def forward(self, states: Tensor) -> Tensor:
        gates, chosen = self.router(states).float().softmax(1).topk(self.active)  # [tokens, active]
        choices = chosen.flatten().cpu().numpy()
        order, counts = choices.argsort(kind="stable"), np.bincount(choices, minlength=len(self.widen))
        shares = take(states, order // self.active).split(counts.tolist())
        # An expert with no token runs too, so that every rank has a gradient for every weight.
        results = [
            narrow(widen(round_rows(share), self.activation))[: len(share)]
            for share, widen, narrow in zip(shares, self.widen, self.narrow, strict=True)
        ]
        each = take(torch.cat(results), order.argsort()).unflatten(0, gates.shape)
        return (each * gates[..., None].to(each.dtype)).sum(1)


class SparseLayer(nn.Module):
    def __init__(self, shape: Shape, experts: int, active: int) -> None:
        super().__init__()
        self.attention, self.around_attention = Attention(shape), Residual(shape)
        self.experts, self.around_network = Experts(shape, experts, active), Residual(shape)

    def forward(self, states: Tensor, context: Context, keep: np.ndarray | None = None) -> Tensor:
        mixed = context.attend(self.attention, self.around_attention.enter(states))
        if keep is not None:
            states, mixed = round_rows(take(states, keep)), round_rows(take(mixed, keep))
        states = self.around_attention.leave(states, self.attention.out(mixed))
        return self.around_network.leave(states, self.experts(self.around_network.enter(states)))


class SparseStack(Stack):
    def __init__(self, shape: Shape, depth: int, experts: int, active: int) -> None:
        super().__init__(shape, 0)
        self.layers.extend(SparseLayer(shape, experts, active) for _ in range(depth))
