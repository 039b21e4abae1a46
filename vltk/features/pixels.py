"""From decoded images to a model's input, in batches that cannot affect an image's result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vltk.features.interface import Size
from vltk.features.preprocessing import Preprocessing

# A core gains from a batch only while images are so small that reading the weights takes most of the time.
CPU_BATCH_PIXELS = 6 * 128 * 128
ACCELERATOR_BATCH_PIXELS = 4 * 800 * 1333
LARGEST_BATCH = 16


class PixelBatches:
    """Batches images of equal size only, since padding an image changes the features along its border.

    On a CPU a short batch is filled with blank images, since kernels chosen for another batch size may
    round differently. An accelerator's batches are too large to fill: most of its work would be blanks.
    """

    def __init__(self, preprocessing: Preprocessing, device: torch.device, dtype: torch.dtype) -> None:
        self.preprocessing, self.device, self.dtype = preprocessing, device, dtype
        self.mean = 255 * torch.tensor(preprocessing.mean, device=device)
        self.std = 255 * torch.tensor(preprocessing.std, device=device)

    def batch_size(self, size: Size) -> int:
        pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else ACCELERATOR_BATCH_PIXELS
        return min(max(pixels // (size[0] * size[1]), 1), LARGEST_BATCH)

    def __call__(self, images: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield positions in `images`, and a [batch, height, width, 3] input that begins with those."""
        by_size = defaultdict(list)
        for position, image in enumerate(images):
            by_size[self.preprocessing.resized((image.shape[0], image.shape[1]))].append(position)
        for size, positions in by_size.items():
            count = self.batch_size(size)
            for start in range(0, len(positions), count):
                chosen = positions[start : start + count]
                pixels = torch.zeros(
                    count if self.device.type == "cpu" else len(chosen), *size, 3, dtype=torch.uint8
                )
                for slot, position in enumerate(chosen):
                    pixels[slot] = resize(images[position], size)
                yield chosen, self.normalise(pixels.to(self.device))

    def normalise(self, pixels: Tensor) -> Tensor:
        # Whole lines at a time: arithmetic along a dimension of three does not vectorise.
        width = pixels.shape[2]
        lines = pixels.flatten(2).float().sub_(self.mean.repeat(width)).div_(self.std.repeat(width))
        return lines.to(self.dtype).view(pixels.shape)


def resize(image: np.ndarray, size: Size) -> Tensor:
    channels_first = torch.from_numpy(image.copy())[None].permute(0, 3, 1, 2)
    return functional.interpolate(channels_first, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
