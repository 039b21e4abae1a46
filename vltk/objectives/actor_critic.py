"""What a walk towards a goal earns, and the loss of advantage actor-critic."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from vltk.batches.streams import on_device_of
from vltk.metrics.navigation import NEAR

DISCOUNT, FINAL_REWARD, ENTROPY_BONUS = 0.9, 2.0, 0.01  # a move earns 1 if it nears the goal, and -1 if not


def returns_of(to_goal: Sequence[float]) -> list[float]:
    """The discounted rewards from each viewpoint of a walk onwards, given their distances to the goal."""
    returns = [FINAL_REWARD if to_goal[-1] < NEAR else -FINAL_REWARD]
    for change in np.diff(to_goal)[::-1]:
        returns.append((1 if change < 0 else -1) + DISCOUNT * returns[-1])
    return returns[::-1]


def actor_critic(taken: Tensor, entropies: Tensor, values: Tensor, returns: Sequence[float]) -> Tensor:
    """A sum over choices. `taken` are their log-probabilities, and `values` the critic's guesses."""
    advantages = on_device_of(values, np.array(returns, np.float32)) - values
    return -taken @ advantages.detach() + advantages.square().sum() / 2 - ENTROPY_BONUS * entropies.sum()
