"""Shuffling frames and the parts of sentences, for the model to say what the order was."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from vltk.batches.frames import frames_in
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of, take
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import ranks_within, region_lots

ORDERS = np.array(list(permutations(range(3))))  # [6, 3]: the third that stands in each place
UNSHUFFLED = -1


def shuffle_frames(batch: Batch, rows: Stream, share: float) -> tuple[Stream, np.ndarray]:
    """The rows with about `share` of the frames moved, and for each place the one that its frame came from.

    At least two frames move, in one cycle. Only their contents do, and so nothing that is embedded later
    tells where they were.
    """
    frames, firsts = frames_in(rows.layout)
    lots = region_lots(batch, frames, "frame order")
    is_picked = ((lots < share) | (ranks_within(frames, lots) < 2)) & (frames.lengths[frames.owners] > 1)
    picked = np.flatnonzero(is_picked)
    picked = picked[np.lexsort((lots[picked], frames.owners[picked]))]
    cycles = Layout(np.bincount(frames.owners[picked], minlength=len(frames)))
    following = cycles.firsts[cycles.owners] + (cycles.positions + 1) % cycles.lengths[cycles.owners]
    sources = np.arange(len(firsts))
    sources[picked] = picked[following]
    moved = Layout(np.diff(firsts, append=len(rows.values))).select(sources)[1]
    return rows.with_values(take(rows.values, moved)), np.where(
        is_picked, frames.positions[sources], UNSHUFFLED
    )


def frame_order(logits: Tensor, origins: np.ndarray, lengths: np.ndarray) -> Loss:
    """`lengths` are those of the moved frames' videos, beyond which there is no place to come from."""
    beyond = on_device_of(logits, np.arange(logits.shape[1]) >= lengths[:, None])
    loss = classification(logits.masked_fill(beyond, -torch.inf), origins)
    return replace(loss, guessed=float((1 / (lengths - 1)).sum()))  # a frame is never in its own place


def shuffle_sentences(batch: Batch, text: Stream, share: float) -> tuple[Stream, np.ndarray]:
    """The part's texts, with the thirds of about `share` of them permuted, and each one's row of ORDERS."""
    layout, words = text.layout, text.layout.lengths - 2
    is_picked = (batch.draws.uniform("sentence order", batch.places) < share) & (words >= 3)
    orders = np.where(is_picked, batch.draws.below(len(ORDERS), "thirds", batch.places), UNSHUFFLED)
    thirds = (3 * (layout.positions - 1) // words.clip(1)[layout.owners]).clip(0, 2)
    places = ORDERS.argsort(1)[orders.clip(0)[layout.owners], thirds]
    places[layout.firsts], places[layout.lasts] = -1, 3
    return text.with_values(take(text.values, np.lexsort((places, layout.owners)))), orders
