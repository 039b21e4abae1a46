"""From decoded images to a model's input, in batches that cannot affect an image's result."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vltk.features.interface import Size
from vltk.features.preprocessing import Preprocessing

Result = TypeVar("Result")

# A core gains from a batch only while images are so small that reading the weights takes most of the time.
CPU_BATCH_PIXELS = 6 * 128 * 128
ACCELERATOR_BATCH_PIXELS = 4 * 800 * 1333
LARGEST_CPU_BATCH, LARGEST_ACCELERATOR_BATCH = 16, 32
TORCH_FILTERS = ("bilinear", "bicubic")

# Many threads decode for a GPU, but few at a time hold a batch in its memory.
_gpu_turns = threading.Semaphore(2)


def turn_on(device: torch.device) -> AbstractContextManager[Any]:
    return _gpu_turns if device.type == "cuda" else nullcontext()


class PixelBatches:
    """Batches images of equal size only, since padding an image changes the features along its border.

    A short batch is filled with blank images, since kernels chosen for another batch size may round
    differently. The exception is an accelerator given images of many sizes: most of its work would be blanks.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        device: torch.device,
        dtype: torch.dtype,
        cpu_pixels: int = CPU_BATCH_PIXELS,
    ) -> None:
        if dtype == torch.bfloat16 and preprocessing.filter in TORCH_FILTERS:
            # It is eight times as fast as Pillow, and its odd grey level is lost in bf16's own rounding.
            preprocessing = replace(preprocessing, resizer="torch")
        self.preprocessing, self.device, self.dtype = preprocessing, device, dtype
        self.mean = 255 * torch.tensor(preprocessing.mean, device=device)
        self.std = 255 * torch.tensor(preprocessing.std, device=device)
        on_cpu = device.type == "cpu"
        self.fills = on_cpu or preprocessing.fixed_size is not None
        self.batch_pixels = cpu_pixels if on_cpu else ACCELERATOR_BATCH_PIXELS
        self.largest_batch = LARGEST_CPU_BATCH if on_cpu else LARGEST_ACCELERATOR_BATCH

    def batch_size(self, size: Size) -> int:
        return min(max(self.batch_pixels // (size[0] * size[1]), 1), self.largest_batch)

    @torch.inference_mode()
    def run(
        self, images: Sequence[np.ndarray], model: Callable[[Tensor, list[int]], Sequence[Result]]
    ) -> list[Result]:
        """Each image's result. `model` gets [batch, height, width, 3], and which `images` it begins with."""
        by_size = defaultdict(list)
        for position, image in enumerate(images):
            by_size[self.preprocessing.input_size((image.shape[0], image.shape[1]))].append(position)
        results: dict[int, Result] = {}
        for size, positions in by_size.items():
            count = self.batch_size(size)
            for start in range(0, len(positions), count):
                chosen = positions[start : start + count]
                pixels = torch.zeros(count if self.fills else len(chosen), *size, 3, dtype=torch.uint8)
                for slot, position in enumerate(chosen):
                    pixels[slot] = fit(images[position], self.preprocessing)
                with turn_on(self.device):
                    results.update(zip(chosen, model(self.normalise(pixels), chosen), strict=False))
        return [results[position] for position in range(len(images))]

    def prepare(self, images: Sequence[np.ndarray]) -> Tensor:
        """[images, height, width, 3], for images that come to one size."""
        return self.normalise(torch.stack([fit(image, self.preprocessing) for image in images]))

    def normalise(self, pixels: Tensor) -> Tensor:
        # Whole lines at a time: arithmetic along a dimension of three does not vectorise.
        width = pixels.shape[2]
        lines = pixels.to(self.device).flatten(2).float()
        lines.sub_(self.mean.repeat(width)).div_(self.std.repeat(width))
        return lines.to(self.dtype).view(pixels.shape)


def fit(image: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """The bytes that the model sees, [height, width, 3]."""
    height, width = preprocessing.trimmed((image.shape[0], image.shape[1]))
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    size = preprocessing.resized((height, width))
    image = image[top : top + height, left : left + width]
    pixels = resize(image, size, preprocessing.filter, preprocessing.resizer)
    (top, left), (height, width) = preprocessing.crop_corner(size), preprocessing.crop or size
    pixels = pixels[top : top + height, left : left + width]
    return pixels.flip(-1) if preprocessing.bgr else pixels


def resize(image: np.ndarray, size: Size, filter: str, resizer: str = "torch") -> Tensor:
    if resizer == "pillow":
        resized = Image.fromarray(image).resize(size[::-1], Image.Resampling[filter.upper()])
        return torch.from_numpy(np.array(resized))
    channels_first = torch.from_numpy(np.require(image, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return functional.interpolate(channels_first, size, mode=filter, antialias=True)[0].permute(1, 2, 0)
