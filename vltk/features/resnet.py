"""A frozen ResNet, from weights named as timm and torchvision name them."""

from torch import Tensor

from vltk.features.layers import ResidualConvolution
from vltk.features.weights import Weights


class Block:
    """A bottleneck of three convolutions or, in the small ResNets, a pair."""

    def __init__(self, weights: Weights, stride: int) -> None:
        self.stride = stride
        last = 3 if "conv3" in weights else 2
        self.narrow = weights.projection("conv1", "bn1") if last == 3 else None
        self.mix = weights.convolution(f"conv{last - 1}", f"bn{last - 1}", stride)
        self.widen = ResidualConvolution(*weights.affine(f"conv{last}", f"bn{last}"))
        self.downsample = (
            weights.projection("downsample.0", "downsample.1") if "downsample" in weights else None
        )

    def __call__(self, maps: Tensor) -> Tensor:
        mixed = self.mix(self.narrow(maps, "relu") if self.narrow else maps)
        if self.downsample:
            maps = self.downsample(maps[:, :: self.stride, :: self.stride].contiguous())
        return self.widen(mixed, shortcut=maps)


class ResNet:
    def __init__(self, weights: Weights) -> None:
        self.stem = weights.convolution("conv1", "bn1", stride=2)
        self.blocks = [
            Block(block, stride=2 if stage > 1 and position == 0 else 1)
            for stage in (1, 2, 3, 4)
            for position, block in enumerate(weights.numbered(f"layer{stage}"))
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """[batch, height, width, 3] to the last map, [batch, height / 32, width / 32, channels]."""
        maps = max_pool(self.stem(pixels))
        for block in self.blocks:
            maps = block(maps)
        return maps


def max_pool(maps: Tensor) -> Tensor:
    """3x3 with stride 2, an axis at a time. torch's own also writes an int64 index for every output."""
    for axis in (1, 2):
        lines = maps.movedim(axis, 0)
        even, odd = lines[::2].clone(), lines[1::2]
        even[: len(odd)].clamp_(min=odd)
        even[1:].clamp_(min=odd[: len(even) - 1])
        maps = even.movedim(0, axis)
    return maps
