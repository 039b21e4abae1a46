"""AdamW on fp32 weights, for a model that computes with a bf16 copy of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from vltk.nn.layers import set_precision
from vltk.systems.system import System

# Gradients are widened to fp32 a group at a time. On a CPU a group stays in the cache until it is used.
CPU_GROUP_ELEMENTS, GPU_GROUP_ELEMENTS = 500_000, 50_000_000


@dataclass
class Slot:
    parameter: nn.Parameter  # what the model computes with
    master: Tensor  # fp32; the same memory as the parameter if that is fp32 too
    mean: Tensor
    square: Tensor
    updates: Tensor

    @property
    def decays(self) -> bool:
        return self.master.ndim > 1  # not biases, gains or temperatures


class Optimiser:
    """Takes over a model's weights, and leaves it computing in `dtype`.

    Autocast would cast every weight and gradient in passes of their own. Here the update does both.
    """

    def __init__(self, model: System, dtype: torch.dtype) -> None:
        self._model = model
        masters = {name: parameter.detach() for name, parameter in model.named_parameters()}
        set_precision(model, dtype)
        self._slots = {
            name: Slot(
                parameter, master, torch.zeros_like(master), torch.zeros_like(master), master.new_zeros(())
            )
            for (name, parameter), master in zip(model.named_parameters(), masters.values(), strict=True)
        }
        largest = max(masters.values(), key=Tensor.numel)
        self._group_elements = CPU_GROUP_ELEMENTS if largest.is_cpu else GPU_GROUP_ELEMENTS
        self._widened = largest.new_empty(self._group_elements + largest.numel())

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        gradients = [slot.parameter.grad for slot in self._slots.values() if slot.parameter.grad is not None]
        return torch.stack(torch._foreach_norm(gradients)).float().norm()

    @torch.no_grad()
    def step(self, learning_rate: float, gradient_norm: Tensor) -> None:
        """Clip, update, and drop the gradients."""
        preset = self._model.preset
        excess = (gradient_norm / preset.clip_norm).clamp(min=1) if preset.clip_norm else None
        for group, gradients in self._groups():
            adamw(
                [slot.master for slot in group],
                gradients,
                [slot.mean for slot in group],
                [slot.square for slot in group],
                [],
                [slot.updates for slot in group],
                fused=True,
                grad_scale=excess,
                amsgrad=False,
                beta1=0.9,
                beta2=preset.beta2,
                lr=learning_rate,
                weight_decay=preset.weight_decay if group[0].decays else 0.0,
                eps=1e-6,
                maximize=False,
            )
            for slot in group:
                slot.parameter.grad = None
                if slot.parameter.dtype != slot.master.dtype:
                    slot.parameter.copy_(slot.master)

    def weights(self) -> dict[str, Tensor]:
        """The model's state, in full precision."""
        return self._model.state_dict() | {name: slot.master for name, slot in self._slots.items()}

    def state(self) -> dict[str, Tensor]:
        """The weights and all else that the next update depends on."""
        moments = ("mean", "square", "updates")
        return self.weights() | {
            f"{name}:{moment}": getattr(slot, moment)
            for name, slot in self._slots.items()
            for moment in moments
        }

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        for slot in self._slots.values():
            slot.parameter.copy_(slot.master)

    def _groups(self) -> Iterator[tuple[list[Slot], list[Tensor]]]:
        """Slots that have a gradient and the same decay, with their gradients in fp32."""
        for decays in (True, False):
            group, gradients, used = [], [], 0
            for slot in self._slots.values():
                if slot.decays != decays or (gradient := slot.parameter.grad) is None:
                    continue
                if gradient.dtype != torch.float32:
                    gradient = self._widened[used : used + gradient.numel()].view_as(gradient).copy_(gradient)
                group.append(slot)
                gradients.append(gradient)
                if (used := used + gradient.numel()) >= self._group_elements:
                    yield group, gradients
                    group, gradients, used = [], [], 0
            if group:
                yield group, gradients
