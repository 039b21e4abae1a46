"""TAP's twelve ways in which one box may lie to another."""

import numpy as np

INSIDE, AROUND, OVERLAPPING, UNRELATED = range(8, 12)  # after the eight directions, clockwise from the right
RELATIONS = 12
FAR = 0.5 * 2**0.5  # half of the diagonal


def relations(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where each box is from the other in its place."""
    across, down = ((boxes - others)[:, :2] + (boxes - others)[:, 2:]).T / 2
    shared = np.hstack([np.maximum(boxes, others)[:, :2], np.minimum(boxes, others)[:, 2:]])
    cases = {
        INSIDE: (shared == boxes).all(1),
        AROUND: (shared == others).all(1),
        OVERLAPPING: (shared[:, :2] < shared[:, 2:]).all(1),
        UNRELATED: np.hypot(across, down) > FAR,
    }
    directions = np.round(np.arctan2(down, across) / (np.pi / 4)).astype(np.int64) % 8
    return np.select(list(cases.values()), list(cases), directions)
