"""Grid features and token states: a row for each cell of a backbone's map, with the cell's box."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import functional

from vltk.features.cells import cell_boxes
from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, Size
from vltk.features.networks import States

if TYPE_CHECKING:
    from vltk.features.grid import GridPlan


class GridExtractor(ImageExtractor):
    def __init__(self, plan: "GridPlan", device: torch.device, dtype: torch.dtype) -> None:
        self.plan, self.preprocessing = plan, plan.backbone.preprocessing
        self.network = plan.backbone.load(device, dtype)

    def input_size(self, size: Size) -> Size:
        return self.preprocessing.input_size(size)

    def batch_size(self, size: Size) -> int:
        return 1 if self.plan.crops else self.network.pixels.batch_size(size)

    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        if self.plan.crops and self.plan.grid:
            cells = cell_boxes(self.plan.grid)
            return [{"features": self.network.crop_vectors(image, cells), "boxes": cells} for image in images]
        return [
            self.rows(states, (image.shape[0], image.shape[1]))
            for image, states in zip(images, self.network(images), strict=True)
        ]

    def rows(self, states: States, size: Size) -> Arrays:
        cells, window = states.cells, self.preprocessing.window(size)
        (down, across), (height, width) = states.stride, self.input_size(size)
        boxes = cell_boxes(
            (cells.shape[0], cells.shape[1]), window, self.plan.grid, (down / height, across / width)
        )
        if self.plan.grid:
            pooled = functional.adaptive_avg_pool2d(cells[None].permute(0, 3, 1, 2), self.plan.grid)
            cells = pooled[0].permute(1, 2, 0)
        features = cells.flatten(0, 1)
        if self.plan.leading_tokens and states.leading is not None:
            features = torch.cat([states.leading, features])
            boxes = np.concatenate([np.tile(np.array(window, np.float32), (len(states.leading), 1)), boxes])
        return {"features": features.numpy(), "boxes": boxes}
