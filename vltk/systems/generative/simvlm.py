"""SimVLM (Wang et al., 2022): an encoder reads an image and a text's prefix; a decoder writes the rest."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.nn.attention import round_rows
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.encoders import Stack
from vltk.nn.layers import Shape
from vltk.nn.perturbation import perturbed
from vltk.nn.places import CELL, OTHER, RelativeBias
from vltk.objectives.likelihood import next_tokens
from vltk.objectives.losses import Loss
from vltk.systems.designs import OWN, Design, TextDesign
from vltk.systems.generative.base import GenerativePreset, emptied
from vltk.systems.generative.decoders import EncoderDecoder
from vltk.systems.grids.whole_images import CellPreset, OnCells
from vltk.systems.presets import SMALL, TINY
from vltk.systems.system import DataShape

NO_CELL = -1


@dataclass(frozen=True)
class SimVlmPreset(GenerativePreset, CellPreset):
    decoder_layers: int = 12
    network: str = "resnet101-c4"
    pooling: int = 1
    image_size: int = 224
    cells: int = 14  # the side of the grid of learned positions, which is stretched over the network's map
    max_tokens: int = 256
    batch_size: int = 4096
    learning_rate: float = 5e-4
    warmup: float = 0.02
    prefix_share: float = 1.0  # of the texts, which are cut at a random place; the others have no prefix
    prefix_lm_weight: float = 1.0


SHORT_RUN: dict[str, Any] = {"max_tokens": 40, "pooling": 2, "prefix_share": 0.25, "warmup": 0.05}
PRESETS = {
    "tiny": SimVlmPreset(
        **TINY | SHORT_RUN, layers=1, decoder_layers=2, network="plain8", image_size=64, cells=4
    ),
    "small": SimVlmPreset(
        **SMALL | SHORT_RUN, layers=4, decoder_layers=4, network="plain16", image_size=160, cells=5
    ),
    "base": SimVlmPreset(),
}


class CellStack(Stack):
    """Attention between two tokens that have the mark `cell` is biased by their offset in the grid."""

    offsets: RelativeBias

    def __init__(self, shape: Shape, depth: int, offsets: RelativeBias) -> None:
        super().__init__(shape, depth)
        vars(self)["offsets"] = offsets  # not a part of it, since a text tower must fill all of those

    def forward(self, stream: Stream, keep: np.ndarray | None = None) -> Tensor:
        if self.is_skipped:
            return super().forward(stream, keep)
        states, layout = round_rows(stream.values), stream.layout
        cells = layout.marks.get("cell", np.full(len(stream.values), NO_CELL))
        contexts = self.offsets.contexts(layout, np.where(cells == NO_CELL, OTHER, CELL), cells)
        for layer, context in zip(self.layers, contexts, strict=True):
            states = self.run(layer, states, context, keep if layer is self.layers[-1] else None)
        return self.final_norm(states)[: len(stream.values if keep is None else keep)]


class SimVlm(EncoderDecoder, OnCells):
    preset: SimVlmPreset
    captioning_losses = ("caption", "prefix_lm")

    def __init__(
        self, preset: SimVlmPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        own = TextDesign(vocabulary=tokenizer.size, positions=512, segments=1, norm="pre", eps=1e-6)
        super().__init__(preset, tokenizer, data, replace(design, text=design.text or own))
        self.offsets = RelativeBias(preset.layers, preset.heads, 1, preset.cells)
        self.stack = CellStack(self.shape, preset.layers, self.offsets)
        self.cell_positions = nn.Embedding(preset.cells**2, preset.width)
        self.cell_norm = self.shape.layer_norm()
        self.decoder = Decoder(self.shape, preset.decoder_layers)

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        return resize(pixels, self.preset.image_size, self.preset.image_size)

    def look(self, visual: Visual) -> Visual:
        seen, side = super().look(visual), self.preset.cells
        layout = seen["features"].layout
        rows, columns = np.array(self.convolutions.grids(visual))[layout.owners].T
        row, column = np.divmod(layout.positions, columns)
        cells = row * side // rows * side + column * side // columns
        return seen | {"features": seen["features"].with_marks(cell=cells)}

    def encode_regions(self, visual: Visual) -> Stream:
        cells = visual["features"]
        vectors = perturbed("images", cells.values, cells.layout)
        positions = take(self.cell_positions.weight, cells.layout.marks["cell"])
        return cells.with_values(self.cell_norm(vectors + positions))

    def embed(self, texts: Stream, images: Stream) -> Stream:
        joined = super().embed(texts, images)
        cells = np.full(len(joined.values), NO_CELL)
        cells[joined.layout.heads(images.layout.lengths)] = images.layout.marks["cell"]
        return joined.with_marks(cell=cells)

    def cut(self, batch: Batch) -> tuple[Stream, Stream]:
        """Each text's prefix, which may be empty, and the rest. Both begin with the start token."""
        text, draws = batch.text.select(batch.places), batch.draws
        is_cut = draws.uniform("is cut", batch.places) < self.preset.prefix_share
        words = draws.below(text.layout.lengths - 2, "prefix", batch.places) * is_cut
        in_prefix = text.layout.positions <= words[text.layout.owners]
        return text.only(in_prefix), text.only(~in_prefix | (text.layout.positions == 0))

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        if name != "prefix_lm":
            return super().generative_loss(name, batch, visual, images)
        prefixes, rests = self.cut(batch)
        images = emptied(images, np.full(len(batch.places), batch.modality == "texts"))
        return next_tokens(self.own_writer.after(prefixes), images, rests)


SYSTEM = SimVlm
