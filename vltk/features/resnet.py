"""A frozen bottleneck ResNet, from weights named as timm and torchvision name them."""

from torch import Tensor
from torch.nn import functional

from vltk.features.weights import Weights

STRIDE = 32  # pixels to a cell of the last map


class Bottleneck:
    def __init__(self, weights: Weights, stride: int) -> None:
        self.stride = stride
        self.narrow = weights.projection("conv1", "bn1")
        self.mix = weights.convolution("conv2", "bn2", stride)
        self.widen = weights.projection("conv3", "bn3")
        self.downsample = (
            weights.projection("downsample.0", "downsample.1") if "downsample" in weights else None
        )

    def __call__(self, maps: Tensor) -> Tensor:
        mixed = self.mix(self.narrow(maps, relu=True))
        if self.downsample:
            maps = self.downsample(maps[:, :: self.stride, :: self.stride].contiguous())
        return self.widen.plus(mixed, maps).relu_()


class ResNet:
    def __init__(self, weights: Weights) -> None:
        self.stem = weights.convolution("conv1", "bn1", stride=2)
        self.blocks = [
            Bottleneck(block, stride=2 if stage > 1 and position == 0 else 1)
            for stage in (1, 2, 3, 4)
            for position, block in enumerate(weights.numbered(f"layer{stage}"))
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """[batch, height, width, 3] to the last map, [batch, height / 32, width / 32, 2048]."""
        maps = self.stem(pixels).permute(0, 3, 1, 2)
        maps = functional.max_pool2d(maps, kernel_size=3, stride=2, padding=1).permute(0, 2, 3, 1)
        for block in self.blocks:
            maps = block(maps)
        return maps
