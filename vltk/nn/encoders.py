"""Encoder stages: a stack over one stream, and co-attention between two.

Each takes `keep`, the tokens whose final states will be read. Its last layer does no work for the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltk.batches.streams import Stream, take
from vltk.nn.attention import Attention, Context, Grid, Projected, round_rows
from vltk.nn.layers import Dropout, Linear, Shape

UNREAD = np.empty(0, np.int64)  # as `keep`, for a stream that no batch will ever read
MOST_VARIANTS = 64  # of a compiled layer: by its width, its input's type, and what needs a gradient
FIRST_UPDATE_GAIN = 0.1  # of a sandwich norm: at 1, the first update would drown the embeddings

Origin = tuple[Tensor, np.ndarray] | None  # see `Stream.copies_of`

_are_layers_skipped = ContextVar("are_layers_skipped", default=False)


@contextmanager
def skipping_layers() -> Iterator[None]:
    """Stages return their input, so that a model says cheaply how many targets a batch has."""
    token = _are_layers_skipped.set(True)
    try:
        yield
    finally:
        _are_layers_skipped.reset(token)


def are_layers_skipped() -> bool:
    return _are_layers_skipped.get()


class Residual(nn.Module):
    """A sublayer's norm, dropout and skip connection."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm_first = shape.norm != "post"
        self.norm = shape.layer_norm()
        self.update_norm = shape.layer_norm() if shape.norm == "sandwich" else None
        if self.update_norm is not None:
            nn.init.constant_(self.update_norm.weight, FIRST_UPDATE_GAIN)
        self.dropout = Dropout(shape.dropout)

    def enter(self, states: Tensor) -> Tensor:
        return self.norm(states) if self.norm_first else states

    def leave(self, states: Tensor, update: Tensor) -> Tensor:
        states = self.dropout(update if self.update_norm is None else self.update_norm(update), onto=states)
        return states if self.norm_first else self.norm(states)


class Layer(nn.Module):
    """Attention, then a feed-forward network."""

    is_compiled = False

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.activation = shape.activation
        self.attention, self.around_attention = Attention(shape), Residual(shape)
        self.widen, self.narrow = Linear(shape.width, shape.inner), shape.output(shape.inner)
        self.around_network = Residual(shape)

    def forward(self, states: Tensor, context: Context, keep: np.ndarray | None = None) -> Tensor:
        mixed = context.attend(self.attention, self.around_attention.enter(states))
        if keep is not None:
            states, mixed = round_rows(take(states, keep)), round_rows(take(mixed, keep))
        is_worth_it = self.is_compiled and self.training and len(states) > 1
        return (_compiled_finish() if is_worth_it else Layer.finish)(self, states, mixed)

    def finish(self, states: Tensor, mixed: Tensor) -> Tensor:
        """All that treats each token alone, and so compiles once for every layer and batch."""
        states = self.around_attention.leave(states, self.attention.out(mixed))
        hidden = self.widen(self.around_network.enter(states), self.activation)
        return self.around_network.leave(states, self.narrow(hidden))


@cache
def _compiled_finish() -> Any:
    from torch._dynamo import config

    config.optimize_ddp = False  # it splits graphs so that DDP can overlap them, but these are one layer each
    # Past the limit a variant runs uncompiled, with other dropout than a contrastive step's first pass had.
    config.recompile_limit = max(config.recompile_limit, MOST_VARIANTS)
    return torch.compile(Layer.finish, dynamic=True)


class Stage(nn.Module):
    layers: nn.ModuleList
    recomputes = False

    @property
    def is_skipped(self) -> bool:
        return are_layers_skipped()

    def run(self, layer: nn.Module, *inputs: Any) -> Any:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)


def set_execution(model: nn.Module, recompute: bool, compiled: bool = False) -> None:
    for module in model.modules():
        if isinstance(module, Stage):
            module.recomputes = recompute
        if isinstance(module, Layer):
            module.is_compiled = compiled


