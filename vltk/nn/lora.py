"""LoRA (Hu et al., 2021): a frozen matrix learns through the product of two thin ones.

The product is added to the weight, not to the output, so it also serves layers that read a slice of it.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

FROZEN, FACTORS = "parametrizations.weight.original", "parametrizations.weight.0"


class LowRank(nn.Module):
    def __init__(self, outputs: int, inputs: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.addmm(weight, self.up, self.down)


def adapt(layers: Iterable[tuple[str, nn.Module]], rank: int) -> list[str]:
    """Give factors to each linear layer that is larger than they are, and return their names."""
    names = []
    for name, layer in list(layers):
        if isinstance(layer, nn.Linear) and min(layer.weight.shape) > rank:
            factors = LowRank(layer.out_features, layer.in_features, rank)
            parametrize.register_parametrization(layer, "weight", factors)
            names.append(f"{name}.{FACTORS}")
    return names


def merged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the same model without factors."""
    found = dict(weights)
    for layer in (name.removesuffix(FROZEN) for name in weights if name.endswith(FROZEN)):
        up, down = (found.pop(f"{layer}{FACTORS}.{factor}") for factor in ("up", "down"))
        found[f"{layer}weight"] = torch.addmm(found.pop(layer + FROZEN), up, down)
    return found
