"""Muon's direction (Jordan et al., 2024): a matrix like the given one, whose singular values are near 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of an odd quintic that carries singular values towards 1
ADAMW_RMS = 0.2


def step_length(learning_rate: float, shape: Sequence[int]) -> float:
    """It scales such a matrix to AdamW's usual update, so that one learning rate serves both."""
    return learning_rate * ADAMW_RMS * math.sqrt(max(shape))


def orthogonalise(matrices: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """`matrices` is [matrices, rows, columns], and is overwritten."""
    is_tall, (linear, cubic, quintic) = matrices.shape[1] > matrices.shape[2], COEFFICIENTS
    # A CPU takes twice as long over a batch of one as over the matrix itself.
    result = matrices.div_(matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype).squeeze(0)
    add_product = torch.addmm if result.ndim == 2 else torch.baddbmm
    for _ in range(iterations):
        gram = result.mT @ result if is_tall else result @ result.mT
        change = add_product(gram, gram, gram, beta=cubic, alpha=quintic)
        result = add_product(result, *((result, change) if is_tall else (change, result)), beta=linear)
    return result.float().view_as(matrices)
