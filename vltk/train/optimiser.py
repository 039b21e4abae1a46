"""Updating fp32 weights, for a model that may compute with a bf16 copy of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from vltk.errors import UsageError, unknown
from vltk.nn.layers import set_precision
from vltk.nn.momentum import Follower
from vltk.systems.system import System
from vltk.train.muon import muon
from vltk.train.ranks import ALONE, Team
from vltk.train.sharding import shard
from vltk.train.slots import Slot, local

# Gradients are widened to fp32 a group at a time. On a CPU a group stays in the cache until it is used.
CPU_GROUP_ELEMENTS, GPU_GROUP_ELEMENTS = 1_000_000, 100_000_000
NARROWEST_FOR_MUON = 16  # a matrix with a side below this is more like a few vectors


class Rule(NamedTuple):
    """Slots that share one are updated together."""

    pace: float
    decay: float
    muon_shape: torch.Size | None


@dataclass
class Group:
    slots: list[Slot]
    flat: Tensor  # their gradients end to end, in fp32
    gradients: list[Tensor]  # the same memory, slot by slot


class Optimiser:
    """Takes over a model's weights, and leaves it computing in `dtype`.

    Autocast would cast every weight and gradient in passes of their own. Here the update does both.
    """

    def __init__(self, model: System, dtype: torch.dtype, team: Team = ALONE, sharded: bool = False) -> None:
        self._model, self._dtype, self._team = model, dtype, team
        self.is_sharded = sharded and team.size > 1
        preset, paces = model.preset, _paces(model)
        self._followers = {name: one for name, one in model.named_modules() if isinstance(one, Follower)}
        for part, follower in self._followers.items():
            paces |= {name: 0 for name, _ in follower.named_parameters(part)}
            follower.start()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(paces[name] > 0)
        self._buffers = {name: value for name, value in model.state_dict().items() if name not in paces}
        if self.is_sharded:
            shard(model, team, dtype)
        self._slots = {
            name: Slot.of(parameter, paces[name], preset.average_decay > 0)
            for name, parameter in model.named_parameters()
        }
        if not self.is_sharded:
            set_precision(model, dtype)

        slots = {slot.parameter: slot for slot in self._slots.values()}
        self._averages = [
            ([slots[copy] for copy, _ in pairs], [slots[leader] for _, leader in pairs], follower.momentum)
            for follower in self._followers.values()
            if (pairs := follower.averages())
        ]

        self._families: dict[Rule, list[Slot]] = defaultdict(list)
        matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        matrices -= model.pretrained_parameters()  # made by AdamW, and too large for Muon on a laptop
        for slot in self._slots.values():
            shape = slot.parameter.shape
            for_muon = preset.muon and slot.parameter in matrices and min(shape) >= NARROWEST_FOR_MUON
            decay = preset.weight_decay if len(shape) > 1 else 0  # not biases, gains and temperatures
            self._families[Rule(slot.pace, decay, shape if for_muon else None)].append(slot)

        masters = [slot.master for slot in self._slots.values()]
        self._group_elements = CPU_GROUP_ELEMENTS if masters[0].is_cpu else GPU_GROUP_ELEMENTS
        sizes = list(map(Tensor.numel, masters))
        self._widened = masters[0].new_empty(min(self._group_elements + max(sizes), sum(sizes)))
        self._known_groups: dict[tuple[Slot, ...], list[Group]] = {}

    @torch.no_grad()
    def set_gradients_aside(self) -> None:
        """Between the passes of a step. A sum of many gradients in bf16 would lose the later ones."""
        for slot in self._with_gradients():
            if slot.parameter.dtype != torch.float32:
                gradient, slot.parameter.grad = slot.parameter.grad, None
                slot.set_aside = gradient.float() if slot.set_aside is None else slot.set_aside.add_(gradient)

    def restore_gradients(self) -> None:
        for slot in self._slots.values():
            if slot.set_aside is not None:
                slot.parameter.grad, slot.set_aside = slot.set_aside.to(slot.parameter.dtype), None

    def average_unsharded_gradients(self) -> None:
        """FSDP sees only to those that it slices."""
        for slot in self._with_gradients() if self.is_sharded else ():
            if not slot.is_sharded:
                self._team.add_up(slot.parameter.grad).div_(self._team.size)

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        slots = [slot for slot in self._with_gradients() if slot.is_sharded or self._counts_whole_ones]
        by_type = defaultdict(list)  # a list of one type takes one kernel
        for slot in slots:
            by_type[slot.parameter.grad.dtype].append(local(slot.parameter.grad))
        squares = self._widened.new_zeros(())
        for gradients in by_type.values():
            wide = None if self._widened.is_cpu else torch.float32  # a CPU would copy them to widen them
            squares += torch.stack(torch._foreach_norm(gradients, dtype=wide)).float().square().sum()
        return (self._team.add_up(squares) if self.is_sharded else squares).sqrt()

    @torch.no_grad()
    def step(self, learning_rate: float, gradient_norm: Tensor) -> None:
        """Clip, update, and drop the gradients."""
        preset = self._model.preset
        excess = (gradient_norm / (preset.clip_norm or torch.inf)).clamp(min=1)
        for rule, slots in self._families.items():
            for group in self._groups(tuple(slot for slot in slots if slot.parameter.grad is not None)):
                _copy(group.gradients, [local(slot.parameter.grad) for slot in group.slots])
                self._update(group, rule, learning_rate * rule.pace, excess)
                self._publish(group.slots)
        self._follow()

    @torch.no_grad()
    def average(self, decay: float, steps: int) -> None:
        """Move the average of the weights, in which those from before the first step have no part."""
        slots = self._slots.values()
        averages = [slot.moments["average"] for slot in slots]
        torch._foreach_lerp_(averages, [slot.master for slot in slots], (1 - decay) / (1 - decay**steps))

    def weights(self, averaged: bool = False) -> dict[str, Tensor]:
        """The model's state, in full precision. Under FSDP every rank must ask."""
        return self._buffers | {
            name: self._collected(slot, slot.moments["average"] if averaged else slot.master)
            for name, slot in self._slots.items()
        }

    def state(self) -> dict[str, Tensor]:
        """The weights and all else that the next update depends on."""
        return self.weights() | {
            f"{name}:{moment}": self._collected(slot, tensor)
            for name, slot in self._slots.items()
            for moment, tensor in slot.moments.items()
        }

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, buffer in self._buffers.items():
            buffer.copy_(state[name])
        for name, slot in self._slots.items():
            slot.master.copy_(slot.own_rows(state[name]))
            for moment, tensor in slot.moments.items():
                tensor.copy_(slot.own_rows(state[f"{name}:{moment}"]))
        self._publish(list(self._slots.values()))

    @property
    def _counts_whole_ones(self) -> bool:
        return self._team.leads or not self.is_sharded

    def _collected(self, slot: Slot, rows: Tensor) -> Tensor:
        """The gathered tensors together may not fit a device, and only the leader writes them."""
        whole = slot.whole(rows)
        return (whole.cpu() if self._team.leads else rows) if slot.is_sharded else whole

    def _with_gradients(self) -> Iterator[Slot]:
        return (slot for slot in self._slots.values() if slot.parameter.grad is not None)

    def _update(self, group: Group, rule: Rule, rate: float, excess: Tensor) -> None:
        if group.flat.is_mps or rule.muon_shape:  # fused AdamW on MPS ignores `grad_scale`
            group.flat /= excess
        if rule.muon_shape:
            matrices = group.flat.view(len(group.slots), *group.slots[0].master.shape)
            muon(group.slots, matrices, rate, self._model.preset, self._dtype)
            return
        means, squares, updates = (
            [slot.moments[moment] for slot in group.slots] for moment in ("mean", "square", "updates")
        )
        adamw(
            [slot.master for slot in group.slots],
            group.gradients,
            means,
            squares,
            [],
            updates,
            fused=True,
            grad_scale=None if group.flat.is_mps else excess,
            amsgrad=False,
            beta1=0.9,
            beta2=self._model.preset.beta2,
            lr=rate,
            weight_decay=rule.decay,
            eps=1e-6,
            maximize=False,
        )

    def _follow(self) -> None:
        """In fp32, where a small step of an average is not rounded away."""
        for follower in self._followers.values():
            follower.advance()
        for copies, leaders, momentum in self._averages:
            targets = [slot.master for slot in leaders]
            torch._foreach_lerp_([slot.master for slot in copies], targets, 1 - momentum)
            self._publish(copies)

    def _publish(self, slots: list[Slot]) -> None:
        copies = [slot for slot in slots if slot.parameter.dtype != torch.float32]
        _copy([slot.parameter for slot in copies], [slot.master for slot in copies])
        for slot in slots:
            slot.parameter.grad = None

    def _groups(self, slots: tuple[Slot, ...]) -> list[Group]:
        """Runs of slots that fit the buffer. They are remembered, since making the views takes a while."""
        if slots not in self._known_groups:
            runs: list[list[Slot]] = []
            used = self._group_elements
            for slot in slots:
                if used >= self._group_elements:
                    runs.append([])
                    used = 0
                runs[-1].append(slot)
                # By the size of the whole, so that every rank makes the same runs.
                used += slot.parameter.numel()
            self._known_groups[slots] = list(map(self._group, runs))
        return self._known_groups[slots]

    def _group(self, slots: list[Slot]) -> Group:
        masters = [slot.master for slot in slots]
        sizes = list(map(Tensor.numel, masters))
        flat = self._widened[: sum(sizes)]
        return Group(slots, flat, list(map(Tensor.view_as, flat.split(sizes), masters)))


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """With one kernel for each type of source."""
    for dtype in {source.dtype for source in sources}:
        chosen = [at for at, source in enumerate(sources) if source.dtype == dtype]
        torch._foreach_copy_([targets[at] for at in chosen], [sources[at] for at in chosen])


def _paces(model: System) -> dict[str, float]:
    """Each parameter's factor on the learning rate: that of the longest part named in `rates` that has it."""
    paces = dict.fromkeys((name for name, _ in model.named_parameters()), 1.0)
    for part, pace in sorted(model.part_rates.items(), key=lambda item: len(item[0])):
        if not (inside := [name for name in paces if f"{name}.".startswith(f"{part}.")]):
            raise unknown("part", part, dict.fromkeys(name.partition(".")[0] for name in paces))
        paces |= dict.fromkeys(inside, pace)
    if not any(paces.values()):
        raise UsageError("The rates freeze every part, so there is nothing to learn: leave one out.")
    return paces
