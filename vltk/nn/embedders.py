"""Tokens, regions and patches to vectors."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, join, on_device_of, take
from vltk.batches.visuals import Visual
from vltk.nn.layers import Dropout, Linear, Shape, Vocabulary


class TextEmbedder(nn.Module):
    """Word plus position, then, as in BERT and unless `plain`, plus segment, normalised and dropped out.

    With `pin_first_rows`, position 0 and segment 0 are never trained.
    """

    def __init__(
        self,
        shape: Shape,
        vocabulary: int,
        positions: int,
        segments: int = 2,
        plain: bool = False,
        pin_first_rows: bool = False,
    ) -> None:
        super().__init__()
        pinned = 0 if pin_first_rows else None
        self.words = Vocabulary(vocabulary, shape.width)
        self.positions = nn.Embedding(positions, shape.width, pinned)
        self.segments = None if plain else nn.Embedding(segments, shape.width, pinned)
        self.norm = nn.Identity() if plain else shape.layer_norm()
        self.dropout = Dropout(0 if plain else shape.dropout)

    def forward(self, text: Stream) -> Stream:
        vectors = self.words(text.values) + self.positions(on_device_of(text.values, text.layout.positions))
        return text.with_values(self.finish(vectors, torch.zeros_like(text.values)))

    def finish(self, vectors: Tensor, segments: Tensor) -> Tensor:
        return self.dropout(
            self.norm(vectors if self.segments is None else vectors + self.segments(segments))
        )


class Standardiser(nn.Module):
    """Gives each feature zero mean and unit variance, once it is fitted.

    With `root`, a square root comes first, so that a network's few large activations do not drown the rest.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, width: int, root: bool) -> None:
        super().__init__()
        self.root = root
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    def fit(self, sample: Tensor) -> None:
        deviation, mean = torch.std_mean(self._copy(sample, torch.float32), 0, correction=0)
        # The floor keeps a feature that is almost always zero from becoming huge when it does fire.
        self.scale.copy_(1 / deviation.clamp(min=max(0.25 * float(deviation.mean()), 1e-3)))
        self.shift.copy_(-mean * self.scale)

    def forward(self, features: Tensor, dtype: torch.dtype) -> Tensor:
        return self._copy(features, dtype).mul_(self.scale.to(dtype)).add_(self.shift.to(dtype))

    def _copy(self, features: Tensor, dtype: torch.dtype) -> Tensor:
        # A CPU converts between the two half precisions three times faster by way of fp32.
        values = (features.float() if features.is_cpu else features).to(dtype, copy=True)
        # A signed root that is finite at zero.
        return values.mul_(values.abs().clamp_(min=1e-12).rsqrt_()) if self.root else values


class RegionEmbedder(nn.Module):
    """The mean of the feature's and the box's projections, each normalised."""

    def __init__(self, shape: Shape, feature_width: int, feature_dropout: float) -> None:
        super().__init__()
        self.feature_dropout = Dropout(feature_dropout)
        self.features, self.features_norm = Linear(feature_width, shape.width), shape.layer_norm()
        self.boxes, self.boxes_norm = Linear(4, shape.width), shape.layer_norm()
        self.dropout = Dropout(shape.dropout)

    def forward(self, features: Tensor, boxes: Stream) -> Stream:
        if self.training and self.feature_dropout.rate:
            # An image's regions all lose the same channels. Independent noise would just average out.
            kept = self.feature_dropout(features.new_ones(len(boxes.layout), features.shape[1]))
            features = features * take(kept, boxes.layout.owners)
        total = self.features_norm(self.features(features)) + self.boxes_norm(self.boxes(boxes.values))
        return boxes.with_values(self.dropout(total / 2))


class PatchEmbedder(nn.Module):
    """A class token, then each patch's projection plus a position from a grid stretched over its image."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        width: int,
        patch_size: int,
        grid: int,
        mean: tuple[float, ...],
        deviation: tuple[float, ...],
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.grid = grid
        self.project = Linear(3 * patch_size**2, width, bias)
        self.class_token = nn.Embedding(1, width)
        self.positions = nn.Embedding(grid * grid, width)
        for name, channels in (("mean", mean), ("deviation", deviation)):
            self.register_buffer(name, 255 * torch.tensor(channels).repeat(patch_size**2), persistent=False)

    def forward(self, visual: Visual) -> Stream:
        patches = visual["patches"]
        vectors = self.project(patches.values.float().sub_(self.mean).div_(self.deviation))
        # Bilinear weights with aligned corners: [patches, x or y, grid line], then [patches, grid * grid].
        lines = torch.arange(self.grid, device=vectors.device)
        near = F.relu(1 - (visual["cells"].values[..., None] * (self.grid - 1) - lines).abs())
        weights = (near[:, 1, :, None] * near[:, 0, None, :]).flatten(1)
        vectors = vectors + weights.to(vectors.dtype) @ self.positions.weight.to(vectors.dtype)
        images = len(patches.layout)
        first = Stream(self.class_token.weight.expand(images, -1).to(vectors.dtype), Layout(np.ones(images)))
        return join(first, patches.with_values(vectors))
