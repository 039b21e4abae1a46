"""A frozen ViT or DINOv2, from weights named as transformers saves them.

Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words". States stay in fp32 between layers.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vltk.features.interface import Size
from vltk.features.layers import Projection, attend
from vltk.features.weights import Weights

# A layer's norms and its feed-forward pair.
NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


class Layer:
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        first_norm, second_norm, expand, contract = NAMES[config["model_type"]]
        self.heads = config["num_attention_heads"]
        self.first_norm = weights.layer_norm(first_norm, config["layer_norm_eps"])
        self.second_norm = weights.layer_norm(second_norm, config["layer_norm_eps"])
        parts = [weights.affine(f"attention.attention.{part}") for part in ("query", "key", "value")]
        self.project = Projection(*map(torch.cat, zip(*parts, strict=True)))
        self.mix = scaled_projection(weights, "attention.output.dense", "layer_scale1")
        self.expand = weights.projection(expand)
        self.contract = scaled_projection(weights, contract, "layer_scale2")

    def __call__(self, states: Tensor) -> Tensor:
        projected = self.project(self.first_norm(states)).unflatten(-1, (3, self.heads, -1))
        attended = attend(*projected.permute(2, 0, 3, 1, 4).contiguous().unbind())
        states += self.mix(attended.transpose(1, 2).flatten(2))
        states += self.contract(self.expand(self.second_norm(states), "gelu"))
        return states


def scaled_projection(weights: Weights, name: str, scale_name: str) -> Projection:
    """With DINOv2's layer scale folded in."""
    if scale_name not in weights:
        return weights.projection(name)
    scale = weights[f"{scale_name}.lambda1"]
    weight = weights[f"{name}.weight"] * scale[:, None]
    return Projection(weight.to(weights.dtype), weights[f"{name}.bias"] * scale)


class VisionTransformer:
    def __init__(self, weights: Weights, config: dict[str, Any], cells: Size) -> None:
        if config["model_type"] in weights:  # saved with a head
            weights = weights.under(config["model_type"])
        self.patch: int = config["patch_size"]
        self.cells = cells
        kernel, bias = weights.affine("embeddings.patch_embeddings.projection")
        self.embed = Projection(kernel.permute(0, 2, 3, 1).flatten(1), bias)
        positions = weights["embeddings.position_embeddings"]
        self.class_token = weights["embeddings.cls_token"] + positions[:, :1]
        self.positions = stretched(positions[:, 1:], cells)
        self.layers = [
            Layer(weights.under(f"encoder.layer.{depth}"), config)
            for depth in range(config["num_hidden_layers"])
        ]
        self.norm = weights.layer_norm("layernorm", config["layer_norm_eps"])

    def __call__(self, pixels: Tensor) -> Tensor:
        """[batch, height, width, 3] to [batch, 1 + cells, width]."""
        (rows, columns), patch = self.cells, self.patch
        lines = pixels[:, : rows * patch, : columns * patch].reshape(-1, rows, patch, columns, patch * 3)
        patches = lines.transpose(2, 3).reshape(len(pixels), rows * columns, -1)
        states = torch.cat(
            [self.class_token.expand(len(pixels), -1, -1), self.positions + self.embed(patches)], 1
        )
        for layer in self.layers:
            states = layer(states)
        return self.norm(states)


def stretched(positions: Tensor, cells: Size) -> Tensor:
    """The square grid of learned positions, [1, cells, width], resized to another grid."""
    side = math.isqrt(positions.shape[1])
    if cells == (side, side):
        return positions
    grid = positions.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return functional.interpolate(grid, cells, mode="bicubic").permute(0, 2, 3, 1).flatten(1, 2)
