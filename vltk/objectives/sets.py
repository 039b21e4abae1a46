"""Predicting a set, in whatever order."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vltk.batches.streams import Layout, on_device_of
from vltk.objectives.losses import Loss, classification


def set_loss(logits: Tensor, members: np.ndarray, sets: Layout) -> Loss:
    """Cross-entropy, once the Hungarian algorithm has given each row of a set the member that suits it.

    `logits` and `members` both have a row for each token of `sets`.
    """
    distinct, columns = np.unique(members, return_inverse=True)
    chances = logits.detach().float().softmax(1)[:, on_device_of(logits, distinct)].nan_to_num().cpu().numpy()
    assigned = members.copy()
    for rows in sets.split(np.arange(len(members))):
        if len(rows) > 1:
            order = linear_sum_assignment(chances[rows][:, columns[rows]], maximize=True)[1]
            assigned[rows] = members[rows[order]]
    return classification(logits, assigned)
