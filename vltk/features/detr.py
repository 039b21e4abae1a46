"""DETR's transformer and heads, frozen: from a backbone's map to classes and boxes.

Carion et al. 2020, "End-to-End Object Detection with Transformers". A batch holds images of one
size, so nothing is padded and nothing needs a mask. States stay in fp32 between layers, which costs little
and keeps the order of the regions closer to fp32's.
"""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from vltk.features.layers import attend
from vltk.features.weights import Weights

# The decoder's few queries would feel the rounding of their scores.
FEWEST_QUERIES_TO_ROUND = 301


class Attention:
    """Multi-head attention, then the shortcut and the norm."""

    def __init__(self, layer: Weights, name: str, heads: int) -> None:
        self.heads = heads
        self.query, self.key, self.value, self.output = (
            layer.projection(f"{name}.{part}_proj") for part in ("q", "k", "v", "out")
        )
        self.norm = layer.layer_norm(f"{name}_layer_norm")

    def __call__(self, states: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (
            projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [batch, heads, tokens, 32]
            for projected in (self.query(queries), self.key(keys), self.value(values))
        )
        attended = attend(queries, keys, values, may_round=queries.shape[-2] >= FEWEST_QUERIES_TO_ROUND)
        return self.norm(states + self.output(attended.transpose(1, 2).flatten(2)))


class Layer:
    """An encoder layer or, where the weights have cross-attention, a decoder layer."""

    def __init__(self, weights: Weights, heads: int) -> None:
        self.self_attention = Attention(weights, "self_attn", heads)
        if "encoder_attn" in weights:
            self.cross_attention = Attention(weights, "encoder_attn", heads)
        self.expand, self.contract = weights.projection("fc1"), weights.projection("fc2")
        self.norm = weights.layer_norm("final_layer_norm")

    def __call__(
        self, states: Tensor, positions: Tensor, image: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`image` is the encoder's output, as keys and as values."""
        placed = states + positions  # queries and keys get positions; values never do
        states = self.self_attention(states, placed, placed, states)
        if image:
            states = self.cross_attention(states, states + positions, *image)
        return self.norm(states + self.contract(self.expand(states, "relu")))


class Detr:
    def __init__(self, weights: Weights, encoder_heads: int, decoder_heads: int) -> None:
        model = weights.under("model")
        self.embed = model.projection("input_projection")
        self.queries = model["query_position_embeddings.weight"]
        self.encoder = [Layer(each, encoder_heads) for each in model.numbered("encoder.layers")]
        self.decoder = [Layer(each, decoder_heads) for each in model.numbered("decoder.layers")]
        self.norm = model.layer_norm("decoder.layernorm")
        # The heads are cheap, and in bf16 they would round a box's edges by several pixels.
        exact = replace(weights, dtype=torch.float32)
        self.classify = exact.projection("class_labels_classifier")
        self.locate = [exact.projection(f"bbox_predictor.layers.{depth}") for depth in range(3)]

    def __call__(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's class probabilities, no-object last, and its box as x0 y0 x1 y1 in 0..1."""
        batch, height, width, _ = maps.shape
        cells = self.embed(maps.flatten(1, 2)).float()
        positions = sine_positions(height, width, cells.shape[-1]).to(cells)
        for layer in self.encoder:
            cells = layer(cells, positions)

        image = (cells + positions, cells)
        objects = cells.new_zeros(batch, *self.queries.shape)
        for layer in self.decoder:
            objects = layer(objects, self.queries, image)

        objects = self.norm(objects)
        first, second, last = self.locate
        logits = last(second(first(objects, "relu"), "relu"))
        # Image by image, because sigmoid rounds a tensor's last few values differently from the rest.
        centre, size = torch.stack([each.sigmoid() for each in logits]).chunk(2, -1)
        boxes = torch.cat([centre - size / 2, centre + size / 2], -1).clamp(0, 1)
        return self.classify(objects).softmax(-1), boxes


@lru_cache(maxsize=32)
def sine_positions(height: int, width: int, channels: int) -> Tensor:
    """[height * width, channels]: waves of each cell's row, then of its column."""
    frequencies = 10_000 ** -(torch.arange(channels // 4) / (channels // 4))

    def waves(cells: int) -> Tensor:
        angles = torch.outer(torch.arange(1, cells + 1) / (cells + 1e-6) * math.tau, frequencies)
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    return torch.cat([waves(height).repeat_interleave(width, 0), waves(width).repeat(height, 1)], 1)
