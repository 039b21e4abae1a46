"""Random changes to a training image, which like every draw follow from its place in the batch."""

import math
from dataclasses import dataclass

import numpy as np

LOTS = 8  # the random numbers that an image needs
WIDEST_STRETCH = 4 / 3  # of a crop's proportions
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Augmentation:
    crop: float = 0  # the largest share of the area that is cut away
    flip: float = 0  # the share of images that are mirrored
    jitter: float = 0  # the largest relative change of brightness, contrast and saturation

    def __bool__(self) -> bool:
        return bool(self.crop or self.flip or self.jitter)

    def frame(self, pixels: np.ndarray, lots: np.ndarray) -> np.ndarray:
        """Before the system's own resizing."""
        if self.crop:
            side, stretch = math.sqrt(1 - self.crop * lots[0]), WIDEST_STRETCH ** (lots[1] - 0.5)
            stretch = min(max(stretch, side), 1 / side)
            sizes = np.maximum(np.round(np.array(pixels.shape[:2]) * [side / stretch, side * stretch]), 1)
            (top, left), (height, width) = ((pixels.shape[:2] - sizes + 1) * lots[2:4]).astype(int), sizes
            pixels = pixels[top : top + int(height), left : left + int(width)]
        return pixels

    def colour(self, pixels: np.ndarray, lots: np.ndarray) -> np.ndarray:
        """After it, when there are few pixels."""
        if lots[4] < self.flip:
            pixels = pixels[:, ::-1]
        if not self.jitter:
            return pixels
        brightness, contrast, saturation = (1 + self.jitter * (2 * lots[5:8] - 1)).tolist()
        grey = (pixels @ LUMA)[..., None]
        saturated = grey + saturation * (pixels - grey)
        changed = brightness * (grey.mean() + contrast * (saturated - grey.mean()))
        return changed.round().clip(0, 255).astype(np.uint8)
