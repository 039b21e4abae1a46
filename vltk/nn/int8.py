"""Weights in 8 bits, and linear layers that multiply in them.

Each row of a weight and each token has a scale of its own, so no token's result depends on another's.
"""

from collections.abc import Mapping
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vltk.devices import has_onednn
from vltk.errors import UsageError
from vltk.nn.layers import Linear, ScaledLinear, activate
from vltk.nn.packing import TYPICAL_ROWS

onednn = torch.ops.onednn

LARGEST = 126  # and not 127, which a scale that was rounded to bf16 could turn into 128
# Without VNNI, a CPU adds each two products in 16 bits. That is exact here: 2 * 255 * 63 < 2 ** 15.
# The bit is taken from the weights, since it is the tokens that have outliers.
LARGEST_MULTIPLIED = 63
NARROWEST = 32  # a matrix with a side below this saves nothing, and is often a head's last
SCALES = ":scales"  # after the name of a stored weight
SAME_SIZED = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def rounded(rows: Tensor, top: int = LARGEST) -> tuple[Tensor, Tensor]:
    """Whole numbers, still as floats, and the [rows, 1] scales that make them `rows` again."""
    # Positive floats are ordered as their bits are, and a search among integers is four times as fast.
    largest = rows.abs().view(SAME_SIZED[rows.element_size()]).amax(1, keepdim=True).view(rows.dtype)
    scales = (largest / top).clamp_(min=torch.finfo(rows.dtype).tiny)
    return (rows / scales).round_(), scales


class Kernel:
    """oneDNN's int8 product, on a matrix that is laid out for it once. torchao compiles to the same call.

    It is only fast for unsigned input, so 128 is added to that, and taken off again through the bias.
    """

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        self._weight = onednn.qlinear_prepack(integers, [TYPICAL_ROWS, integers.shape[1]])
        self._scales, self._zeros = scales.float(), torch.zeros(len(scales), dtype=torch.long)
        self._bias = -128 * integers.sum(1, dtype=torch.int32) * self._scales

    def __call__(self, levels: Tensor) -> Tensor:
        unsigned = levels.to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        weight = self._weight, self._scales, self._zeros, self._bias
        return onednn.qlinear_pointwise(unsigned, 1.0, 0, *weight, 1.0, 0, levels.dtype, "none", [], "")


_kernels: WeakKeyDictionary[nn.Module, Kernel] = WeakKeyDictionary()  # apart, since they cannot be copied


class Int8Linear(Linear):
    """Where there are no int8 products, the same whole numbers are multiplied as floats."""

    integers: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs]

    @classmethod
    def convert(cls, layer: nn.Module, integers: Tensor, scales: Tensor) -> None:
        """In place, since a layer may be known by several names."""
        del layer.weight
        if isinstance(layer, ScaledLinear):
            scales = scales * layer.gain
            layer.bias.mul_(layer.gain)
            del layer.gain
        layer.__class__ = cls
        layer.register_buffer("integers", integers)
        layer.register_buffer("scales", scales)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For the few that read a layer's matrix themselves."""
        return self.integers * self.scales[:, None]

    def forward(self, input: Tensor, activation: str | None = None) -> Tensor:
        levels, row_scales = rounded(input.to(self.scales.dtype).reshape(-1, self.in_features))
        if levels.is_cpu and len(levels) and has_onednn():
            if self not in _kernels:
                _kernels[self] = Kernel(self.integers, self.scales)
            output = _kernels[self](levels)
        else:
            output = (levels @ self.integers.to(levels.dtype).T).mul_(self.scales)
        if self.bias is None:
            output *= row_scales
        else:
            torch.addcmul(self.bias, output, row_scales, out=output)
        output = output.view(*input.shape[:-1], self.out_features)
        return activate(output, activation) if activation else output

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError("An int8 model cannot be trained: train the one that it was exported from.")
        return super().train(mode)


def int8_state(model: nn.Module) -> dict[str, Tensor]:
    """Its state, with the matrices of its linear layers, tables and convolutions in int8."""
    state = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d) and (key := f"{name}.weight") in state:
            rows = state[key].flatten(1)
            if min(rows.shape) >= NARROWEST:
                levels, scales = rounded(
                    rows, LARGEST_MULTIPLIED if isinstance(layer, nn.Linear) else LARGEST
                )
                state[key] = levels.to(torch.int8).reshape(state[key].shape).contiguous()
                state[key + SCALES] = scales[:, 0]
    return {name: tensor.contiguous() for name, tensor in state.items()}


def load_int8_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Linear layers stay in int8. Tables and convolutions are widened again."""
    floats, linears = {name: one for name, one in state.items() if not name.endswith(SCALES)}, []
    for name in [name for name in floats if name + SCALES in state]:
        layer, scales = model.get_submodule(name.removesuffix(".weight")), state[name + SCALES]
        if type(layer) in (nn.Linear, Linear, ScaledLinear):
            linears.append((layer, floats.pop(name), scales))
        else:
            floats[name] = (floats[name].flatten(1) * scales[:, None]).view_as(floats[name])
    model.requires_grad_(False).load_state_dict(floats, strict=False)
    for linear in linears:
        Int8Linear.convert(*linear)
