"""The boxes of a grid's cells."""

import numpy as np

from vltk.features.interface import Size
from vltk.features.preprocessing import Box

WHOLE: Box = (0, 0, 1, 1)


def cell_boxes(
    cells: Size, window: Box = WHOLE, pooled: Size | None = None, share: tuple[float, float] | None = None
) -> np.ndarray:
    """[rows * columns, 4], row by row, for a map of `cells` over the `window` of an image.

    A cell of the `pooled` grid spans the cells that adaptive pooling averages. `share` is how much of the
    window's height and width a cell takes, if the cells do not divide it evenly.
    """
    spans = []
    for axis, (start, end) in enumerate([window[1::2], window[0::2]]):
        count = cells[axis]
        bins = pooled[axis] if pooled else count
        places = np.arange(bins)
        edges = np.stack([places * count // bins, -(-(places + 1) * count // bins)], 1)
        spans.append(start + (end - start) * np.minimum(edges * (share[axis] if share else 1 / count), 1))
    down, across = spans
    boxes = np.empty((len(down), len(across), 4), np.float32)
    boxes[..., 0::2], boxes[..., 1::2] = across[None], down[:, None]
    return boxes.reshape(-1, 4)
