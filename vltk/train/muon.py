"""Muon (Jordan et al., 2024): momentum for matrices, with every direction of the update equally long."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vltk.systems.presets import Preset
from vltk.train.slots import Slot

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of an odd quintic that carries singular values towards 1
ADAMW_RMS = 0.2  # updates are scaled to AdamW's usual size, so that one learning rate serves both


def muon(
    slots: Sequence[Slot], gradients: Tensor, learning_rate: float, preset: Preset, dtype: torch.dtype
) -> None:
    """Update matrices of one shape together. `gradients` is [matrices, rows, columns], and is overwritten."""
    each, momenta = gradients.unbind(), [slot.moments["mean"] for slot in slots]
    torch._foreach_lerp_(momenta, each, 1 - preset.muon_momentum)
    torch._foreach_lerp_(each, momenta, preset.muon_momentum)  # Nesterov's look ahead
    if slots[0].is_sharded:
        gradients = torch.stack(list(map(Slot.whole, slots, each)))
    length = learning_rate * ADAMW_RMS * math.sqrt(max(gradients.shape[1:]))
    weights = [slot.master for slot in slots]
    torch._foreach_mul_(weights, 1 - learning_rate * preset.weight_decay)
    updates = list(map(Slot.own_rows, slots, _orthogonalise(gradients, preset.muon_iterations, dtype)))
    torch._foreach_add_(weights, updates, alpha=-length)


def _orthogonalise(matrices: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    is_tall, (linear, cubic, quintic) = matrices.shape[1] > matrices.shape[2], COEFFICIENTS
    # A CPU takes twice as long over a batch of one as over the matrix itself.
    result = matrices.div_(matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype).squeeze(0)
    add_product = torch.addmm if result.ndim == 2 else torch.baddbmm
    for _ in range(iterations):
        gram = result.mT @ result if is_tall else result @ result.mT
        change = add_product(gram, gram, gram, beta=cubic, alpha=quintic)
        result = add_product(result, *((result, change) if is_tall else (change, result)), beta=linear)
    return result.float().view_as(matrices)
