"""Captions that are wrong by one word, and a contrastive loss that allows several right ones."""

import numpy as np
import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.objectives.losses import Loss
from vltk.objectives.masking import ranks_within


def rewrite(batch: Batch, version: int) -> tuple[np.ndarray, np.ndarray]:
    """The batch's tokens with one changed in each text, and for each text whether that was possible.

    The new token stands between the same two tokens elsewhere in the batch. It thus reads as well as the old
    one, and only the image can show it to be wrong.
    """
    tokens, layout = batch.tokens, batch.text.layout
    where = version, layout.owners, layout.positions
    contexts = np.roll(tokens, 1) * (tokens.max() + 1) + np.roll(tokens, -1)
    contexts[layout.firsts] = contexts[layout.lasts] = -1
    order = contexts.argsort(kind="stable")
    first, stop = (contexts[order].searchsorted(contexts, side) for side in ("left", "right"))
    stand_ins = tokens[order[first + batch.draws.below(stop - first, "stand-in", *where)]]
    can_change = (contexts >= 0) & (stand_ins != tokens)
    lots = np.where(can_change, batch.draws.uniform("rewrite", *where), np.inf)
    changed = can_change & (ranks_within(layout, lots) == 0)
    return np.where(changed, stand_ins, tokens), np.logical_or.reduceat(changed, layout.firsts)


def many_positives(scores: Tensor, is_positive: Tensor) -> Loss:
    """Minus the log of the softmax's share for the positives. An empty place scores minus infinity."""
    positive = scores.masked_fill(~is_positive, -torch.inf)
    total = (scores.logsumexp(1) - positive.logsumexp(1)).sum()
    if torch.is_grad_enabled():  # only held-out runs report accuracy
        return Loss(total, len(scores), logits=scores)
    guessed = float((positive.isfinite().sum(1) / scores.isfinite().sum(1)).sum())
    return Loss(total, len(scores), is_positive[scores.argmax(1)].sum(), guessed, logits=scores)
