"""Pixel-BERT (Huang et al., 2020): a trained CNN's cells as tokens, of which pretraining sees a sample."""

from dataclasses import dataclass

from torch import nn

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.perturbation import perturbed
from vltk.systems.designs import OWN, Design
from vltk.systems.grids.whole_images import SMALL_CELLS, TINY_CELLS, CellPreset, OnCells
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class PixelBertPreset(CellPreset):
    most_regions: int = 100


PRESETS = {
    "tiny": PixelBertPreset(**TINY_CELLS, most_regions=14),
    "small": PixelBertPreset(**SMALL_CELLS, most_regions=24),
    "base": PixelBertPreset(),
}


class PixelBert(OnCells):
    """A cell is told neither its row nor its column."""

    def __init__(
        self, preset: PixelBertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.modality, self.cell_norm = nn.Embedding(1, preset.width), self.shape.layer_norm()

    def encode_regions(self, visual: Visual) -> Stream:
        cells = visual["features"]
        vectors = perturbed("images", cells.values, cells.layout) + self.modality.weight[0]
        return cells.with_values(self.cell_norm(vectors))


SYSTEM = PixelBert
