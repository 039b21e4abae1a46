"""Where a token is, as sines or as a bias on attention."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Layout, on_device_of
from vltk.nn.attention import Attention, Grid

WORD, CELL, OTHER = KINDS = range(3)


def sines(values: Tensor, width: int, slowest: float = 10_000) -> Tensor:
    """[rows, width]: each column of `values` gets an equal share of sines, and then as many cosines."""
    count = -(-width // (2 * values.shape[1]))
    angles = values.float()[..., None] * slowest ** -(torch.arange(count, device=values.device) / count)
    return torch.cat([angles.sin(), angles.cos()], 2).flatten(1)[:, :width]


class RelativeBias(nn.Module):
    """For each layer and head, a learned bias for each offset between two words, or between two cells.

    Any other two tokens have a bias for their two kinds.
    """

    def __init__(self, layers: int, heads: int, words: int, grid: int) -> None:
        super().__init__()
        self.words, self.grid, self.heads = words, grid, heads
        entries = len(KINDS) ** 2 + (2 * words - 1) + (2 * grid - 1) ** 2
        self.tables = nn.Parameter(torch.zeros(layers, heads, entries))

    def contexts(self, layout: Layout, kinds: np.ndarray, numbers: np.ndarray) -> list["Biased"]:
        """One for each layer. A word's number is its position, and cells are numbered row by row."""
        rows = layout.padded_rows()
        side, farthest = 2 * self.grid - 1, self.words - 1
        # Spread out so that each offset in rows and columns is another difference.
        spread = np.where(kinds == CELL, numbers // self.grid * side + numbers % self.grid, numbers)
        kind, place = (on_device_of(self.tables, one[rows]) for one in (kinds, spread))
        pairs, offsets = len(KINDS) * kind[:, :, None] + kind[:, None], place[:, :, None] - place[:, None]
        of_words = len(KINDS) ** 2 + farthest + offsets.clamp(-farthest, farthest)
        of_cells = len(KINDS) ** 2 + 2 * farthest + 1 + side**2 // 2 + offsets
        entries = torch.where(pairs == (len(KINDS) + 1) * WORD, of_words, pairs)
        entries = torch.where(pairs == (len(KINDS) + 1) * CELL, of_cells, entries)
        grid = Grid(layout, self.heads, self.tables.device)
        return [Biased(grid, table, entries) for table in self.tables]


@dataclass
class Biased:
    grid: Grid
    table: Tensor  # [heads, entries]
    entries: Tensor  # [sequences, queries, keys]

    def attend(self, attention: Attention, states: Tensor) -> Tensor:
        bias = self.table.index_select(1, self.entries.flatten()).unflatten(1, self.entries.shape)
        projected = attention.project(states, self.grid)
        return attention.mix(projected, projected, bias.transpose(0, 1))
