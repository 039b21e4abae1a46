"""What the systems share that navigate: directions as numbers, and what an agent sees and answers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, on_device_of
from vltk.batches.visuals import Visual
from vltk.sources.buildings import directions_of
from vltk.systems.fusion import Fusion

ANGLES = "angles"  # a stream: each view's heading, from the way that the agent faces, and its elevation
CODE_WIDTH = 128
IMPOSSIBLE = -1e9  # a finite score, so that its probability times its logarithm is 0


def direction_code(angles: Tensor) -> Tensor:
    """[rows, CODE_WIDTH]: sines and cosines, repeated so that they weigh something beside the features."""
    return torch.cat([angles.sin(), angles.cos()], 1).repeat(1, CODE_WIDTH // 4)


def with_directions(visual: Visual, *more: Tensor) -> Stream:
    """The features, each followed by its direction's code. Without an agent, a box gives the direction."""
    features, boxes = visual["features"], visual["boxes"].values.float()
    angles = visual[ANGLES].values if ANGLES in visual else torch.stack(directions_of(boxes), 1)
    codes = [code.to(features.values.dtype) for code in (direction_code(angles), *more)]
    return features.with_values(torch.cat([features.values, *codes], 1))


def slots_of(layout: Layout) -> np.ndarray:
    """Where each token lies among the flattened `log_shares`."""
    return layout.owners * layout.lengths.max() + layout.positions


def log_shares(scores: Tensor, layout: Layout) -> Tensor:
    """[sequences, longest]: the logarithm of a softmax within each sequence."""
    padded = scores.float().new_full((len(layout) * int(layout.lengths.max()),), IMPOSSIBLE)
    padded = padded.index_copy(0, on_device_of(scores, slots_of(layout)), scores.float())
    return padded.view(len(layout), -1).log_softmax(1)


@dataclass(frozen=True)
class Sight:
    """What some agents see from where they stand."""

    views: Visual  # a panorama for each, with ANGLES
    options: Layout  # for each, to stop and then to go to each neighbour
    rows: np.ndarray  # [options]: the view that is nearest to its direction
    angles: Tensor  # [options, 2]: that direction, as in ANGLES
    last_turns: Tensor  # [agents, 2]: the direction of the option that each took last

    @property
    def is_stop(self) -> Tensor:
        return on_device_of(self.angles, self.options.positions[:, None] == 0)


class Agent(nn.Module):
    """The weights with which a system moves a step at a time. They are a part of the task's head."""

    def begin(self, system: Fusion, texts: Stream) -> tuple[Stream, Tensor]:
        """What is kept of the encoded instructions, and the first states, [agents, width]."""
        raise NotImplementedError

    def forward(self, system: Fusion, texts: Stream, states: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
        """A score for each option, and the next states."""
        raise NotImplementedError


class Navigator:
    """A fusion system that can do the task `navigation`."""

    masks_instructions = True  # whether it goes on predicting masked words there

    def agent(self) -> Agent | None:
        """A new one, or None if it scores whole paths."""
        return None
