"""The keys and values of what has been read, so that a step computes only its new tokens.

A prompt's beams all write into one sequence, after the prompt, and a mask shows each beam its own ancestors.
So a prompt is stored once, and choosing among beams moves no keys.
"""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.streams import Layout, Stream, on_device_of, send
from vltk.nn.attention import Attention, Grid, round_rows

ROOM = 16  # keys are allotted in such blocks, since the CPU's matrix library compiles code for each shape


class Keys:
    """Keys and values that a row's beams read. States are ordered by row."""

    def __init__(self, layout: Layout, heads: int, device: torch.device) -> None:
        self.grid, self.heads = Grid(layout, heads, device), heads
        self.stored: dict[Attention, Tensor] = {}  # each [2, rows, heads, room, head size]
        padding = np.arange(self.grid.longest) >= layout.lengths[:, None, None]
        self.hidden = send(torch.from_numpy(padding), device)  # [rows, beams, keys]
        self.bias = _as_bias(self.hidden)

    def keep(self, rows: np.ndarray) -> None:
        chosen = on_device_of(self.hidden, rows)
        self.hidden, self.bias = self.hidden[chosen], self.bias[chosen]
        for attention, stored in self.stored.items():
            self.stored[attention] = stored.index_select(1, chosen)

    def _project(self, attention: Attention, states: Tensor) -> Tensor:
        """[3, rows, heads, tokens of a row, head size]."""
        projected, size = attention.qkv(states), states.shape[1] // self.heads
        return projected.view(len(self.hidden), -1, 3, self.heads, size).permute(2, 0, 3, 1, 4)

    def _read(self, attention: Attention, query: Tensor, bias: Tensor | None = None) -> Tensor:
        key, value = self.stored[attention].unbind()
        self.bias = self.bias.to(query.dtype)
        mixed = attention.weigh(query, key, value, self.bias if bias is None else self.bias + bias)
        return mixed.transpose(1, 2).reshape(-1, self.heads * query.shape[3])


class Memory(Keys):
    """An encoder's states. A layer projects them when it first runs, which is when FSDP has its weights."""

    def __init__(self, memory: Stream, heads: int) -> None:
        super().__init__(Layout(memory.layout.lengths), heads, memory.values.device)
        self.states, self.rows = round_rows(memory.values), np.arange(len(memory.layout))

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self.rows = self.rows[rows]

    def attend(self, attention: Attention, states: Tensor) -> Tensor:
        if attention not in self.stored:
            stored = torch.stack(attention.project(self.states, self.grid).padded[1:])
            self.stored[attention] = stored.index_select(1, on_device_of(stored, self.rows))
        return self._read(attention, self._project(attention, states)[0])


class Cache(Keys):
    """It first attends to the prompts, if they are not empty, and then step by step."""

    _writing: slice | None = None

    def step(self, tokens: int, beams: int, unseen: int = 0) -> Self:
        """For states that are [rows, tokens, beams], flat. The last `unseen` tokens are not kept."""
        rows, _, filled = self.hidden.shape
        places = torch.arange(tokens * beams, device=self.hidden.device)
        among_new = (places > places[:, None]) | (places % beams != places[:, None] % beams)
        earlier = self.hidden.expand(-1, beams, -1).repeat(1, tokens, 1)
        hidden = torch.cat([earlier, among_new.expand(rows, -1, -1)], 2)
        self._writing, room = slice(filled, hidden.shape[2]), self.bias.shape[3]
        if hidden.shape[2] > room:
            room = -(-(hidden.shape[2] + filled // 8) // ROOM) * ROOM
        self.bias = _as_bias(F.pad(hidden, (0, room - hidden.shape[2]), value=True))
        self.hidden = hidden[:, -beams:, : filled + (tokens - unseen) * beams]
        return self

    def attend(self, attention: Attention, states: Tensor, pattern: Tensor | None = None) -> Tensor:
        """With a `pattern`, a key's slot must be its position: prompts are equally long, with one beam."""
        if self._writing is None:
            projected = attention.project(states, self.grid)
            self.stored[attention] = torch.stack(projected.padded[1:])
            return attention.mix(projected, projected, self.grid.cut(pattern))
        new, room = self._project(attention, states), self.bias.shape[3]
        stored = self.stored[attention] if attention in self.stored else new[1:, :, :, :0]
        if stored.shape[3] < room:
            self.stored[attention] = stored = F.pad(stored, (0, 0, 0, room - stored.shape[3]))
        stored[:, :, :, self._writing] = new[1:]
        bias = None if pattern is None else F.pad(pattern[self._writing], (0, room - len(pattern)))
        return self._read(attention, new[0], bias)

    def follow(self, parents: Tensor) -> None:
        """Beam j of row i now continues what beam `parents[i, j]` had."""
        self.hidden = self.hidden.take_along_dim(parents[..., None], 1)


def _as_bias(hidden: Tensor) -> Tensor:
    """[rows, 1, queries, keys]."""
    return torch.where(hidden[:, None], -torch.inf, 0.0)
