"""PREVALENT (Hao et al., 2020): LXMERT over a panorama, which predicts masked words and the next action."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vltk.batches.streams import Stream, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.layers import Linear
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Fusion
from vltk.systems.navigation.base import CODE_WIDTH, Agent, Navigator, Sight, direction_code, with_directions
from vltk.systems.system import DataShape
from vltk.systems.two_streams import lxmert

OWN_SETTINGS: dict[str, Any] = {"box_code": "none", "region_layers": 1, "qa_weight": 0.0}
SHORT_RUN: dict[str, Any] = OWN_SETTINGS | {"batch_size": 64, "dropout": 0.0, "feature_dropout": 0.0}
PRESETS = {
    "tiny": replace(lxmert.PRESETS["tiny"], **SHORT_RUN, text_layers=1),
    "small": replace(lxmert.PRESETS["small"], **SHORT_RUN),
    "base": replace(lxmert.PRESETS["base"], **OWN_SETTINGS, cross_layers=3, max_tokens=80),
}


class ActionHead(Agent):
    """The pooled state, with a memory of the earlier ones, is matched to each option's view."""

    def __init__(self, pooled_width: int, width: int) -> None:
        super().__init__()
        self.memory = nn.GRUCell(pooled_width + CODE_WIDTH, width)
        self.query = Linear(pooled_width + width, width)
        self.direction = Linear(CODE_WIDTH, width)  # two neighbours may lie in one view
        self.stop = nn.Embedding(1, width)

    def begin(self, system: Fusion, texts: Stream) -> tuple[Stream, Tensor]:
        return texts, self.stop.weight.new_zeros(len(texts.layout), self.memory.hidden_size)

    def forward(self, system: Fusion, texts: Stream, states: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
        images = system.encode_images(sight.views)
        rows = images.layout.tails(sight.views["features"].layout.lengths)[sight.rows]
        fused = system.fuse(texts, images, region_rows=rows)
        pooled = fused.pooled.float()
        states = self.memory(torch.cat([pooled, direction_code(sight.last_turns)], 1), states)
        moves = fused.regions.float() + self.direction(direction_code(sight.angles))
        options = torch.where(sight.is_stop, self.stop.weight, moves)
        queries = take(self.query(torch.cat([pooled, states], 1)).float(), sight.options.owners)
        return torch.linalg.vecdot(queries, options) / options.shape[1] ** 0.5, states


class Prevalent(Navigator, lxmert.Lxmert):
    def __init__(
        self, preset: lxmert.LxmertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape = self.text_design.shape(preset.width, preset.heads, preset.dropout)
        _, self.region_embedder = preset.region_input(shape, data.widths["features"] + CODE_WIDTH)

    def encode_regions(self, visual: Visual) -> Stream:
        return super().encode_regions(visual | {"features": with_directions(visual)})

    def agent(self) -> Agent:
        return ActionHead(self.pooled_width, self.region_width)


SYSTEM = Prevalent
