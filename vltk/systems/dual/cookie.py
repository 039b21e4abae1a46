"""COOKIE (Wen et al., 2021): both towers end in one shared layer, and each is also contrasted with itself."""

from dataclasses import dataclass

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
    layers: int = 1
    shared_layers: int = 1
    max_tokens: int = 50
    epochs: int = 30
    feature_dropout: float = 0.0
    word_share: float = 0.2  # of the words, which a second view masks or replaces
    cell_share: float = 0.4  # of the cells, which a second view lacks
    textual_weight: float = 1.0
    visual_weight: float = 1.0


PRESETS = {"tiny": CookiePreset(**TINY_DUAL), "small": CookiePreset(**SMALL_DUAL), "base": CookiePreset()}


class Cookie(DualEncoder):
    preset: CookiePreset

    def build(self) -> Projections:
        preset, features = self.preset, self.data.widths["features"]
        shape = Shape(preset.width, preset.heads, preset.dropout)
        self.standardise = Standardiser(features, root=True)
        self.cell_embedder = RegionEmbedder(shape, features, preset.feature_dropout)
        self.cell_stack = Stack(shape, preset.layers)
        self.word_projection = Linear(preset.text_width, preset.width)
        self.shared_stack = Stack(shape, preset.shared_layers)
        return Projections(nn.Identity(), nn.Identity(), preset.width)

    def encode_text(self, text: Stream) -> Stream:
        return self._share(text.with_values(self.word_projection(self.word_states(text))))

    def encode_images(self, visual: Visual) -> Stream:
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
            self.contrast_head.scale * F.normalize(first.values), F.normalize(second.values), batch
        )


def _largest(states: Tensor, layout: Layout) -> Tensor:
    """Each channel's maximum over each sequence."""
    owners = on_device_of(states, layout.owners)[:, None].expand_as(states)
    lowest = states.new_full((len(layout), states.shape[1]), -torch.inf)
    return lowest.scatter_reduce(0, owners, states, "amax")


SYSTEM = Cookie
