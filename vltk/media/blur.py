"""Making parts of a picture, such as faces, unrecognisable."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

# Both are shares of a box's longer side.
MARGIN, SIGMA = 0.1, 0.15


def blurred(pixels: np.ndarray, boxes: Sequence[Sequence[float]]) -> np.ndarray:
    """`boxes` are x0, y0, x1, y1 in 0..1."""
    image = Image.fromarray(pixels)
    for box in boxes:
        x0, y0, x1, y1 = (np.clip(box, 0, 1) * (image.size * 2)).tolist()
        side = max(x1 - x0, y1 - y0)
        margin = MARGIN * side
        left, top = max(int(x0 - margin), 0), max(int(y0 - margin), 0)
        right, bottom = min(math.ceil(x1 + margin), image.width), min(math.ceil(y1 + margin), image.height)
        patch = image.crop((left, top, right, bottom))
        image.paste(patch.filter(ImageFilter.GaussianBlur(max(SIGMA * side, 1))), (left, top))
    return np.array(image)
