"""Co-attention whose two directions share no weights: ViLBERT's, between unequal widths, and METER's.

Both are post-norm. As in `encoders`, the last layer does no work for tokens that are not in `keep`.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream, take
from vltk.nn.attention import Attention, Grid, Projected, round_rows
from vltk.nn.encoders import UNREAD, CoAttention, Layer, Residual, Stack, Stage
from vltk.nn.layers import Linear, Shape

Keep = np.ndarray | None
SIDES = ((0, 1), (1, 0))  # a stream, and the one that it reads


@dataclass
class Meeting:
    """A `Context` for streams that are already projected, since each also serves the other direction."""

    queries: Projected
    keys: Projected

    def attend(self, attention: Attention, states: Tensor) -> Tensor:
        return attention.mix(self.queries, self.keys)


class BridgeLayer(nn.Module):
    """ViLBERT's: each stream's queries read the other's keys and values, in the regions' width and heads."""

    def __init__(self, text: Shape, regions: Shape) -> None:
        super().__init__()
        words = Layer(text)
        words.attention.qkv = Linear(text.width, 3 * regions.width)
        words.attention.out = text.output(regions.width)
        self.sides = nn.ModuleList([words, Layer(regions)])

    def forward(self, states: list[Tensor], grids: list[Grid], keep: list[Keep]) -> list[Tensor]:
        sides = cast(list[Layer], self.sides)
        projected = [side.attention.project(states[at], grids[at]) for at, side in enumerate(sides)]
        results = [one[:0] for one in states]
        for this, other in SIDES:
            if keep[this] is not UNREAD:
                results[this] = sides[this](states[this], Meeting(projected[this], projected[other]))
        return results


class Bridges(Stage):
    """A bridge before each of the last layers of two stacks, which stay whole for a tower to fill."""

    def __init__(self, text: Shape, regions: Shape, depth: int) -> None:
        super().__init__()
        self.heads = regions.heads
        self.layers = nn.ModuleList(BridgeLayer(text, regions) for _ in range(depth))

    def forward(self, streams: list[Stream], keep: list[np.ndarray], stacks: list[Stack]) -> list[Tensor]:
        """Each list has the text's and then the regions'. Sequence i of one meets sequence i of the other."""
        if self.is_skipped:
            return [take(one.values, rows) for one, rows in zip(streams, keep, strict=True)]
        states, device = [round_rows(one.values) for one in streams], streams[0].values.device
        bridged = [Grid(one.layout, self.heads, device) for one in streams]
        own = [Grid(streams[0].layout, stacks[0].heads, device), bridged[1]]
        for at, bridge in enumerate(self.layers, -len(self.layers)):
            wanted: list[Keep] = [*keep] if at == -1 else [None, None]
            states = list(self.run(bridge, states, bridged, wanted))
            for side, rows in enumerate(wanted):
                if rows is not UNREAD:
                    states[side] = self.run(stacks[side].layers[at], states[side], own[side], rows)
        return [one[: len(rows)] for one, rows in zip(states, keep, strict=True)]


class MeterSide(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention, self.around_attention = Attention(shape), Residual(shape)
        self.cross = Layer(shape)
        del self.cross.attention.qkv  # whose parts read different states
        self.query = Linear(shape.width, shape.width)
        self.offer = Linear(shape.width, 2 * shape.width)  # keys and values, for the other stream's queries

    def attend(self, states: Tensor, grid: Grid) -> Tensor:
        return self.around_attention.leave(states, self.attention.out(grid.attend(self.attention, states)))


class MeterLayer(nn.Module):
    """Self-attention, cross-attention to the other stream as it entered the layer, then a network."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.sides = nn.ModuleList([MeterSide(shape), MeterSide(shape)])

    def forward(
        self, states: list[Tensor], grids: list[Grid], keep: list[Keep], origins: object = None
    ) -> list[Tensor]:
        sides, attended, projected = cast(list[MeterSide], self.sides), [], []
        for side, one, grid, rows in zip(sides, states, grids, keep, strict=True):
            offered = side.offer(one)
            attended.append(one if rows is UNREAD else side.attend(one, grid))
            queries = offered.new_zeros(one.shape) if rows is UNREAD else side.query(attended[-1])
            projected.append(Projected(torch.cat([queries, offered], 1), grid))
        results = [one[:0] for one in states]
        for this, other in SIDES:
            if keep[this] is not UNREAD:
                meeting = Meeting(projected[this], projected[other])
                results[this] = sides[this].cross(attended[this], meeting, keep[this])
        return results


class MeterFusion(CoAttention):
    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__(shape, depth=0)
        self.layers.extend(MeterLayer(shape) for _ in range(depth))
