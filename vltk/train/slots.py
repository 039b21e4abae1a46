"""What the optimiser keeps for one parameter: all of it, or under FSDP this rank's slice of the rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor takes a second


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_sharded(tensor) else tensor


@dataclass(eq=False)
class Slot:
    parameter: Any  # what the model computes with
    master: Tensor  # fp32; the same memory as the parameter if that is fp32 too
    moments: dict[str, Tensor]
    pace: float  # its learning rate, relative to the run's
    set_aside: Tensor | None = None  # the gradient of earlier passes, in fp32

    @classmethod
    def of(cls, parameter: nn.Parameter, pace: float, averaged: bool) -> "Slot":
        master = local(parameter.detach())
        moments = {"mean": torch.zeros_like(master), "square": torch.zeros_like(master)} if pace else {}
        moments["updates"] = master.new_zeros(())
        return cls(parameter, master, moments | ({"average": master.clone()} if averaged else {}), pace)

    @property
    def is_sharded(self) -> bool:
        return _is_sharded(self.parameter)

    def whole(self, rows: Tensor) -> Tensor:
        """Gather a tensor that is sliced as the parameter is. Every rank must ask."""
        if not self.is_sharded or not rows.ndim:
            return rows
        like = self.parameter
        spread = type(like.detach()).from_local(
            rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        return spread.full_tensor()

    def own_rows(self, whole: Tensor) -> Tensor:
        if not self.is_sharded or not whole.ndim:
            return whole
        mesh = self.parameter.device_mesh
        first = mesh.get_local_rank() * -(-len(whole) // mesh.size())
        return whole[first : first + len(self.master)]
