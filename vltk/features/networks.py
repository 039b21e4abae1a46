"""A loaded backbone: from images to their maps, by vltk's own layers or by the model's library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vltk.features.backbone import RESNET_STRIDE, Backbone
from vltk.features.interface import Size
from vltk.features.pixels import PixelBatches
from vltk.features.pooling import stride_of
from vltk.features.pretrained import counting_flops, in_precision, load_timm, load_transformers, refusal
from vltk.features.resnet import ResNet
from vltk.features.vit import VisionTransformer
from vltk.features.weights import Weights

# How many pixels a core takes at once. A library's kernels may round by an image's place in the batch.
CPU_BATCH_PIXELS = {"resnet": 4 * 224 * 224, "vit": 224 * 224, "timm": 1, "transformers": 1}
MOST_LEADING_TOKENS = 16
PYRAMID_STRIDES = (32, 16, 64, 8)  # of transformers such as Swin, whose last tokens are not its patches


class States(NamedTuple):
    cells: Tensor  # [..., rows, columns, width]
    leading: Tensor | None  # [..., tokens, width]: a transformer's class token, and any like it
    stride: tuple[float, float]  # pixels to a cell, down and across


class Network:
    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.forward: Callable[[Tensor], States]
        if backbone.runner == "vit" and dtype == torch.float32:
            # A few of a ViT's tokens magnify rounding a thousandfold, so only the same kernels agree to 1e-4.
            backbone = replace(backbone, runner="transformers")
        if backbone.runner == "resnet":
            resnet = ResNet(Weights.load(backbone.checkpoint, device, dtype))
            self.forward = lambda pixels: States(resnet(pixels), None, (RESNET_STRIDE, RESNET_STRIDE))
        elif backbone.runner == "vit":
            config = backbone.checkpoint.settings("config.json")
            vit = VisionTransformer(Weights.load(backbone.checkpoint, device, dtype), config, backbone.cells)
            self.forward = lambda pixels: from_tokens(vit(pixels), size_of(pixels), vit.patch)
        else:
            self.forward = LibraryModel(backbone, device, dtype)
            dtype = torch.float32
        self.pixels = PixelBatches(backbone.preprocessing, device, dtype, CPU_BATCH_PIXELS[backbone.runner])

    def __call__(self, images: Sequence[np.ndarray]) -> list[States]:
        """Each image's states, in fp32 on the CPU."""

        def each(pixels: Tensor, positions: list[int]) -> list[States]:
            cells, leading, stride = self.forward(pixels)
            cells, leading = cells.cpu(), None if leading is None else leading.cpu()
            return [
                States(cells[slot].float(), None if leading is None else leading[slot].float(), stride)
                for slot in range(len(positions))
            ]

        return self.pixels.run(images, each)

    def crop_vectors(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """[boxes, width]: the mean of the map of each box's pixels, taken for an image of their own."""
        height, width = image.shape[:2]
        crops = []
        for left, top, right, bottom in np.rint(boxes * [width, height, width, height]).astype(int).tolist():
            left, top = min(left, width - 1), min(top, height - 1)
            crops.append(image[top : max(bottom, top + 1), left : max(right, left + 1)])
        return np.stack([states.cells.mean((0, 1)).numpy() for states in self(crops)])


class LibraryModel:
    """Any timm or transformers model whose last states are a map, or tokens that make one."""

    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.is_timm = device, dtype, backbone.runner == "timm"
        self.model: Any
        self.options: dict[str, Any] = {}
        if self.is_timm:
            self.model = load_timm(backbone.checkpoint, backbone.usual_size, device)
            patch = getattr(getattr(self.model, "patch_embed", None), "patch_size", None)
        else:
            whole = load_transformers(backbone.checkpoint, "AutoModel", device, torch.float32)
            self.model = getattr(whole, "vision_model", whole)  # CLIP and its kin have a text tower too
            config = self.model.config
            patch = getattr(config, "patch_size", None)
            resized = backbone.usual_size != (getattr(config, "image_size", None),) * 2
            if resized and "interpolate_pos_encoding" in signature(self.model.forward).parameters:
                self.options["interpolate_pos_encoding"] = True
            if config.model_type == "vit_mae":  # which would hide and shuffle patches at random
                config.mask_ratio = 0.0
        self.patch: Any = patch[0] if isinstance(patch, list | tuple) else patch

    def __call__(self, pixels: Tensor) -> States:
        size, pixels = size_of(pixels), pixels.permute(0, 3, 1, 2)
        with in_precision(self.device, self.dtype):
            states = self.model.forward_features(pixels) if self.is_timm else self.last_states(pixels)
        if states.ndim == 3:
            return from_tokens(states, size, self.patch)
        cells = states if getattr(self.model, "output_fmt", None) == "NHWC" else states.permute(0, 2, 3, 1)
        return States(cells, None, stride_of(size, size_of(cells)))

    def last_states(self, pixels: Tensor) -> Tensor:
        options = self.options
        if self.model.config.model_type == "vit_mae":
            order = torch.arange(
                math.prod(side // self.patch for side in pixels.shape[2:]), device=self.device
            )
            options = options | {"noise": order.expand(len(pixels), -1)}
        return self.model(pixel_values=pixels, **options).last_hidden_state


def size_of(batch: Tensor) -> Size:
    return batch.shape[1], batch.shape[2]


def from_tokens(tokens: Tensor, size: Size, patch: int | None) -> States:
    """[batch, tokens, width] ends with the cells, row by row."""
    grids = [(patch, size[0] // patch, size[1] // patch)] if patch else []
    grids += [
        (stride, math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in PYRAMID_STRIDES
    ]
    for stride, rows, columns in grids:
        leading = tokens.shape[1] - rows * columns
        if 0 <= leading <= (MOST_LEADING_TOKENS if stride == patch else 1):
            cells = tokens[:, leading:].unflatten(1, (rows, columns))
            return States(cells, tokens[:, :leading], (stride, stride))
    raise ValueError(f"its {tokens.shape[1]} tokens make no grid")


def measured(backbone: Backbone) -> Backbone:
    """With its sizes and its cost, found by running it once. A model that cannot run is refused here."""
    network = backbone.load(torch.device("cpu"), torch.float32)
    try:
        with counting_flops() as counter:
            [states] = network([np.zeros((480, 640, 3), np.uint8)])
    except (ValueError, TypeError, AttributeError, RuntimeError, AssertionError) as error:
        raise refusal(backbone.checkpoint, error) from error
    rows, columns, width = states.cells.shape
    return replace(
        backbone,
        width=width,
        cells=(rows, columns),
        flops_per_pixel=counter.get_total_flops() / math.prod(backbone.usual_size),
        has_tokens=states.leading is not None or bool(timm_settings(backbone).get("fixed_input_size")),
        leading_tokens=0 if states.leading is None else len(states.leading),
    )


def timm_settings(backbone: Backbone) -> dict[str, Any]:
    return backbone.checkpoint.settings("config.json").get("pretrained_cfg") or {}
