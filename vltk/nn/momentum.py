"""State that follows training and has no gradient: momentum copies and queues (He et al., 2020).

It lives in parameters and buffers, so checkpoints hold it, and it changes only between steps, so every pass
and rank of a step meets the same.
"""

import torch
from torch import Tensor, nn


class Follower(nn.Module):
    """The optimiser keeps these up to date, and never trains their parameters."""

    momentum = 1.0  # of its `averages`

    def start(self) -> None:
        """Before a run's first step, when all else has its weights. A checkpoint is restored afterwards."""

    def advance(self) -> None:
        """After each step."""

    def averages(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each parameter that is a moving average, with the one that it follows."""
        return []


class MomentumCopy(Follower):
    """`copy` is built as `leader` is, or as a part of it with the same names."""

    def __init__(self, leader: nn.Module, copy: nn.Module, momentum: float) -> None:
        super().__init__()
        self._leader = [leader]  # in a list, or it would be a submodule
        self.copy, self.momentum = copy.requires_grad_(False), momentum

    def start(self) -> None:
        state = self._leader[0].state_dict()
        self.copy.load_state_dict({name: state[name] for name in self.copy.state_dict()})

    def averages(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        return [(one, self._leader[0].get_parameter(name)) for name, one in self.copy.named_parameters()]


class Queue(Follower):
    """The newest `size` samples' keys, newest first, with the ids of their images and texts."""

    keys: Tensor  # [size, width]
    ids: Tensor  # [size, 2]
    filled: Tensor  # [size]

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(size, width))
        self.register_buffer("ids", torch.zeros(size, 2, dtype=torch.long))
        self.register_buffer("filled", torch.zeros(size, dtype=torch.bool))
        self._next: tuple[Tensor, ...] = ()

    def with_newest(self, keys: Tensor, ids: Tensor, is_whole: bool) -> tuple[Tensor, Tensor, Tensor]:
        """`keys`, `ids` and `filled` with these samples at the front, and never fewer than they are.

        If they are the whole of a global batch, the queue becomes so after the step.
        """
        kept = max(len(self.keys) - len(keys), 0)
        found = (
            torch.cat([keys, self.keys[:kept]]),
            torch.cat([ids, self.ids[:kept]]),
            torch.cat([self.filled.new_ones(len(keys)), self.filled[:kept]]),
        )
        if is_whole:
            self._next = tuple(one.detach() for one in found)
        return found

    def start(self) -> None:
        self.filled.zero_()  # another run's ids mean other images
        self._next = ()

    def advance(self) -> None:
        for buffer, values in zip(self.buffers(), self._next, strict=False):
            buffer.copy_(values[: len(buffer)])
        self._next = ()
