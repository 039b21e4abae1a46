"""VLMo (Bao et al., 2022): one network with an expert for each modality, as dual and as fusion encoder."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream, join
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.nn.embedders import PatchEmbedder
from vltk.nn.multiway import TEXT, VISION, Multiway
from vltk.nn.places import CELL, OTHER, WORD
from vltk.systems.designs import HALF, OWN, Design, TextDesign
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.joint import states_of
from vltk.systems.presets import SMALL, TINY, PixelPreset, Socket, same_names
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class VlmoPreset(FusionPreset, PixelPreset):
    layers: int = 12
    joint_layers: int = 2
    patch_size: int = 16
    max_tokens: int = 40
    learning_rate: float = 2e-4
    beta2: float = 0.98
    word_unit: str = "word"
    separate_passes: bool = True
    swap_half: bool = False
    negatives: str = "hard"
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    contrastive_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.joint_layers <= self.layers, "joint_layers must be at most layers")
        self.require_unset("VLMo's offsets need the whole grid", "most_regions")

    @property
    def sockets(self) -> dict[str, Socket]:
        return {"text_tower": Socket({"embedder": "text_embedder"}, same_names("width", "tokenizer"))}


SHORT_RUN: dict[str, Any] = {"joint_layers": 1, "contrastive_weight": 4.0}
PRESETS = {
    "tiny": VlmoPreset(**TINY | SHORT_RUN, layers=2, image_size=64),
    "small": VlmoPreset(**SMALL | SHORT_RUN, layers=6, image_size=128),
    "base": VlmoPreset(),
}


class Vlmo(Fusion):
    preset: VlmoPreset
    masked_stream = "patches"

    def __init__(
        self, preset: VlmoPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        text = design.text or TextDesign(vocabulary=tokenizer.size, positions=preset.max_tokens)
        text_shape = text.shape(preset.width, preset.heads, preset.dropout)
        shape = replace(text_shape, norm="pre", eps=1e-6, scaled=True)
        self.text_embedder = text.embedder(text_shape)
        self.patch_embedder = PatchEmbedder(preset.width, preset.patch_size, preset.grid, HALF, HALF)
        self.modalities = nn.Embedding(2, preset.width)
        self.multiway = Multiway(shape, preset.layers, preset.joint_layers, preset.max_tokens, preset.grid)
        self.build_heads(shape, text)

    @property
    def decoded_size(self) -> int:
        return self.preset.image_size

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        return resize(pixels, self.preset.image_size, self.preset.image_size)

    def look(self, visual: Visual) -> Visual:
        return visual

    def encode_text(self, text: Stream) -> Stream:
        return self.text_embedder(text).plus(self.modalities.weight[TEXT])

    def encode_regions(self, visual: Visual) -> Stream:
        return self.patch_embedder(visual).plus(self.modalities.weight[VISION])

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        places = _places(encoded, is_text)
        return self.multiway(encoded, *places.values.numpy().T, fusing=False, keep=encoded.layout.firsts)

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        joined, places = join(images, texts), join(_places(images, False), _places(texts, True))
        kinds, numbers = places.values.numpy().T
        stack = partial(self.multiway, kinds=kinds, numbers=numbers, fusing=True)
        return states_of(stack, joined, texts, images, word_rows, region_rows)


def _places(encoded: Stream, is_text: bool) -> Stream:
    """Each token's kind and number, on the host. An image begins with its class token."""
    positions = encoded.layout.positions
    kinds = np.full_like(positions, WORD) if is_text else np.where(positions, CELL, OTHER)
    return encoded.with_values(torch.from_numpy(np.stack([kinds, positions - (kinds == CELL)], 1)))


SYSTEM = Vlmo
