"""VLN-BERT (Majumdar et al., 2020): ViLBERT scores all the panoramas of a path against an instruction."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.systems.designs import OWN, Design
from vltk.systems.navigation.base import CODE_WIDTH, Navigator, with_directions
from vltk.systems.system import DataShape
from vltk.systems.two_streams import vilbert

# A stream: the sine and cosine of each view's heading from the way on, or zeros at the path's end, and the
# number of its panorama.
ROUTE = "route"
PANORAMAS = 8  # any later ones share the last number
PRESETS = vilbert.PRESETS | {
    "tiny": replace(vilbert.PRESETS["tiny"], text_layers=2, region_width=128, region_heads=2),
    "base": replace(vilbert.PRESETS["base"], max_tokens=60),
}


class VlnBert(Navigator, vilbert.Vilbert):
    def __init__(
        self, preset: vilbert.VilbertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape = self.text_design.shape(preset.region_width, preset.region_heads, preset.dropout)
        _, self.region_embedder = preset.region_input(shape, data.widths["features"] + 3 * CODE_WIDTH)

    def encode_regions(self, visual: Visual) -> Stream:
        """A picture is a path of one panorama."""
        boxes = visual["boxes"].values
        route = visual[ROUTE].values if ROUTE in visual else torch.zeros(len(boxes), 3, device=boxes.device)
        numbers = F.one_hot(route[:, 2].long().clamp(max=PANORAMAS - 1), PANORAMAS)
        codes = (code.repeat(1, CODE_WIDTH // code.shape[1]) for code in (route[:, :2], numbers))
        return super().encode_regions(visual | {"features": with_directions(visual, *codes)})


SYSTEM = VlnBert
