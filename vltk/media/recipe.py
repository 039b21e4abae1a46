"""Which pictures are stored, and at what size, shape and quality."""

import math
from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in 0..1

# Each with the side that it brings to `image_size`.
RESIZE_MODES = {"keep_ratio": min, "keep_ratio_largest": max, "center_crop": min, "border": max, "no": None}
SQUARE_MODES = ("center_crop", "border")
# Each is a member's extension, with the longest side that the format holds.
ENCODE_FORMATS = {"jpg": 65_500, "png": 2**31 - 1, "webp": 16_383}
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class Recipe:
    image_size: int | None = None
    resize_mode: str = "keep_ratio"
    enlarge: bool = False
    encode_quality: int = 95  # PNG is lossless, and has none
    skip_reencode: bool = True  # for a JPEG that needs no change
    min_image_size: int = 0
    max_image_area: float = math.inf
    max_aspect_ratio: float = math.inf
    encode_format: str = "jpg"

    def objection(self, size: Size) -> str | None:
        """Why a picture of this size is not wanted."""
        short, long = sorted(size)
        reasons = {
            "under --min-image-size": short < self.min_image_size,
            "over --max-image-area": short * long > self.max_image_area,
            "over --max-aspect-ratio": long / short > self.max_aspect_ratio,
        }
        return next((f"{long} x {short} is {reason}" for reason, holds in reasons.items() if holds), None)

    def scaled(self, size: Size) -> Size:
        """The whole picture's new size, before any cropping or padding."""
        side = RESIZE_MODES[self.resize_mode]
        if not side or not self.image_size or (side(size) <= self.image_size and not self.enlarge):
            return size
        width, height = (max(round(length * self.image_size / side(size)), 1) for length in size)
        return width, height

    def framed(self, pixels: np.ndarray, original: Size) -> tuple[np.ndarray, Box]:
        """Scaled pixels made square if the mode says so, and the part of the picture that they then show."""
        height, width = pixels.shape[:2]
        side = self.image_size
        is_left_alone = not self.enlarge and (width, height) == original
        if self.resize_mode not in SQUARE_MODES or not side or is_left_alone:
            return pixels, WHOLE
        left, top = int((width - side) / 2), int((height - side) / 2)  # negative for a border
        part = pixels[max(top, 0) :, max(left, 0) :][:side, :side]
        square = np.full((side, side, 3), 255, np.uint8)
        square[max(-top, 0) :, max(-left, 0) :][: part.shape[0], : part.shape[1]] = part
        return square, (left / width, top / height, (left + side) / width, (top + side) / height)
