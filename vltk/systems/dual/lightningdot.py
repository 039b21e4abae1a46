"""LightningDOT (Sun et al., 2021): two UNITER towers. What one masks is recovered with the other's vector."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, one_each, take
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder, Standardiser
from vltk.nn.encoders import Stack
from vltk.nn.heads import Projections, Transform, WordHead
from vltk.nn.layers import Linear, Shape
from vltk.objectives.losses import Loss, classification, distribution, regression
from vltk.objectives.masking import choose_regions, choose_words, mask_regions, mask_words
from vltk.systems.dual.base import SMALL_DUAL, TINY_DUAL, DualEncoder, DualPreset
from vltk.systems.presets import Socket

REGION_TARGETS = {"region_feature": "features", "region_distribution": "classes"}


@dataclass(frozen=True)
class LightningDotPreset(DualPreset):
    """`width`, `heads` and `layers` are the image tower's."""

    layers: int = 12
    max_tokens: int = 60
    learning_rate: float = 5e-5
    beta2: float = 0.98
    one_objective: bool = True
    word_share: float = 0.15
    region_share: float = 0.15
    mlm_weight: float = 1.0
    region_feature_weight: float = 1.0
    region_distribution_weight: float = 1.0

    @property
    def sockets(self) -> dict[str, Socket]:
        text = super().sockets["text_tower"]
        return {"text_tower": replace(text, parts={**text.parts, "word_head": "word_head"}, takes_any=False)}


PRESETS = {
    "tiny": LightningDotPreset(**TINY_DUAL, layers=2, one_objective=False),
    "small": LightningDotPreset(**SMALL_DUAL, layers=4, one_objective=False),
    "base": LightningDotPreset(),
}


class LightningDot(DualEncoder):
    preset: LightningDotPreset

    def build(self) -> Projections:
        preset, widths = self.preset, self.data.widths
        shape = Shape(preset.width, preset.heads, preset.dropout)
        self.standardise = Standardiser(widths["features"], root=True)
        self.region_embedder = RegionEmbedder(
            shape, widths["features"], merge="normed", box_code="box7", global_region=True
        )
        self.region_stack = Stack(shape, preset.layers)
        self.word_head = WordHead(self.text_shape, self.text_design.vocabulary, self.text_design.tied)
        self.region_heads = nn.ModuleDict()
        for loss, stream in REGION_TARGETS.items():
            if self.weight(loss) and widths.get(stream):
                self.region_heads[loss] = nn.Sequential(
                    Transform(shape), Linear(preset.width, widths[stream])
                )
            else:
                self.idle.add(loss)
        # The paper's towers have one width, and so need nothing between them.
        sides = preset.text_width, preset.width
        self.for_regions, self.for_words = (
            nn.Identity() if source == target else Linear(source, target)
            for source, target in (sides, sides[::-1])
        )
        text, vision = (
            nn.Sequential(Transform(side, widening=2), Linear(2 * side.width, preset.width))
            for side in (self.text_shape, shape)
        )
        return Projections(text, vision, preset.width)

    def encode_pictures(self, visual: Visual) -> Stream:
        regions = self.region_embedder(self._features(visual), visual["boxes"])
        return one_each(self.region_stack(regions, keep=regions.layout.firsts))

    def further_losses(self, texts: Stream, images: Stream, batch: Batch) -> dict[str, Loss]:
        losses = (
            {"mlm": self._recover_words(images.mean().to(self.dtype), batch)}
            if self.wants(batch, "mlm")
            else {}
        )
        if wanted := [loss for loss in self.region_heads if self.wants(batch, loss)]:
            losses |= self._recover_regions(wanted, texts.values, batch)
        return losses

    def _recover_words(self, images: Tensor, batch: Batch) -> Loss:
        chosen = choose_words(batch, self.tokenizer, self.preset.word_share, at_least_one=True)
        words = mask_words(batch, self.tokenizer, chosen)
        text, (rows, targets) = words.stream.select(batch.places), words.targets(batch.places)
        states = self.word_states(text, rows) + take(self.for_words(images), text.layout.owners[rows])
        return classification(self.word_head(states, self.text_embedder.words), targets)

    def _recover_regions(self, wanted: list[str], texts: Tensor, batch: Batch) -> dict[str, Loss]:
        features = self._features(batch.visual)
        chosen = choose_regions(batch, features.layout, self.preset.region_share, at_least_one=True)
        seen = mask_regions(batch, features, features.values, chosen, blanked=1, replaced=0).stream
        rows = np.flatnonzero(chosen)
        owners = features.layout.owners[rows]
        regions = self.region_embedder(seen, batch.visual["boxes"])  # with one more row before each image's
        states = self.region_stack(regions, keep=rows + owners + 1) + take(self.for_regions(texts), owners)
        losses = {}
        for loss in wanted:
            predicted = self.region_heads[loss](states)
            if loss == "region_feature":
                losses[loss] = regression(predicted, take(features.values, rows), len(rows), "squared")
            else:
                losses[loss] = distribution(predicted, take(batch.visual["classes"].values, rows), len(rows))
        return losses

    def _features(self, visual: Visual) -> Stream:
        return visual["features"].with_values(self.standardise(visual["features"].values, self.dtype))


SYSTEM = LightningDot
