"""Attention, and frozen convolutions and projections that are each one call with bias and activation.

On x86 the call is a fused oneDNN kernel, on weights laid out for it beforehand. Elsewhere it is
plain torch. Both give the same values, up to rounding. Channels always come last.
Biases arrive in fp32, and stay so where the kernel allows.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from vltk.devices import has_onednn

onednn = torch.ops.mkldnn

MOST_QUERIES_FOR_PLAIN_PRODUCTS = 1499


def can_fuse(weight: Tensor) -> bool:
    """Whether oneDNN has fast kernels for this weight's device and type."""
    return (
        weight.is_cpu
        and has_onednn()
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported())
        )
    )


class Filters:
    """A padded square convolution's weights, laid out again whenever the size of the maps changes.

    oneDNN wants another layout for each size. It makes one quickly from the plain weights, but with AVX2 it
    takes up to 40 times the convolution's own time to make it from another size's.
    """

    def __init__(self, weight: Tensor, stride: int) -> None:
        self.fused = can_fuse(weight)
        self.plain = weight.contiguous(memory_format=torch.channels_last)
        self.padding, self.stride = [weight.shape[-1] // 2] * 2, [stride] * 2
        self.geometry = self.padding, self.stride, [1, 1], 1  # and the dilation and the groups
        self._last = torch.Size(), self.plain  # one value, since threads share it

    def laid_out_for(self, maps: Tensor) -> Tensor:
        shape, weight = self._last
        if shape != maps.shape:
            weight = onednn._reorder_convolution_weight(self.plain, *self.geometry, maps.shape)
            self._last = maps.shape, weight
        return weight


class Convolution(Filters):
    """With a ReLU, over [batch, height, width, channels]."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        super().__init__(weight, stride)
        self.bias = bias if self.fused else bias.to(weight.dtype)

    def __call__(self, maps: Tensor) -> Tensor:
        maps = maps.permute(0, 3, 1, 2)
        if self.fused:
            weight = self.laid_out_for(maps)
            maps = onednn._convolution_pointwise(maps, weight, self.bias, *self.geometry, "relu", [], "")
        else:
            maps = functional.conv2d(maps, self.plain, self.bias, self.stride, self.padding).relu_()
        return maps.permute(0, 2, 3, 1)


class ResidualConvolution(Filters):
    """relu(shortcut + the convolution), written over the shortcut: one pass over a ResNet's widest maps."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight, stride=1)
        self.bias = bias.to(weight.dtype)

    def __call__(self, maps: Tensor, shortcut: Tensor) -> Tensor:
        target, maps = shortcut.permute(0, 3, 1, 2), maps.permute(0, 3, 1, 2)
        if not self.fused:
            target.add_(functional.conv2d(maps, self.plain, self.bias, padding=self.padding)).relu_()
            return shortcut
        return onednn._convolution_pointwise_.binary(
            target, maps, self.laid_out_for(maps), self.bias, *self.geometry, "add", 1.0, "relu", [], ""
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
