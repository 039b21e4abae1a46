"""Attention, and frozen convolutions and projections that are each one call with bias and activation.

On x86 the call is a fused oneDNN kernel, on weights laid out for it beforehand. Elsewhere it is
plain torch. Both give the same values, up to rounding. Channels always come last.
Biases arrive in fp32, and stay so where the kernel allows.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

onednn = torch.ops.mkldnn

MOST_QUERIES_FOR_PLAIN_PRODUCTS = 1499


def can_fuse(weight: Tensor) -> bool:
    """Whether oneDNN has fast kernels for this weight's device and type."""
    return (
        weight.is_cpu
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported())
        )
    )


class Convolution:
    """A padded square convolution and a ReLU, over [batch, height, width, channels]."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        self.fused = can_fuse(weight)
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = bias if self.fused else bias.to(weight.dtype)
        self.padding, self.stride = [weight.shape[-1] // 2] * 2, [stride] * 2
        if self.fused:
            typical_input = [1, weight.shape[1], 64, 64]
            self.weight = onednn._reorder_convolution_weight(
                self.weight, self.padding, self.stride, [1, 1], 1, typical_input
            )

    def __call__(self, maps: Tensor) -> Tensor:
        maps = maps.permute(0, 3, 1, 2)
        if self.fused:
            maps = onednn._convolution_pointwise(
                maps, self.weight, self.bias, self.padding, self.stride, [1, 1], 1, "relu", [], ""
            )
        else:
            maps = functional.conv2d(maps, self.weight, self.bias, self.stride, self.padding).relu_()
        return maps.permute(0, 2, 3, 1)


class ResidualConvolution:
    """relu(shortcut + a padded convolution), written over the shortcut.

    One pass over a ResNet's widest maps instead of three is worth laying these weights out again whenever
    the size of the maps changes.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.fused = can_fuse(weight)
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias.to(weight.dtype)
        self.padding = [weight.shape[-1] // 2] * 2
        self._last = torch.Size(), self.weight  # one value, since threads share it

    def __call__(self, maps: Tensor, shortcut: Tensor) -> Tensor:
        target, maps = shortcut.permute(0, 3, 1, 2), maps.permute(0, 3, 1, 2)
        if not self.fused:
            target.add_(functional.conv2d(maps, self.weight, self.bias, padding=self.padding)).relu_()
            return shortcut
        shape, weight = self._last
        if shape != maps.shape:
            weight = onednn._reorder_convolution_weight(
                self.weight, self.padding, [1, 1], [1, 1], 1, maps.shape
            )
            self._last = maps.shape, weight
        return onednn._convolution_pointwise_.binary(
            target, maps, weight, self.bias, self.padding, [1, 1], [1, 1], 1, "add", 1.0, "relu", [], ""
        ).permute(0, 2, 3, 1)


class Projection:
    """A linear layer over the last dimension.

    It serves for most 1x1 convolutions too: oneDNN's own want another weight layout for each size of
    map, and converting between layouts takes longer than a small image's whole forward pass.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.fused = can_fuse(weight)
        self.dtype = weight.dtype
        self.weight = onednn._reorder_linear_weight(weight, 128) if self.fused else weight
        self.bias = bias if self.fused else bias.to(weight.dtype)

    def __call__(self, states: Tensor, activation: Literal["none", "relu", "gelu"] = "none") -> Tensor:
        states = states.to(self.dtype)
        if self.fused:
            approximation = "none" if activation == "gelu" else ""
            return onednn._linear_pointwise(states, self.weight, self.bias, activation, [], approximation)
        states = functional.linear(states, self.weight, self.bias)
        if activation == "gelu":
            return functional.gelu(states)
        return states.relu_() if activation == "relu" else states


def attend(queries: Tensor, keys: Tensor, values: Tensor, may_round: bool = True) -> Tensor:
    """Over [batch, heads, tokens, width].

    Two plain bf16 products take half the time of torch's fused CPU attention. They round the scores, and
    hold them all, which many queries cannot afford.
    """
    is_few = queries.shape[-2] <= MOST_QUERIES_FOR_PLAIN_PRODUCTS
    if may_round and is_few and keys.is_cpu and keys.dtype == torch.bfloat16:
        return ((queries * keys.shape[-1] ** -0.5) @ keys.mT).softmax(-1) @ values
    return functional.scaled_dot_product_attention(queries, keys, values)
