"""UNITER (Chen et al., 2020): one side is masked at a time, and words are transported to regions."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear, Shape
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes, with_mask_vector


@dataclass(frozen=True)
class UniterPreset(BertPreset):
    tokenizer: str = "google-bert/bert-base-cased"
    max_tokens: int = 62
    learning_rate: float = 5e-5
    beta2: float = 0.98
    clip_norm: float = 5.0
    box_code: str = "box7"
    region_blank_share: float = 1.0
    mask_at_least_one: bool = True
    separate_passes: bool = True
    one_objective: bool = True
    objective_odds: str = "matching:3,mlm:4,region_feature:2,region_distribution:2"
    alignment_weight: float = 0.1
    region_distribution_weight: float = 1.0
    region_feature_weight: float = 1.0


SHORT_RUN: dict[str, Any] = {"objective_odds": "matching:10,mlm:2", "matching_weight": 1.0}
PRESETS = sizes(UniterPreset(), **SHORT_RUN)


class Transposed(nn.Module):
    """Another layer's matrix, used the other way round."""

    layer: Linear

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        vars(self)["layer"] = layer  # not a part of it, or its weights would be saved twice
        self.bias = nn.Parameter(torch.zeros(layer.in_features))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden @ self.layer.weight + self.bias


class Uniter(RegionBert):
    @property
    def merge(self) -> Literal["normed"]:
        return "normed"

    def build_embedder(self, shape: Shape, width: int) -> RegionEmbedder:
        self.masked_feature = nn.Embedding(1, width)
        return super().build_embedder(shape, width)

    def build_region_heads(self, shape: Shape, widths: dict[str, int]) -> tuple[nn.Module, nn.ModuleDict]:
        heads = nn.ModuleDict()
        for name, width in widths.items():
            is_tied = name == "region_feature"
            last = Transposed(self.region_embedder.features) if is_tied else Linear(shape.width, width)
            heads[name] = nn.Sequential(Transform(shape), last)
        return nn.Identity(), heads

    def encode_regions(self, visual: Visual) -> Stream:
        regions = self.regions(with_mask_vector(visual, self.masked_feature.weight))
        return self.region_embedder(*regions, self.segment(1))


SYSTEM = Uniter
