"""Muon (Jordan et al., 2024): momentum for matrices, with every direction of the update equally long."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vltk.orthogonal import orthogonalise, step_length
from vltk.systems.presets import Preset
from vltk.train.slots import Slot


def muon(
    slots: Sequence[Slot], gradients: Tensor, learning_rate: float, preset: Preset, dtype: torch.dtype
) -> None:
    """Update matrices of one shape together. `gradients` is [matrices, rows, columns], and is overwritten."""
    each, momenta = gradients.unbind(), [slot.moments["mean"] for slot in slots]
    torch._foreach_lerp_(momenta, each, 1 - preset.muon_momentum)
    torch._foreach_lerp_(each, momenta, preset.muon_momentum)  # Nesterov's look ahead
    if slots[0].is_sharded:
        gradients = torch.stack(list(map(Slot.whole, slots, each)))
    length = step_length(learning_rate, gradients.shape[1:])
    weights = [slot.master for slot in slots]
    torch._foreach_mul_(weights, 1 - learning_rate * preset.weight_decay)
    updates = list(map(Slot.own_rows, slots, orthogonalise(gradients, preset.muon_iterations, dtype)))
    torch._foreach_add_(weights, updates, alpha=-length)
