"""Region features: a backbone's last map, pooled over the detector's boxes or over given ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vltk.features.checkpoint import WEIGHTS
from vltk.features.detr import Detr
from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, Size
from vltk.features.pixels import PixelBatches
from vltk.features.pooling import pool_boxes
from vltk.features.resnet import STRIDE, ResNet
from vltk.features.weights import Weights

if TYPE_CHECKING:
    from vltk.features.region import RegionPlan


class RegionExtractor(ImageExtractor):
    def __init__(self, plan: "RegionPlan", device: torch.device, dtype: torch.dtype) -> None:
        weights = Weights.load(plan.checkpoint.file(WEIGHTS), device, dtype)
        self.pixels = PixelBatches(plan.preprocessing, device, dtype)
        self.backbone = ResNet(weights.under("model.backbone.conv_encoder.model"))
        if not plan.given_boxes:
            self.detector = Detr(weights, *plan.attention_heads)
        self.classes = torch.tensor([output for output, _ in plan.classes], device=device)
        self.regions = plan.rows

    def input_size(self, size: Size) -> Size:
        return self.pixels.preprocessing.resized(size)

    def batch_size(self, size: Size) -> int:
        return self.pixels.batch_size(size)

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        results: dict[int, Arrays] = {}
        for positions, pixels in self.pixels(images):
            maps = self.backbone(pixels)
            height, width = pixels.shape[1:3]
            to_cells = torch.tensor([width, height, width, height], device=maps.device) / STRIDE
            if boxes:
                for slot, position in enumerate(positions):
                    given = torch.tensor(boxes[position], dtype=torch.float32, device=maps.device)
                    results[position] = {"features": pool_boxes(maps[slot], given * to_cells).cpu().numpy()}
            else:
                found = self.detect(maps)
                found["features"] = pool_boxes(maps, found["boxes"] * to_cells)
                arrays = {name: tensor.cpu().numpy() for name, tensor in found.items()}
                for slot, position in enumerate(positions):
                    results[position] = {name: array[slot] for name, array in arrays.items()}
        return [results[position] for position in range(len(images))]

    def detect(self, maps: Tensor) -> dict[str, Tensor]:
        """The queries whose best class is most probable, in that order."""
        probabilities, boxes = self.detector(maps)
        classes = probabilities[..., self.classes]  # [batch, queries, classes]
        best = classes.amax(-1, keepdim=True).argsort(dim=1, descending=True, stable=True)[:, : self.regions]
        return {"boxes": boxes.take_along_dim(best, 1), "classes": classes.take_along_dim(best, 1)}
