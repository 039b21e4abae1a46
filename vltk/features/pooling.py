"""One vector for each box: the mean of its RoIAlign, as a single matrix product."""

import math

import torch
from torch import Tensor

from vltk.features.interface import Size

BINS = 7  # RoIAlign's output is BINS x BINS


def pool_boxes(maps: Tensor, boxes_in_cells: Tensor) -> Tensor:
    """Pool [..., height, width, channels] over [..., boxes, 4] into [..., boxes, channels].

    This equals torchvision's `roi_align(output_size=7, aligned=True)` averaged over its bins. A
    bilinear sample is a weight per row times a weight per column, and so is the mean of a grid
    of them. A box without area, which torchvision pools to zero, is sampled where it lies.
    """
    height, width = maps.shape[-3:-1]
    left, top, right, bottom = boxes_in_cells.unbind(-1)
    rows, columns = cell_shares(top, bottom, height), cell_shares(left, right, width)
    shares = rows[..., :, None] * columns[..., None, :]  # [..., boxes, height, width]
    return shares.flatten(-2) @ maps.flatten(-3, -2).float()


def cell_shares(start: Tensor, end: Tensor, cells: int) -> Tensor:
    """[..., cells]: each cell's share in the mean of evenly spaced samples along one axis."""
    start, length = start[..., None], (end - start)[..., None]
    samples = BINS * (length / BINS).ceil().clamp(min=1)  # at least one to a cell
    # A box can overhang the map by part of a cell, where a network rounds its sides down.
    steps = torch.arange(BINS * math.ceil((cells + 1) / BINS), device=start.device) + 0.5
    points = (start + steps * length / samples - 0.5).clamp(0, cells - 1)
    distances = (points[..., None] - torch.arange(cells, device=start.device)).abs()
    return ((1 - distances).relu() * ((steps < samples) / samples)[..., None]).sum(-2)


def stride_of(size: Size, cells: Size) -> tuple[float, float]:
    """Pixels to a cell, down and across: a power of two, if halving and rounding the sides gives `cells`."""
    stride = 2 ** round(math.log2(max(size) / max(cells)))
    for candidate in (stride, 2 * stride):
        if all(abs(side / candidate - count) < 1 for side, count in zip(size, cells, strict=True)):
            return candidate, candidate
    return size[0] / cells[0], size[1] / cells[1]
