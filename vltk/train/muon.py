"""Muon (Jordan et al., 2024): momentum for matrices, with every direction of the update equally long."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of an odd quintic that carries singular values towards 1
ADAMW_RMS = 0.2  # updates are scaled to AdamW's usual size, so that one learning rate serves both


def muon(
    weights: Sequence[Tensor],
    gradients: Tensor,
    momenta: Sequence[Tensor],
    learning_rate: float,
    weight_decay: float,
    dtype: torch.dtype,
) -> None:
    """Update matrices of one shape together. `gradients` is [matrices, rows, columns], and is overwritten."""
    for gradient, momentum in zip(gradients, momenta, strict=True):
        gradient.lerp_(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)  # Nesterov's look ahead
    length = learning_rate * ADAMW_RMS * math.sqrt(max(gradients.shape[1:]))
    for weight, update in zip(weights, _orthogonalise(gradients, dtype), strict=True):
        weight.mul_(1 - learning_rate * weight_decay).add_(update, alpha=-length)


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.div_(matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    wide = wide.mT.contiguous() if tall else wide
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(
            wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear
        )
    return (wide.mT.contiguous() if tall else wide).float()
