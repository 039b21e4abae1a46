"""The smallest parts, written so that bf16 is both fast and accurate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.nn.packing import linear

BF16_ONE = 0x3F80  # as bits


@dataclass(frozen=True)
class Shape:
    """What all the layers of one encoder have in common."""

    width: int
    heads: int
    dropout: float = 0.0
    norm: Literal["post", "pre", "sandwich"] = "post"  # after a sublayer, before it, or at both its ends
    eps: float = 1e-12
    activation: str = "gelu"  # one of ACTIVATIONS
    widened: int | None = None  # the feed-forward width, if it is not four times `width`
    scaled: bool = False  # whether each sublayer ends in a learned gain for each channel (LayerScale)

    @property
    def inner(self) -> int:
        return self.widened or 4 * self.width

    def layer_norm(self) -> "LayerNorm":
        return LayerNorm(self.width, self.eps)

    def output(self, inputs: int) -> "Linear":
        """The projection that ends a sublayer."""
        return (ScaledLinear if self.scaled else Linear)(inputs, self.width)


class Linear(nn.Linear):
    def forward(self, input: Tensor, activation: str | None = None) -> Tensor:
        is_gelu = activation == "gelu"  # which the product's own kernel can apply
        output = linear(input.to(self.weight.dtype), self.weight, self.bias, then_gelu=is_gelu)
        return output if is_gelu or not activation else activate(output, activation)

    def reset_parameters(self) -> None:
        """Left to `initialise`: drawing a base model's weights twice takes seconds."""


class ScaledLinear(Linear):
    """Gains may be tiny. Folded into the weights for good, they would make every update a huge one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.gain = nn.Parameter(torch.ones(outputs))

    def forward(self, input: Tensor, activation: str | None = None) -> Tensor:
        assert not activation, "it ends a sublayer"
        return F.linear(input.to(self.weight.dtype), self.weight * self.gain[:, None], self.bias * self.gain)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        input = input.to(self.weight.dtype)
        if input.is_cpu and input.dtype == torch.bfloat16 and torch.is_grad_enabled():
            # The CPU kernel sums the gain's gradient in bf16, which is 2% off at a thousand tokens and
            # worse beyond. Applied apart, it is summed in fp32.
            return torch.addcmul(
                self.bias, F.layer_norm(input, self.normalized_shape, eps=self.eps), self.weight
            )
        return super().forward(input)


class Vocabulary(nn.Embedding):
    """A large table that is also a decoder's matrix, and so is held in the precision of the products."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu:
            return super().forward(input).float()
        # Each row is looked up once and copied in fp32, where its many small gradients add up exactly.
        rows, copies = input.unique(return_inverse=True)
        return F.embedding(copies, super().forward(rows).float())

    def reset_parameters(self) -> None:
        """Left to `initialise`."""


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor, onto: Tensor | None = None) -> Tensor:
        """Dropout of `values`, added in the same pass to `onto` if that is given."""
        if self.training and self.rate and values.is_cpu:
            base = values.new_zeros(()) if onto is None else onto
            return torch.addcmul(base, values, self._kept(values), value=1 / (1 - self.rate))
        values = F.dropout(values, self.rate, self.training)
        return values if onto is None else onto + values

    def _kept(self, values: Tensor) -> Tensor:
        # Torch draws each value's fate alone, on one core. Here 64 random bits settle four.
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        count = values.numel()
        bits = torch.from_numpy(generator.random_raw(-(-count // 4)).view(np.int16))[:count]
        kept = bits.ge_(round(self.rate * 2**16) - 2**15).mul_(BF16_ONE).view(torch.bfloat16)
        return kept.view(values.shape).to(values.dtype)


# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": lambda values: F.gelu(values, approximate="tanh"),
    "gelu_pytorch_tanh": lambda values: F.gelu(values, approximate="tanh"),
    "quick_gelu": lambda values: F.silu(1.702 * values) / 1.702,
    "relu": F.relu,
}


def activate(values: Tensor, name: str) -> Tensor:
    return ACTIVATIONS[name](values)


def initial_scale(width: int) -> float:
    """BERT's 0.02 at its own width. A narrow model that keeps 0.02 never learns to match."""
    return 0.02 * math.sqrt(768 / width)


def initialise(model: nn.Module, scale: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=scale)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)


def copy_rows(ours: Tensor, our_names: Sequence[str], theirs: Tensor, their_names: Sequence[str]) -> None:
    """Each of our rows becomes the row of the same name among theirs, if there is one."""
    numbers = {name: number for number, name in enumerate(their_names)}
    rows = [(at, numbers[name]) for at, name in enumerate(our_names) if name in numbers]
    targets, sources = torch.tensor(rows, dtype=torch.long).view(-1, 2).T
    ours[targets] = theirs[sources]


REDUCED = (Linear, LayerNorm, Vocabulary)  # small tables and lone parameters stay in fp32


def set_precision(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        if isinstance(module, REDUCED):
            module.to(dtype)


def full_precision_parameters(model: nn.Module) -> list[nn.Parameter]:
    reduced = {
        one for module in model.modules() if isinstance(module, REDUCED) for one in module.parameters()
    }
    return [parameter for parameter in model.parameters() if parameter not in reduced]
