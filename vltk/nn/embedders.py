"""Tokens, regions and patches to vectors."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Stream, join, on_device_of, one_each, take
from vltk.batches.visuals import Visual
from vltk.nn.layers import Dropout, Linear, Shape, Vocabulary
from vltk.nn.perturbation import perturbed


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
        layout = text.layout
        vectors = perturbed("text", self.words(text.values), layout)
        vectors = vectors + self.positions(on_device_of(vectors, layout.places))
        return text.with_values(self.finish(vectors, self.segments_of(text)))

    def segments_of(self, text: Stream) -> Tensor:
        if self.segments is None or "segment" not in text.layout.marks:
            return torch.zeros(len(text.values), dtype=torch.long, device=text.values.device)
        marks = np.minimum(text.layout.marks["segment"].astype(np.int64), self.segments.num_embeddings - 1)
        return on_device_of(text.values, marks)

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


def box_numbers(boxes: Tensor, code: str) -> Tensor:
    """The corners; box5 adds the area, box6 the sides, and box7 the sides and then the area."""
    if code == "box4":
        return boxes
    boxes = boxes.float()
    sides = boxes[:, 2:] - boxes[:, :2]
    area = sides.prod(1, keepdim=True)
    return torch.cat([boxes, *{"box5": [area], "box6": [sides], "box7": [sides, area]}[code]], 1)


def with_global_region(features: Stream, boxes: Tensor) -> tuple[Stream, Tensor]:
    """Each image gains a first region that covers it, and has the mean of its features."""
    whole = F.pad(boxes.new_ones(len(features.layout), 2), (2, 0))
    means = one_each(features.mean().to(features.values.dtype))
    return join(means, features), join(one_each(whole), features.with_values(boxes)).values


class RegionEmbedder(nn.Module):
    """A feature's and a box's projections, merged.

    `mean` normalises each and averages; `sum` normalises their sum; `normed` normalises each and the sum;
    `raw` normalises nothing.
    """

    def __init__(
        self,
        shape: Shape,
        feature_width: int,
        feature_dropout: float = 0.0,
        merge: Literal["mean", "sum", "normed", "raw"] = "mean",
        box_code: str = "box4",
        global_region: bool = False,
    ) -> None:
        super().__init__()
        self.merge, self.box_code, self.global_region = merge, box_code, global_region
        own_norm = shape.layer_norm if merge in ("mean", "normed") else nn.Identity
        self.feature_dropout = Dropout(feature_dropout)
        self.features, self.features_norm = Linear(feature_width, shape.width), own_norm()
        if box_code != "none":
            self.boxes, self.boxes_norm = Linear(int(box_code[-1]), shape.width), own_norm()
        self.norm = shape.layer_norm() if merge in ("sum", "normed") else nn.Identity()
        self.dropout = Dropout(shape.dropout)

    def forward(self, features: Stream, boxes: Stream, added: Tensor | None = None) -> Stream:
        """`added` joins the sum before its norm: a segment's row, say."""
        projected = self.project(features, boxes)
        total = projected.values if added is None else projected.values + added.to(projected.values.dtype)
        return projected.with_values(self.dropout(self.norm(total)))

    def project(self, features: Stream, boxes: Stream) -> Stream:
        values, corners = perturbed("images", features.values, features.layout), boxes.values
        if self.training and self.feature_dropout.rate:
            # An image's regions all lose the same channels. Independent noise would just average out.
            kept = self.feature_dropout(values.new_ones(len(features.layout), values.shape[1]))
            values = values * take(kept, features.layout.owners)
        regions = features.with_values(values)
        if self.global_region:
            regions, corners = with_global_region(regions, corners)
        total = self.features_norm(self.features(regions.values))
        if self.box_code != "none":
            total = total + self.boxes_norm(self.boxes(box_numbers(corners, self.box_code)))
        return regions.with_values(total / 2 if self.merge == "mean" else total)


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

    def forward(self, visual: Visual, mask_token: Tensor | None = None) -> Stream:
        """`mask_token` stands for the patches that are marked `masked`."""
        patches = visual["patches"]
        vectors = self.project(patches.values.float().sub_(self.mean).div_(self.deviation))
        vectors = perturbed("images", vectors, patches.layout)
        if mask_token is not None and "masked" in patches.layout.marks:
            is_masked = on_device_of(vectors, patches.layout.marks["masked"][:, None])
            vectors = torch.where(is_masked, mask_token.to(vectors.dtype), vectors)
        # Bilinear weights with aligned corners: [patches, x or y, grid line], then [patches, grid * grid].
        lines = torch.arange(self.grid, device=vectors.device)
        near = F.relu(1 - (visual["cells"].values[..., None] * (self.grid - 1) - lines).abs())
        weights = (near[:, 1, :, None] * near[:, 0, None, :]).flatten(1)
        vectors = vectors + weights.to(vectors.dtype) @ self.positions.weight.to(vectors.dtype)
        first = self.class_token.weight.expand(len(patches.layout), -1).to(vectors.dtype)
        return join(one_each(first), patches.with_values(vectors))
