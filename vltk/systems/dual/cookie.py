"""COOKIE (Wen et al., 2021): both towers end in one shared layer, and each is also contrasted with itself."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of, one_each
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder, Standardiser
from vltk.nn.encoders import Stack
from vltk.nn.heads import Projections
from vltk.nn.layers import Linear, Shape
from vltk.objectives.losses import Loss, contrast
from vltk.objectives.masking import choose_words, mask_words, sample_regions
from vltk.systems.dual.base import SMALL_DUAL, TINY_DUAL, DualEncoder, DualPreset


@dataclass(frozen=True)
class CookiePreset(DualPreset):
    """`width` and `heads` are of the image's own `layers` and of the `shared_layers`."""

    width: int = 1024
    heads: int = 16
    layers: int = 0
    shared_layers: int = 0
    cell_network: int = 0  # the hidden width of a network beside the cells' projection
    most_regions: int = 0  # a random sample of this many cells, in pretraining only; 0 is all
    root_features: bool = True
    max_tokens: int = 50
    epochs: int = 30
    feature_dropout: float = 0.0
    word_share: float = 0.2  # of the words, which a second view masks or replaces
    cell_share: float = 0.4  # of the cells, which a second view lacks
    textual_weight: float = 1.0
    visual_weight: float = 1.0


PRESETS = {
    size: CookiePreset(**settings, layers=1, shared_layers=1)
    for size, settings in {"tiny": TINY_DUAL, "small": SMALL_DUAL, "base": {}}.items()
}


class ProjectionAndNetwork(nn.Module):
    def __init__(self, projection: nn.Linear, hidden: int) -> None:
        super().__init__()
        self.projection = projection
        self.network = nn.Sequential(
            Linear(projection.in_features, hidden), nn.GELU(), Linear(hidden, projection.out_features)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.projection(features) + self.network(features)


class Cookie(DualEncoder):
    preset: CookiePreset

    def build(self) -> Projections:
        preset, features = self.preset, self.data.widths["features"]
        preset.require(
            not preset.textual_weight or self.tokenizer.size <= self.text_design.vocabulary,
            "this text_tower has no mask token, so textual_weight must be 0",
        )
        shape = Shape(preset.width, preset.heads, preset.dropout)
        self.standardise = Standardiser(features, preset.root_features)
        self.cell_embedder = RegionEmbedder(shape, features, preset.feature_dropout, merge="raw")
        if preset.cell_network:
            wider = ProjectionAndNetwork(self.cell_embedder.features, preset.cell_network)
            self.cell_embedder.register_module("features", wider)
        self.cell_stack = Stack(shape, preset.layers)
        self.word_projection = Linear(preset.text_width, preset.width)
        self.shared_stack = Stack(shape, preset.shared_layers)
        return Projections(nn.Identity(), nn.Identity(), preset.width)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        if self.training and self.preset.most_regions:
            batch = replace(batch, visual=sample_regions(batch, batch.visual, self.preset.most_regions))
        return super().forward(batch)

    def encode_text(self, text: Stream) -> Stream:
        return self._share(text.with_values(self.word_projection(self.word_states(text))))

    def encode_pictures(self, visual: Visual) -> Stream:
        features = visual["features"]
        standard = features.with_values(self.standardise(features.values, self.dtype))
        cells = self.cell_embedder(standard, visual["boxes"])
        return self._share(cells.with_values(self.cell_stack(cells)))

    def further_losses(self, texts: Stream, images: Stream, batch: Batch) -> dict[str, Loss]:
        losses = {}
        if self.wants(batch, "textual"):
            chosen = choose_words(batch, self.tokenizer, self.preset.word_share)
            view = mask_words(batch, self.tokenizer, chosen).stream.select(batch.places)
            losses["textual"] = self._between_views(texts, self.encode_text(view), batch)
        if self.wants(batch, "visual"):
            fewer = sample_regions(batch, batch.visual, self._cells_in_view(batch.visual))
            losses["visual"] = self._between_views(images, self.encode_images(fewer), batch)
        return losses

    def _cells_in_view(self, visual: Visual) -> np.ndarray:
        return np.ceil(visual["features"].layout.lengths * (1 - self.preset.cell_share)).clip(1).astype(int)

    def _share(self, stream: Stream) -> Stream:
        return one_each(_largest(self.shared_stack(stream).float(), stream.layout))

    def _between_views(self, first: Stream, second: Stream, batch: Batch) -> Loss:
        return contrast(
            self.contrast_head.scale * F.normalize(first.mean()), F.normalize(second.mean()), batch
        )


def _largest(states: Tensor, layout: Layout) -> Tensor:
    """Each channel's maximum over each sequence."""
    owners = on_device_of(states, layout.owners)[:, None].expand_as(states)
    lowest = states.new_full((len(layout), states.shape[1]), -torch.inf)
    return lowest.scatter_reduce(0, owners, states, "amax")


SYSTEM = Cookie
