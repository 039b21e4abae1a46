"""`--backbone`: boxes from a detector or a dataset, described by another network."""

from collections.abc import Sequence

import numpy as np
import torch

from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, Size
from vltk.features.networks import Network
from vltk.features.pooling import pool_boxes


class DescribedRegions(ImageExtractor):
    def __init__(self, finder: ImageExtractor | None, network: Network, crops: bool) -> None:
        self.finder, self.network, self.crops = finder, network, crops

    def input_size(self, size: Size) -> Size:
        return (self.finder or self.network.pixels.preprocessing).input_size(size)

    def batch_size(self, size: Size) -> int:
        return (self.finder or self.network.pixels).batch_size(size)

    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        found = self.finder(images) if self.finder else [{"boxes": given} for given in boxes]
        if self.crops:
            for image, arrays in zip(images, found, strict=True):
                arrays["features"] = self.network.crop_vectors(image, arrays["boxes"])
            return found
        for image, states, arrays in zip(images, self.network(images), found, strict=True):
            height, width = self.network.pixels.preprocessing.input_size((image.shape[0], image.shape[1]))
            to_cells = torch.tensor([width / states.stride[1], height / states.stride[0]] * 2)
            arrays["features"] = pool_boxes(states.cells, torch.tensor(arrays["boxes"]) * to_cells).numpy()
        return found
