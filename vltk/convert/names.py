"""Which of transformers' tensors each of ours is. One table serves both directions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.convert.source import Source

Names = dict[str, tuple[str, ...]]  # a fused projection is several of theirs
Tensors = dict[str, Tensor]


def affine(ours: str, *theirs: str) -> Names:
    return {f"{ours}.{kind}": tuple(f"{one}.{kind}" for one in theirs) for kind in ("weight", "bias")}


def table(ours: str, theirs: str) -> Names:
    return {f"{ours}.weight": (f"{theirs}.weight",)}


def transform(ours: str, theirs: str) -> Names:
    return affine(f"{ours}.dense", f"{theirs}.dense") | affine(f"{ours}.norm", f"{theirs}.LayerNorm")


def bert_embedder(ours: str, theirs: str) -> Names:
    return (
        table(f"{ours}.words", f"{theirs}.word_embeddings")
        | table(f"{ours}.positions", f"{theirs}.position_embeddings")
        | table(f"{ours}.segments", f"{theirs}.token_type_embeddings")
        | affine(f"{ours}.norm", f"{theirs}.LayerNorm")
    )


@dataclass(frozen=True)
class LayerNames:
    """Their modules within one layer."""

    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    widen: str
    narrow: str
    network_norm: str
    gains: tuple[str, ...] = ()

    def layer(self, ours: str, theirs: str) -> Names:
        modules = {
            "attention.qkv": self.qkv,
            "attention.out": [self.out],
            "around_attention.norm": [self.attention_norm],
            "widen": [self.widen],
            "narrow": [self.narrow],
            "around_network.norm": [self.network_norm],
        }
        names: Names = {}
        for module, others in modules.items():
            names |= affine(f"{ours}.{module}", *(f"{theirs}.{other}" for other in others))
        for module, gain in zip(("attention.out", "narrow"), self.gains, strict=False):
            names[f"{ours}.{module}.gain"] = (f"{theirs}.{gain}",)
        return names

    def stack(self, ours: str, theirs: str, depth: int) -> Names:
        layers = (self.layer(f"{ours}.layers.{number}", f"{theirs}.{number}") for number in range(depth))
        return {name: others for layer in layers for name, others in layer.items()}


def qkv(module: str) -> tuple[str, ...]:
    return tuple(f"{module}.{part}" for part in ("query", "key", "value"))


def bert_layer(
    attention: str = "attention", widen: str = "intermediate", narrow: str = "output"
) -> LayerNames:
    out = f"{attention}.output.dense", f"{attention}.output.LayerNorm"
    return LayerNames(
        qkv(f"{attention}.self"), *out, f"{widen}.dense", f"{narrow}.dense", f"{narrow}.LayerNorm"
    )


_VIT_ATTENTION = qkv("attention.attention"), "attention.output.dense"
VIT_LAYER = LayerNames(
    *_VIT_ATTENTION, "layernorm_before", "intermediate.dense", "output.dense", "layernorm_after"
)
DINOV2_LAYER = LayerNames(
    *_VIT_ATTENTION, "norm1", "mlp.fc1", "mlp.fc2", "norm2", ("layer_scale1.lambda1", "layer_scale2.lambda1")
)
CLIP_LAYER = LayerNames(
    tuple(f"self_attn.{part}_proj" for part in "qkv"),
    *("self_attn.out_proj", "layer_norm1", "mlp.fc1", "mlp.fc2", "layer_norm2"),
)
DISTILBERT_LAYER = LayerNames(
    tuple(f"attention.{part}_lin" for part in "qkv"),
    *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


@dataclass(frozen=True)
class PatchNames:
    """Their convolution is our projection, and our class token includes its position."""

    convolution: str
    class_token: str
    positions: str
    is_batched: bool  # whether the last two have leading dimensions of one

    def read(self, source: Source, ours: str, grid: int) -> Tensors:
        """Positions are resampled to `grid`, as transformers resamples them for another size."""
        kernel, positions = source.take(f"{self.convolution}.weight"), source.take(self.positions)
        positions = positions.reshape(-1, positions.shape[-1])  # [1 + cells, width]
        side = math.isqrt(len(positions) - 1)
        if side**2 != len(positions) - 1:
            raise source.refusal("its patches do not form a square")
        cells = positions[1:].T.reshape(1, -1, side, side)
        cells = cells if side == grid else F.interpolate(cells, (grid, grid), mode="bicubic")
        found = {
            "project.weight": kernel.permute(0, 2, 3, 1).flatten(1),
            "class_token.weight": source.take(self.class_token).view(1, -1) + positions[0],
            "positions.weight": cells[0].flatten(1).T,
        }
        if self.is_batched:  # CLIP's, which is not, has no bias
            found["project.bias"] = source.take(f"{self.convolution}.bias")
        return {f"{ours}.{name}": tensor for name, tensor in found.items()}

    def write(self, state: Mapping[str, Tensor], ours: str) -> Tensors:
        projection, token = state[f"{ours}.project.weight"], state[f"{ours}.class_token.weight"]
        side = math.isqrt(projection.shape[1] // 3)
        positions = torch.cat([torch.zeros_like(token), state[f"{ours}.positions.weight"]])
        found = {f"{self.convolution}.weight": projection.view(-1, side, side, 3).permute(0, 3, 1, 2)}
        if not self.is_batched:
            return found | {self.class_token: token[0], self.positions: positions}
        found[f"{self.convolution}.bias"] = state[f"{ours}.project.bias"]
        return found | {self.class_token: token[None], self.positions: positions[None]}


VIT_PATCHES = PatchNames(
    "embeddings.patch_embeddings.projection", "embeddings.cls_token", "embeddings.position_embeddings", True
)
CLIP_PATCHES = PatchNames(
    "vision_model.embeddings.patch_embedding",
    "vision_model.embeddings.class_embedding",
    "vision_model.embeddings.position_embedding.weight",
    is_batched=False,
)


def read(source: Source, names: Names) -> Tensors:
    return {
        ours: torch.cat(list(map(source.take, theirs))) if theirs[1:] else source.take(theirs[0])
        for ours, theirs in names.items()
    }


def write(state: Mapping[str, Tensor], names: Names) -> Tensors:
    found: Tensors = {}
    for ours, theirs in names.items():
        found.update(
            zip(theirs, state[ours].chunk(len(theirs)) if theirs[1:] else [state[ours]], strict=True)
        )
    return found


@torch.no_grad()
def copy_into(state: Mapping[str, Tensor], found: Mapping[str, Tensor], source: Source) -> None:
    for name, tensor in found.items():
        if tensor.shape != state[name].shape:
            raise source.mismatch(
                f"gives {name} the shape {list(tensor.shape)}, not {list(state[name].shape)}"
            )
        if not tensor.isfinite().all():
            raise source.refusal(f"its weights for {name} are not finite")
        state[name].copy_(tensor)
