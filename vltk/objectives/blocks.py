"""Masking rectangles of an image, as BEiT does, since a lone patch is easily guessed from its neighbours."""

import numpy as np

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream
from vltk.objectives.masking import ranks_within

BLOCKS = 16  # drawn for each image, of which the first few are needed
LEAST_AREA = 16 / 196
LEAST_PROPORTION = 0.3


def choose_blocks(batch: Batch, boxes: Stream, rate: float) -> np.ndarray:
    """`rate` of each image's regions: those whose centres lie in one random rectangle, then in the next."""
    layout, corners = boxes.layout, boxes.values.float().cpu().numpy()
    where = batch.places[:, None, None], np.arange(BLOCKS)[:, None], np.arange(4)
    lots = batch.draws.uniform("block", *where)  # [images, blocks, 4]
    areas = LEAST_AREA + lots[..., :1] * max(rate - LEAST_AREA, 0)
    proportions = LEAST_PROPORTION ** (2 * lots[..., 1:2] - 1)
    sides = np.sqrt(areas * proportions ** np.array([1, -1])).clip(max=1)
    starts = lots[..., 2:] * (1 - sides)
    offsets = (corners[:, None, :2] + corners[:, None, 2:]) / 2 - starts[layout.owners]
    inside = ((offsets >= 0) & (offsets <= sides[layout.owners])).all(2)  # [regions, blocks]
    first_block = np.where(inside.any(1), inside.argmax(1), BLOCKS)
    return ranks_within(layout, first_block) < np.ceil(rate * layout.lengths)[layout.owners]
