"""What tasks with boxes share: where a system's regions lie, and what it makes of any box."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vltk.batches.streams import Stream, on_device_of
from vltk.metrics.boxes import iou
from vltk.systems.system import System
from vltk.tasks.task import Task, TaskBatch

NO_REGION = -1
SHARPNESS = 4  # a region with half the best overlap has a sixteenth of its weight


def obstacle_to_boxes(system: System) -> str | None:
    if not system.fuses:
        return "it sums up an image in one vector, and has no state for a part of it"
    if getattr(system.preset, "crop_share", 0) or getattr(system.preset, "flip_share", 0):
        return "its crop_share or flip_share would move the picture under the boxes (--set them to 0)"
    if not system.data.widths and _cuts_sides_off(system):
        return "it cuts off the sides of a picture, where a box may lie"
    return None


def _cuts_sides_off(system: System) -> bool:
    wide = np.zeros((240, 320, 3), np.uint8)
    wide[:, :32] = 255
    return bool(system.fit_image(wide).max() < 128)


def boxes_of_regions(system: System, batch: TaskBatch) -> list[np.ndarray]:
    """For each image, [regions, 4]."""
    boxes = system.region_boxes(batch.visual)
    return boxes.with_values(boxes.values.float()).unpack()


def nearest_regions(boxes: ArrayLike, regions: np.ndarray) -> np.ndarray:
    overlaps = iou(boxes, regions)
    return np.where(overlaps.any(1), overlaps.argmax(1), NO_REGION)


def blend(boxes: ArrayLike, regions: np.ndarray, states: Tensor) -> Tensor:
    """For each box, the state of the region that it is, or else the mean of those that cover it best."""
    weights = iou(boxes, regions) ** SHARPNESS
    weights /= weights.sum(1, keepdims=True).clip(np.finfo(float).tiny)
    return on_device_of(states, weights.astype(np.float32)) @ states.float()


@dataclass(frozen=True)
class Seen:
    """The final states of every word and region of some texts, each fused with its own image."""

    pooled: Tensor
    words: Tensor  # [tokens, text_width]
    regions: Tensor  # [regions, region_width]
    counts: list[int]  # of each image's regions

    @classmethod
    def of(cls, task: Task, batch: TaskBatch, tokens: Stream) -> "Seen":
        system, images = task.system, task.encode_images(batch)
        texts, counts = system.encode_text(tokens), system.region_boxes(batch.visual).layout.lengths
        fused = system.fuse(
            texts, images, texts.layout.heads(tokens.layout.lengths), images.layout.tails(counts)
        )
        return cls(fused.pooled, fused.words, fused.regions, counts.tolist())

    def by_image(self, values: Tensor) -> tuple[Tensor, ...]:
        return torch.split(values, self.counts)
