"""Updating fp32 weights, for a model that may compute with a bf16 copy of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from vltk.nn.layers import Linear, set_precision
from vltk.systems.system import System
from vltk.train.muon import muon

# Gradients are widened to fp32 a group at a time. On a CPU a group stays in the cache until it is used.
CPU_GROUP_ELEMENTS, GPU_GROUP_ELEMENTS = 1_000_000, 50_000_000
NARROWEST_FOR_MUON = 16  # a matrix with a side below this is more like a few vectors


@dataclass
class Slot:
    parameter: nn.Parameter  # what the model computes with
    master: Tensor  # fp32; the same memory as the parameter if that is fp32 too
    mean: Tensor
    square: Tensor
    updates: Tensor

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "Slot":
        master = parameter.detach()
        return cls(
            parameter, master, torch.zeros_like(master), torch.zeros_like(master), master.new_zeros(())
        )

    def publish(self) -> None:
        self.parameter.grad = None
        if self.parameter.dtype != self.master.dtype:
            self.parameter.copy_(self.master)


class Optimiser:
    """Takes over a model's weights, and leaves it computing in `dtype`.

    Autocast would cast every weight and gradient in passes of their own. Here the update does both.
    """

    def __init__(self, model: System, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._slots = {name: Slot.of(parameter) for name, parameter in model.named_parameters()}
        set_precision(model, dtype)

        # Slots that are updated alike: by Muon if the key is their shape, else by AdamW with that decay.
        self._families: dict[torch.Size | float, list[Slot]] = defaultdict(list)
        matrices = {module.weight for module in model.modules() if isinstance(module, Linear)}
        for slot in self._slots.values():
            shape = slot.master.shape
            if model.preset.muon and slot.parameter in matrices and min(shape) >= NARROWEST_FOR_MUON:
                self._families[shape].append(slot)
            else:  # biases, gains and temperatures do not decay
                self._families[model.preset.weight_decay if len(shape) > 1 else 0.0].append(slot)

        largest = max((slot.master for slot in self._slots.values()), key=Tensor.numel)
        self._group_elements = CPU_GROUP_ELEMENTS if largest.is_cpu else GPU_GROUP_ELEMENTS
        self._widened = largest.new_empty(self._group_elements + largest.numel())

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        gradients = [slot.parameter.grad for slot in self._slots.values() if slot.parameter.grad is not None]
        return torch.stack([norm.float() for norm in torch._foreach_norm(gradients)]).norm()

    @torch.no_grad()
    def step(self, learning_rate: float, gradient_norm: Tensor) -> None:
        """Clip, update, and drop the gradients."""
        preset = self._model.preset
        excess = (gradient_norm / (preset.clip_norm or torch.inf)).clamp(min=1)
        for family, slots in self._families.items():
            for group, flat in self._groups(slots):
                masters, means = [slot.master for slot in group], [slot.mean for slot in group]
                if flat.is_mps or isinstance(family, torch.Size):  # fused AdamW on MPS ignores `grad_scale`
                    flat /= excess
                if isinstance(family, torch.Size):
                    muon(
                        masters,
                        flat.view(-1, *family),
                        means,
                        learning_rate,
                        preset.weight_decay,
                        self._dtype,
                    )
                else:
                    adamw(
                        masters,
                        list(
                            map(Tensor.view_as, flat.split([master.numel() for master in masters]), masters)
                        ),
                        means,
                        [slot.square for slot in group],
                        [],
                        [slot.updates for slot in group],
                        fused=True,
                        grad_scale=None if flat.is_mps else excess,
                        amsgrad=False,
                        beta1=0.9,
                        beta2=preset.beta2,
                        lr=learning_rate,
                        weight_decay=family,
                        eps=1e-6,
                        maximize=False,
                    )
                for slot in group:
                    slot.publish()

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
            slot.publish()

    def _groups(self, slots: list[Slot]) -> Iterator[tuple[list[Slot], Tensor]]:
        """Runs of the slots that have a gradient, with their gradients end to end in fp32."""
        group, used = [], 0
        for slot in slots:
            if (gradient := slot.parameter.grad) is not None:
                self._widened[used : used + gradient.numel()].view_as(gradient).copy_(gradient)
                group.append(slot)
                used += gradient.numel()
            if group and (used >= self._group_elements or slot is slots[-1]):
                yield group, self._widened[:used]
                group, used = [], 0
