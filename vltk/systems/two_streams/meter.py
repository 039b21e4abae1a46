"""METER (Dou et al., 2022): two towers, trained end to end and slowly, under untied co-attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.bridges import MeterFusion
from vltk.nn.layers import Linear, Shape
from vltk.systems.designs import OWN, POSITIONS, Design, TextDesign, VisionDesign
from vltk.systems.dual.clip import LAYERS, PIXELS
from vltk.systems.fusion_presets import QUICK_MATCHING
from vltk.systems.presets import SMALL, TINY
from vltk.systems.system import DataShape
from vltk.systems.two_streams.towers import TowersPreset, TwoTowers, tower_sizes

CLIP_VISION = VisionDesign(**LAYERS, preprocessing=PIXELS, patch_bias=False, first_norm=True)


@dataclass(frozen=True)
class MeterPreset(TowersPreset):
    tokenizer: str = "FacebookAI/roberta-base"
    patch_layers: int = 11  # CLIP's, without its last
    image_size: int = 288
    max_tokens: int = 50
    batch_size: int = 4096
    learning_rate: float = 5e-5
    rates: str = "text_tower:0.2,vision_tower:0.2"
    warmup: float = 0.1
    beta2: float = 0.98
    pooler: str = "both"
    separate_passes: bool = True

    def parse(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A fifth of a small model's rate would still wreck a trained tower, which so gets the usual one."""
        parsed = super().parse(settings)
        if not (named := [tower for tower in self.sockets if parsed.get(tower)]):
            return parsed
        kept = [
            f"{part}:{factor:g}"
            for part, factor in self.part_rates.items()
            if part not in named or factor * self.learning_rate <= self.sockets[part].rate
        ]
        return {"rates": ",".join(kept)} | parsed


QUICK: dict[str, Any] = QUICK_MATCHING | {"separate_passes": False}
PRESETS = {
    "tiny": MeterPreset(**TINY | QUICK | tower_sizes(128, 2, 1), fusion_layers=2, image_size=48),
    "small": MeterPreset(**SMALL | QUICK | tower_sizes(256, 4, 3), fusion_layers=3, image_size=128),
    "base": MeterPreset(),
}


class Meter(TwoTowers):
    def __init__(
        self, preset: MeterPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.build_towers(TextDesign(vocabulary=tokenizer.size, positions=POSITIONS), CLIP_VISION)
        shape = Shape(preset.width, preset.heads, preset.dropout)
        self.projections = nn.ModuleList(
            Linear(own, shape.width) for own in (preset.text_width, preset.patch_width)
        )
        self.modalities = nn.Embedding(2, shape.width)
        self.fusion = MeterFusion(shape, preset.fusion_layers)
        self.build_heads(shape, self.text_design)

    def encode_text(self, text: Stream) -> Stream:
        return text.with_values(self._project(self.text_stack(self.text_embedder(text)), modality=0))

    def encode_regions(self, visual: Visual) -> Stream:
        patches = self.embed_patches(visual)
        return patches.with_values(self._project(self.patch_stack(patches), modality=1))

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        return self.fusion(texts, images, word_rows, region_rows)

    def _project(self, states: Tensor, modality: int) -> Tensor:
        projected = self.projections[modality](states)
        return projected + self.modalities.weight[modality].to(projected.dtype)


SYSTEM = Meter
