"""The processes that train one model together. A lone process is a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vltk.errors import VltkError
from vltk.progress import silence

# A dead process is noticed at once, but a dead machine, or on a GPU a dead peer, only by its silence.
PATIENCE = timedelta(minutes=30)
PATIENCE_WITH_LEADER = timedelta(days=7)  # which may be extracting features
# Other errors of these libraries are faults of the set-up, and keep their own words.
LOST_RANK_SIGNS = (
    "gloo/transport",
    "ncclRemoteError",
    "Connection closed by peer",
    "Connection reset by peer",
)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # on this machine
    _patient: list[Any] = field(default_factory=list, compare=False)  # once assembled, the group for `wait`

    @classmethod
    def of_this_process(cls) -> "Team":
        """As torchrun describes it."""
        if "LOCAL_RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return cls(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def assembled(self, device: torch.device, store: dist.Store | None = None) -> Iterator[None]:
        """Join the others, who are found through `store` or else as torchrun says. Only the leader speaks."""
        if self.size == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE)
        try:
            self._patient[:] = [dist.new_group(backend="gloo", timeout=PATIENCE_WITH_LEADER)]
            with silence(not self.leads):
                yield
        except RuntimeError as error:
            if not any(sign in str(error) for sign in LOST_RANK_SIGNS):
                raise
            raise LostRank(f"rank {self.rank} lost its connection to the others") from error
        self._patient.clear()
        dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone

    def wait(self) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1), group=self._patient[0])

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others then find the block's work done."""
        if not self.leads:
            self.wait()
        yield
        if self.leads:
            self.wait()

    def add_up(self, values: Tensor) -> Tensor:
        """The sum over ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def sums(self, *values: float) -> list[float]:
        return self.add_up(torch.tensor(values, dtype=torch.float64)).tolist()

    def largest(self, *values: float) -> list[float]:
        found = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(found, dist.ReduceOp.MAX)
        return found.tolist()


ALONE = Team()


class LostRank(VltkError):
    """Its argument is the sign by which the loss was noticed."""

    def __str__(self) -> str:
        return (
            f"A training process died ({self.args[0]}): run the same command again, "
            "with a smaller --micro-batch-size if memory ran out."
        )
