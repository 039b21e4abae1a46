"""Word-region alignment: the cost of the cheapest way to move a caption's words onto an image's regions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.streams import Stream, is_padding, on_device_of, padded
from vltk.objectives.losses import Loss

ITERATIONS, PROXIMITY = 50, 0.5


def alignment(words: Stream, regions: Stream, matched: np.ndarray) -> Loss:
    """Matched pairs are drawn together, and the others pushed apart."""
    rows, columns = (padded(side.with_values(F.normalize(side.values.float()))) for side in (words, regions))
    cost = 1 - rows @ columns.mT
    has_word, has_region = (~is_padding(side.layout, cost) for side in (words, regions))
    distances = (cost * plan(cost.detach(), has_word, has_region)).sum((1, 2))
    return Loss(
        distances @ on_device_of(distances, np.where(matched, 1, -1).astype(np.float32)), len(matched)
    )


def plan(cost: Tensor, has_row: Tensor, has_column: Tensor) -> Tensor:
    """IPOT (Xie et al., 2018) with uniform marginals: [pairs, rows, columns], with nothing on padding."""
    kernel = (-cost / PROXIMITY).exp() * (has_row[:, :, None] & has_column[:, None])
    rows, columns = has_row.sum(1, keepdim=True)[..., None], has_column.sum(1, keepdim=True)[..., None]
    # Added to the divisors of padding, which would be zero.
    no_row, no_column = (~has_row)[:, :, None].float(), (~has_column)[:, None].float()
    moved, column_scale = torch.ones_like(cost), has_column[:, None] / columns
    for _ in range(ITERATIONS):
        moved.mul_(kernel)
        row_scale = (rows * (moved * column_scale).sum(2, keepdim=True) + no_row).reciprocal_()
        column_scale = (columns * moved.mul_(row_scale).sum(1, keepdim=True) + no_column).reciprocal_()
        # Mass that has all but vanished would otherwise become subnormal, which a CPU computes slowly.
        F.threshold(moved.mul_(column_scale), 1e-30, 0, inplace=True)
    return moved
