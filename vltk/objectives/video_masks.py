"""VIOLET's two ways to choose what is masked: in blocks that last, or by the attention that it is paid."""

import numpy as np
import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of
from vltk.nn.attention import Attention, Grid, round_rows
from vltk.nn.encoders import Stack
from vltk.objectives.masking import ranks_within

BLOCKS = 32  # drawn for each video, of which the first few are needed
WIDEST_BLOCK = 3 / 7  # of a frame's side


def first_blocks(batch: Batch, frames: Layout, grid: int) -> np.ndarray:
    """[frames * patches]: which of its video's random blocks is the first that holds each patch.

    A block is a rectangle that stays in place for some frames, so the next frame does not give it away.
    """
    lots = batch.draws.uniform(
        "video block", batch.places[:, None, None], np.arange(BLOCKS)[:, None], np.arange(6)
    )
    sides = np.stack(np.broadcast_arrays(frames.lengths, grid, grid), 1)[:, None]  # [videos, 1, 3]
    most = np.concatenate([sides[..., :1] - 1, np.round(WIDEST_BLOCK * sides[..., 1:])], 2).clip(1)
    sizes = 1 + (lots[..., :3] * most).astype(int)
    starts = (lots[..., 3:] * (sides - sizes + 1)).astype(int)
    frame, row, column = np.indices((frames.offsets[-1], grid, grid)).reshape(3, -1)
    offsets = np.stack([frames.positions[frame], row, column], 1)[:, None] - starts[frames.owners[frame]]
    inside = ((offsets >= 0) & (offsets < sizes[frames.owners[frame]])).all(2)  # [patches, blocks]
    return np.where(inside.any(1), inside.argmax(1), BLOCKS)


def by_weight(weights: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Keys whose lowest few are a draw without replacement, in proportion to `weights`."""
    return -np.log1p(-lots) / weights.clip(1e-30)


def lowest(layout: Layout, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return ranks_within(layout, keys) < counts[layout.owners]


class _Watched(Grid):
    received: Tensor | float = 0  # [sequences, longest]

    def attend(self, attention: Attention, states: Tensor, pattern: Tensor | None = None) -> Tensor:
        assert pattern is None, "a plain stack has none"
        projected = attention.project(states, self)
        query, key, _ = projected.padded
        scores = (query @ key.mT).float() * query.shape[-1] ** -0.5
        shares = (scores if self.padding.bias is None else scores + self.padding.bias).softmax(-1).mean(1)
        is_real = on_device_of(shares, np.arange(self.longest) < self.layout.lengths[:, None])
        self.received = self.received + (shares * is_real[..., None]).sum(1)
        return attention.mix(projected, projected)


@torch.no_grad()
def attention_received(stack: Stack, stream: Stream) -> np.ndarray:
    """[tokens]: the mean over heads, and the sum over layers and queries."""
    if stack.is_skipped:
        return np.ones(len(stream.values))
    grid = _Watched(stream.layout, stack.heads, stream.values.device)
    stack.read(round_rows(stream.values), grid, stream.layout.firsts)
    return torch.as_tensor(grid.received).cpu().numpy()[stream.layout.owners, stream.layout.positions]