class Stack(Stage):
    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__()
        self.heads = shape.heads
        self.layers = nn.ModuleList(Layer(shape) for _ in range(depth))
        self.final_norm = nn.Identity() if shape.norm == "post" else shape.layer_norm()

    def forward(self, stream: Stream, keep: np.ndarray | None = None) -> Tensor:
        """The states of the tokens in `keep`, or of all."""
        if self.is_skipped:
            return self.final_norm(_kept(stream, keep))
        states, grid = round_rows(stream.values), Grid(stream.layout, self.heads, stream.values.device)
        return _unrounded(self.read(states, grid, keep), grid, keep)

    def partway(self, stream: Stream, span: slice, keep: np.ndarray | None = None) -> Tensor:
        """As `forward`, through some of the layers, and without the final norm."""
        if self.is_skipped or keep is UNREAD:
            return _kept(stream, keep)
        states, grid = round_rows(stream.values), Grid(stream.layout, self.heads, stream.values.device)
        layers = list(self.layers)[span]
        for layer in layers:
            states = self.run(layer, states, grid, keep if layer is layers[-1] else None)
        return _unrounded(states, grid, keep) if layers else _kept(stream, keep)

    def read(self, states: Tensor, context: Context, keep: np.ndarray | None = None) -> Tensor:
        for layer in self.layers:
            states = self.run(layer, states, context, keep if layer is self.layers[-1] else None)
        return self.final_norm(states)


class CoAttentionLayer(nn.Module):
    """Each stream reads the other through one shared module, then goes through a layer of its own."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.cross, self.around_cross = Attention(shape), Residual(shape)
        self.own = nn.ModuleList([Layer(shape), Layer(shape)])

    def forward(
        self,
        states: list[Tensor],
        grids: list[Grid],
        keep: list[np.ndarray | None],
        origins: Sequence[Origin] = (None, None),
    ) -> list[Tensor]:
        projected = list(map(self._project, states, grids, origins))
        results = []
        for this, other in ((0, 1), (1, 0)):
            if keep[this] is UNREAD:
                results.append(states[this].new_empty(0, states[this].shape[1]))
                continue
            mixed = self.cross.mix(projected[this], projected[other])
            informed = self.around_cross.leave(states[this], self.cross.out(mixed))
            results.append(self.own[this](informed, grids[this], keep[this]))
        return results

    def _project(self, states: Tensor, grid: Grid, origin: Origin) -> Projected:
        """A text or an image that is in many pairs is projected once."""
        if origin is None or self.training:
            return self.cross.project(self.around_cross.enter(states), grid)
        distinct, rows = origin
        rows = np.pad(rows, (0, len(states) - len(rows)))
        return Projected(take(self.cross.qkv(self.around_cross.enter(round_rows(distinct))), rows), grid)


class CoAttention(Stage):
    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__()
        self.heads = shape.heads
        self.layers = nn.ModuleList(CoAttentionLayer(shape) for _ in range(depth))

    def forward(
        self, text: Stream, vision: Stream, keep_text: np.ndarray | None, keep_vision: np.ndarray | None
    ) -> list[Tensor]:
        """Sequence i of `text` meets sequence i of `vision`. Returns the kept states of each."""
        if self.is_skipped:
            return [_kept(text, keep_text), _kept(vision, keep_vision)]
        states = [round_rows(text.values), round_rows(vision.values)]
        grids = [Grid(stream.layout, self.heads, stream.values.device) for stream in (text, vision)]
        keep = [keep_text, keep_vision]
        origins = text.copies_of, vision.copies_of
        for layer in self.layers:
            states = self.run(
                layer, states, grids, keep if layer is self.layers[-1] else [None, None], origins
            )
            origins = None, None
        return list(map(_unrounded, states, grids, keep))


def _kept(stream: Stream, keep: np.ndarray | None) -> Tensor:
    return stream.values if keep is None else take(stream.values, keep)


def _unrounded(states: Tensor, grid: Grid, keep: np.ndarray | None) -> Tensor:
    return states[: grid.tokens if keep is None else len(keep)]
