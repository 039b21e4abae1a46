"""Multi-head attention over flat streams: the only place where anything is padded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vltk.batches.streams import CAUSAL, OPEN, UNSEEN, Layout, send
from vltk.devices import can_run_triton
from vltk.nn.layers import Dropout, Linear, Shape

if TYPE_CHECKING:
    from vltk.nn.short_attention import Side

LONGEST_SHORT, SHORT_HEAD_SIZES = 64, (16, 32, 64)
# Not cuDNN's, which builds a plan for every new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attended(NamedTuple):
    queries: Layout
    keys: Layout
    weights: Tensor  # [sequences, heads, queries, keys], padded


_recorded: ContextVar[list[Attended] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording_attention() -> Iterator[list[Attended]]:
    """The weights of all the attention inside, in turn. It must run in fp32 or on a CPU."""
    found: list[Attended] = []
    token = _recorded.set(found)
    try:
        yield found
    finally:
        _recorded.reset(token)


def round_rows(values: Tensor) -> Tensor:
    """Add rows of zeros, 2% on average, so that the count is one of 16 in each doubling.

    The CPU's matrix library compiles code for every new shape, and no two batches have as many tokens.
    """
    step = 1 << max(len(values).bit_length() - 5, 0)
    return F.pad(values, (0, 0, 0, spare)) if (spare := -len(values) % step) else values


class _Pad(torch.autograd.Function):
    """[tokens, parts * heads * size] to [parts, sequences, heads, longest, size], by one gather each way."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, padding: "Padding", parts: int) -> Tensor:
        ctx.padding, ctx.parts = padding, parts
        return padding.spread(values, parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.padding.collect(gradient, ctx.parts), None, None


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: Tensor, padding: "Padding") -> Tensor:
        ctx.padding = padding
        return padding.collect(padded, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.padding.spread(gradient, 1, zero_padding=True)[0], None


class Context(Protocol):
    """What a layer's tokens read: one another, another stream, or a cache."""

    def attend(self, attention: "Attention", states: Tensor) -> Tensor:
        """[tokens, width], before the output projection."""


class Grid:
    """A layout in the forms that attention needs, each worked out once for all the layers that use it.

    The flat tensors that it takes and gives have been through `round_rows`.
    """

    def __init__(self, layout: Layout, heads: int, device: torch.device) -> None:
        self.layout, self.heads, self.device = layout, heads, device
        self.tokens, self.longest = int(layout.offsets[-1]), int(layout.lengths.max())

    def attend(self, attention: "Attention", states: Tensor) -> Tensor:
        projected = attention.project(states, self)
        return attention.mix(projected, projected)

    def cut(self, pattern: Tensor | None) -> Tensor | None:
        """From a bias by the positions of query and key, the part that these sequences reach."""
        return None if pattern is None else pattern[: self.longest, : self.longest]

    @cached_property
    def padding(self) -> "Padding":
        return Padding(self.layout, self.heads, self.device)

    @cached_property
    def side(self) -> "Side":
        from vltk.nn.short_attention import Side

        offsets, causal = (
            torch.from_numpy(one) for one in (self.layout.offsets, self.layout.spans == CAUSAL)
        )
        marks = send(causal, self.device) if causal.any() else None
        return Side(send(offsets, self.device), marks, self.tokens, self.longest)


@dataclass
class Across:
    """Each sequence of `grid` reads its own sequence of `memory`, which has no causal tokens."""

    grid: Grid
    memory: Tensor
    memory_grid: Grid

    def attend(self, attention: "Attention", states: Tensor) -> Tensor:
        read = attention.project(self.memory, self.memory_grid)
        return attention.mix(attention.project(states, self.grid), read)


class Padding:
    """Every sequence as long as the longest, with the mask that hides what was added."""

    def __init__(self, layout: Layout, heads: int, device: torch.device) -> None:
        self.heads, self.device = heads, device
        self.sequences, self.longest = len(layout), int(layout.lengths.max())
        steps = np.arange(self.longest)
        filled = steps < layout.lengths[:, None]  # [sequences, longest]
        # Padding repeats the sequence's last token: it is masked as a key, and dropped as a query.
        tokens = layout.padded_rows()
        self._tokens = send(torch.from_numpy(tokens), device)
        slots = torch.from_numpy(layout.owners * heads * self.longest + layout.positions)
        self.tokens, self._slots = len(slots), send(round_rows(slots[:, None]), device)
        empty = np.broadcast_to(~filled[:, None], (self.sequences, heads, self.longest))
        self._empty = send(torch.from_numpy(np.flatnonzero(empty)), device)
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}

        visible = filled[:, None, :]  # [sequences, 1 or queries, keys]
        if (spans := layout.spans[tokens][:, None, :]).any():
            is_earlier = (spans == CAUSAL) & (steps < steps[:, None])
            visible = visible & ((spans == OPEN) | is_earlier | (steps == steps[:, None]))
        bias = torch.from_numpy(np.where(visible[:, None], np.float32(0), np.float32(-np.inf)))
        self.bias = None if visible.all() else send(bias, device)

    def spread(self, values: Tensor, parts: int, zero_padding: bool = False) -> Tensor:
        rows = values.reshape(len(values) * parts * self.heads, -1).index_select(0, self._index(parts)[0])
        if zero_padding:
            rows.index_fill_(0, self._empty, 0)
        return rows.view(parts, self.sequences, self.heads, self.longest, -1)

    def collect(self, padded: Tensor, parts: int) -> Tensor:
        rows = padded.reshape(-1, padded.shape[-1]).index_select(0, self._index(parts)[1])
        rows = rows.view(len(self._slots), -1)
        rows[self.tokens :] = 0
        return rows

    def _index(self, parts: int) -> tuple[Tensor, Tensor]:
        """For each padded row its flat row, and the reverse, where a row is one head of one token."""
        if parts not in self._indices:
            part = torch.arange(parts, device=self.device)[:, None]
            head = torch.arange(self.heads, device=self.device)
            spread = self._tokens[:, None] * parts * self.heads + (part * self.heads + head)[:, None, :, None]
            collect = self._slots[:, None] + (part * self.sequences * self.heads + head) * self.longest
            self._indices[parts] = spread.flatten(), collect.flatten()
        return self._indices[parts]


