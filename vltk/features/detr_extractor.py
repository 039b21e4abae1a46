"""DETR's regions by vltk's own layers: the backbone's last map, pooled over the boxes found or given."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vltk.features.backbone import RESNET_STRIDE
from vltk.features.checkpoint import Checkpoint
from vltk.features.detectors import PlainDetr, Selection
from vltk.features.detr import Detr
from vltk.features.images import ImageExtractor
from vltk.features.interface import Arrays, Size
from vltk.features.pixels import PixelBatches
from vltk.features.pooling import pool_boxes
from vltk.features.resnet import ResNet
from vltk.features.weights import Weights


class DetrExtractor(ImageExtractor):
    def __init__(
        self, detector: PlainDetr, selection: Selection | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        weights = Weights.load(Checkpoint(detector.name), device, dtype)
        self.selection = selection
        self.pixels = PixelBatches(detector.preprocessing, device, dtype)
        self.backbone = ResNet(weights.under("model.backbone.conv_encoder.model"))
        if selection:
            self.detr = Detr(weights, *detector.attention_heads)
        self.classes = torch.tensor([output for output, _ in detector.classes], device=device)

    def input_size(self, size: Size) -> Size:
        return self.pixels.preprocessing.resized(size)

    def batch_size(self, size: Size) -> int:
        return self.pixels.batch_size(size)

    def __call__(self, images: Sequence[np.ndarray], boxes: Sequence[np.ndarray] = ()) -> list[Arrays]:
        def regions(pixels: Tensor, positions: list[int]) -> list[Arrays]:
            height, width = pixels.shape[1:3]
            to_cells = torch.tensor([width, height, width, height], device=pixels.device) / RESNET_STRIDE
            maps = self.backbone(pixels)
            if self.selection:
                found = self.detect(maps, self.selection)[: len(positions)]
            else:
                found = [{"boxes": torch.tensor(boxes[each]).to(to_cells)} for each in positions]
            for slot, tensors in enumerate(found):
                tensors["features"] = pool_boxes(maps[slot], tensors["boxes"] * to_cells)
            return [{name: tensor.cpu().numpy() for name, tensor in tensors.items()} for tensors in found]

        return self.pixels.run(images, regions)

    def detect(self, maps: Tensor, selection: Selection) -> list[dict[str, Tensor]]:
        probabilities, all_boxes = self.detr(maps)
        found = []
        for classes, boxes in zip(probabilities[..., self.classes], all_boxes, strict=True):
            kept = selection.choose(classes.amax(-1))
            found.append({"boxes": boxes[kept], "classes": classes[kept]})
        return found
