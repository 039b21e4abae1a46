"""SOHO (Huang et al., 2021): a trained CNN's cells become entries of a dictionary, which are masked whole."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.layers import Linear
from vltk.nn.momentum import Follower
from vltk.nn.perturbation import perturbed
from vltk.nn.places import sines
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import ranks_within
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.grids.whole_images import SMALL_CELLS, TINY_CELLS, CellPreset, OnCells
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class SohoPreset(CellPreset):
    network: str = "resnet101"
    image_size: int = 608
    entries: int = 2048
    dictionary_momentum: float = 0.99
    region_blank_share: float = 1.0
    region_class_weight: float = 1.0  # of predicting the masked entry

    def __post_init__(self) -> None:
        super().__post_init__()
        overruled = "region_share", "overlap_share", "mask_blocks", "region_distribution_weight"
        self.require_unset("SOHO masks and predicts one entry of each image", *overruled)


SHORT_RUN: dict[str, Any] = {"dictionary_momentum": 0.9, "region_class_weight": 0.1}
PRESETS = {
    "tiny": SohoPreset(**TINY_CELLS | SHORT_RUN, entries=256),
    "small": SohoPreset(**SMALL_CELLS | SHORT_RUN, entries=1024),
    "base": SohoPreset(),
}


class Dictionary(Follower):
    """After each step, an entry moves towards the mean of the cells that were nearest to it."""

    entries: Tensor

    def __init__(self, size: int, width: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("entries", torch.randn(size, width))
        self._tallies: dict[int, Tensor] = {}

    def nearest(self, cells: Tensor) -> Tensor:
        return (self.entries.square().sum(1) - 2 * cells.detach().float() @ self.entries.T).argmin(1)

    def note(self, part: int, cells: Tensor, numbers: Tensor) -> None:
        """A part of the batch counts once, however many passes it takes."""
        counted = F.pad(cells.detach().float(), (0, 1), value=1)
        self._tallies[part] = counted.new_zeros(len(self.entries), counted.shape[1]).index_add_(
            0, numbers, counted
        )

    def start(self) -> None:
        self._tallies.clear()

    def advance(self) -> None:
        if not self._tallies:  # fine-tuning leaves the dictionary as it is
            return
        tally = torch.stack(list(self._tallies.values())).sum(0)
        self._tallies.clear()
        if distributed.is_initialized():
            distributed.all_reduce(tally)
        sums, counts = tally[:, :-1], tally[:, -1:]
        self.entries.lerp_(sums / counts.clamp(min=1), (1 - self.momentum) * counts.clamp(max=1))


class Soho(OnCells):
    preset: SohoPreset
    untaught = ("region_class",)  # each model makes its own dictionary
    targets_depend_on_cells = True

    def __init__(
        self, preset: SohoPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.dictionary = Dictionary(preset.entries, preset.width, preset.dictionary_momentum)
        self.gate = Linear(2 * preset.width, 1)
        self.mask, self.cell_norm = nn.Embedding(1, preset.width), self.shape.layer_norm()

    @property
    def target_widths(self) -> dict[str, int]:
        return {"classes": self.preset.entries}

    def look(self, visual: Visual) -> Visual:
        seen = super().look(visual)
        grid = seen["features"]
        cells = F.layer_norm(grid.values, grid.values.shape[1:])
        numbers = self.dictionary.nearest(cells)
        # The entry's value, with the cell's gradient.
        entries = cells + (self.dictionary.entries[numbers].to(cells.dtype) - cells).detach()
        mixed = torch.lerp(cells, entries, self.gate(torch.cat([entries, cells], 1)).sigmoid())
        streams = {"features": mixed, "unquantised": cells, "entries": numbers}
        return seen | {name: grid.with_values(values) for name, values in streams.items()}

    def encode_regions(self, visual: Visual) -> Stream:
        cells, boxes = visual["features"], visual["boxes"].values.float()
        vectors = perturbed("images", cells.values, cells.layout)
        if (masked := cells.layout.marks.get("masked")) is not None:
            vectors = vectors + on_device_of(vectors, masked)[:, None] * self.mask.weight
        columns_and_rows = (boxes[:, :2] / (boxes[:, 2:] - boxes[:, :2])).round()
        return cells.with_values(self.cell_norm(vectors + sines(columns_and_rows, self.preset.width)))

    def corrupt(self, batch: Batch, visual: Visual | None = None) -> Corrupted:
        corrupted = super().corrupt(batch, visual)
        if self.training and batch.modality != "texts":
            cells, numbers = (corrupted.visual[name].values for name in ("unquantised", "entries"))
            self.dictionary.note(batch.places[0], cells, numbers)
        return corrupted

    def choose_regions(self, batch: Batch, visual: Visual) -> np.ndarray:
        """One of each image's entries, in all the cells that have it, so that none can be copied."""
        layout, numbers = visual["entries"].layout, visual["entries"].values.cpu().numpy()
        lots = batch.draws.uniform("entry", batch.places[layout.owners], numbers)
        return numbers == numbers[ranks_within(layout, lots) == 0][layout.owners]

    def region_loss(self, name: str, hidden: Tensor, sources: np.ndarray, corrupted: Corrupted) -> Loss:
        targets = take(corrupted.visual["entries"].values, sources)
        return classification(self.region_heads[name](hidden), targets)


SYSTEM = Soho