@dataclass
class Projected:
    values: Tensor  # [rows, 3 * width]: each token's query, key and value
    grid: Grid

    @cached_property
    def padded(self) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [sequences, heads, longest, head size]."""
        return _Pad.apply(self.values, self.grid.padding, 3).unbind()

    def is_short(self) -> bool:
        """Whether `short_attention` can take it."""
        return (
            self.values.is_cuda
            and self.values.dtype == torch.bfloat16
            and self.grid.longest <= LONGEST_SHORT
            and self.values.shape[1] // (3 * self.grid.heads) in SHORT_HEAD_SIZES
            and UNSEEN not in self.grid.layout.spans
            and can_run_triton(self.values.device)
        )


class Attention(nn.Module):
    """The projections and the mixing. Callers put them together, as self-attention or across streams."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.qkv = Linear(shape.width, 3 * shape.width)
        self.out = shape.output(shape.width)
        self.dropout = Dropout(shape.dropout)

    def project(self, values: Tensor, grid: Grid) -> Projected:
        return Projected(self.qkv(values), grid)

    def mix(self, queries: Projected, keys: Projected, bias: Tensor | None = None) -> Tensor:
        """[query tokens, width], before the output projection. `bias` is added to the padded scores."""
        if bias is None and queries.is_short() and keys.is_short():
            from vltk.nn.short_attention import ShortAttention

            sides, read = (queries.grid.side, keys.grid.side), None if keys is queries else keys.values
            rate = self.dropout.rate * self.training
            return ShortAttention.apply(queries.values, read, *sides, queries.grid.heads, rate)
        (query, _, _), (_, key, value) = queries.padded, keys.padded
        if (mask := keys.grid.padding.bias) is not None:
            bias = mask if bias is None else bias + mask
        if (recorded := _recorded.get()) is not None:
            recorded.append(Attended(queries.grid.layout, keys.grid.layout, _weights(query, key, bias)))
        return _Unpad.apply(self.weigh(query, key, value, bias), queries.grid.padding)

    def weigh(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """Over [sequences, heads, tokens, head size]."""
        bias = None if bias is None else bias.to(query.dtype)
        if query.is_cpu:  # the fused CPU kernel has no dropout, and its bf16 backward is ten times slower
            return self.dropout(_weights(query, key, bias)) @ value
        with sdpa_kernel(KERNELS):
            return F.scaled_dot_product_attention(query, key, value, bias, self.dropout.rate * self.training)


def _weights(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = (query @ key.mT).mul_(1 / math.sqrt(query.shape[-1]))
    return (scores if bias is None else scores.add_(bias)).softmax(-1)
