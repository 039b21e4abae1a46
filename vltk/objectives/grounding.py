"""MVPTR's phrase grounding, which needs no box labels: an image's own phrases lie nearest to its regions."""

import numpy as np
import torch
import torch.nn.functional as F

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of, take
from vltk.objectives.losses import Loss
from vltk.objectives.pairs import Pairs

MARGIN = 0.2
BEST_REGIONS = 3  # a phrase is scored by one of these, drawn at random


def grounding(batch: Batch, phrases: Stream, regions: Stream, pairs: Pairs) -> Loss:
    """A hinge between each image's true pair and its false one, where both have phrases."""
    owners, counts = phrases.layout.owners, phrases.layout.lengths
    steps, lengths = np.arange(regions.layout.lengths.max()), regions.layout.lengths
    rows = regions.layout.padded_rows(len(steps))[owners]
    candidates = take(F.normalize(regions.values.float()), rows.ravel()).unflatten(0, rows.shape)
    queries = F.normalize(phrases.values.float())
    cosines = (candidates @ queries[:, :, None])[..., 0]  # [phrases, most regions]
    cosines = cosines.masked_fill(on_device_of(cosines, steps >= lengths[owners, None]), -torch.inf)
    where = batch.places[pairs.images[owners]], pairs.matched[owners], phrases.layout.positions
    ranks = batch.draws.below(np.minimum(lengths[owners], BEST_REGIONS), "grounding", *where)
    drawn = cosines.sort(descending=True).values.gather(1, on_device_of(cosines, ranks[:, None]))[:, 0]
    scores = drawn.new_zeros(len(counts)).index_add(0, on_device_of(drawn, owners), drawn)
    scores = scores / on_device_of(scores, counts.clip(min=1))

    sides = [np.flatnonzero(side & (counts > 0)) for side in (pairs.matched, ~pairs.matched)]
    _, *found = np.intersect1d(pairs.images[sides[0]], pairs.images[sides[1]], return_indices=True)
    true, false = (take(scores, side[at]) for side, at in zip(sides, found, strict=True))
    return Loss(F.relu(MARGIN + false - true).sum(), len(true))
