"""FLAVA (Singh et al., 2022): towers that learn alone and by contrast, and a joint encoder above them.

`mlm` and `region_class` are the masked losses of the joint encoder, and `mlm_alone` and `region_alone` those
of the towers. A patch's class is its code.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, join, one_each, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.features.kmeans import centres_of, nearest
from vltk.nn.encoders import UNREAD, Stack
from vltk.nn.heads import Transform, WordHead
from vltk.nn.layers import Linear, Shape
from vltk.objectives.losses import Loss, classification, contrast
from vltk.objectives.masking import Masked
from vltk.systems.designs import OWN, POSITIONS, Design, TextDesign, VisionDesign
from vltk.systems.dual.clip import PIXELS
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.fusion_presets import QUICK_MATCHING
from vltk.systems.presets import SMALL, TINY
from vltk.systems.system import DataShape, Fused
from vltk.systems.two_streams.towers import TowersPreset, TwoTowers, tower_sizes

OWN_VISION = VisionDesign(norm="pre", preprocessing=replace(PIXELS, squash=PIXELS.crop))
WHOLE = slice(None)
ALONE = frozenset(["mlm_alone", "region_alone"])


@dataclass(frozen=True)
class FlavaPreset(TowersPreset):
    codes: int = 8192
    dropout: float = 0.0
    max_tokens: int = 77
    batch_size: int = 8192
    learning_rate: float = 1e-3
    weight_decay: float = 0.1
    mask_blocks: bool = True
    region_share: float = 0.38  # 75 of 196
    region_blank_share: float = 1.0
    contrastive_weight: float = 1.0
    region_class_weight: float = 1.0
    mlm_alone_weight: float = 1.0
    region_alone_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_unset("FLAVA pools a class token of its own", "pooler")
        self.require_unset("FLAVA masks blocks of the whole grid", "most_regions")
        self.require_unset("FLAVA gives a patch one code", "region_distribution_weight")
        self.require_unset("FLAVA's masked losses share one pass", "separate_passes")


QUICK: dict[str, Any] = QUICK_MATCHING | {
    "region_class_weight": 0.1,
    "region_alone_weight": 0.1,
    "contrastive_weight": 4.0,
}
PRESETS = {
    "tiny": FlavaPreset(**TINY | QUICK | tower_sizes(128, 2, 2), fusion_layers=2, image_size=48, codes=64),
    "small": FlavaPreset(
        **SMALL | QUICK | tower_sizes(256, 4, 4), fusion_layers=2, image_size=128, codes=1024
    ),
    "base": FlavaPreset(),
}


class Flava(TwoTowers):
    """A side is encoded as its tower's states before the final norm, which the joint encoder reads."""

    preset: FlavaPreset
    codebook: Tensor  # [codes, a patch's bytes]; zeros until it is fitted

    def __init__(
        self, preset: FlavaPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        own_text = TextDesign(norm="pre", vocabulary=tokenizer.size, positions=POSITIONS)
        text, patches = self.build_towers(own_text, OWN_VISION)
        shape = Shape(preset.width, preset.heads, preset.dropout, "pre")
        self.mask_token, self.class_token = nn.Embedding(1, patches.width), nn.Embedding(1, shape.width)
        self.text_projection = Linear(text.width, shape.width)
        self.patch_projection = Linear(patches.width, shape.width)
        self.stack = Stack(shape, preset.fusion_layers)
        self.register_buffer("codebook", torch.zeros(preset.codes, 3 * preset.patch_size**2))
        self.build_heads(shape, self.text_design)
        self.image_width = patches.width
        self.text_head = WordHead(text, self.text_design.vocabulary, tied=False)
        self.patch_head = nn.Sequential(Transform(patches), Linear(patches.width, preset.codes))
        if self.contrast_head:
            shared = design.embedding_width or shape.width
            self.contrast_head.text = Linear(text.width, shared)
            self.contrast_head.vision = Linear(patches.width, shared)
            self.contrast_head.width = shared

    @property
    def target_widths(self) -> dict[str, int]:
        return {"classes": self.preset.codes}

    def fit_pixels(self, sample: Callable[[], Visual]) -> None:
        if not self.codebook.any():
            self.codebook.copy_(centres_of(sample()["patches"].values, self.preset.codes))

    def encode_text(self, text: Stream) -> Stream:
        return text.with_values(self.text_stack.partway(self.text_embedder(text), WHOLE))

    def encode_regions(self, visual: Visual) -> Stream:
        patches = self.embed_patches(visual, self.mask_token.weight)
        return patches.with_values(self.patch_stack.partway(patches, WHOLE))

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        tower = self.text_stack if is_text else self.patch_stack
        return tower.final_norm(take(encoded.values, encoded.layout.firsts))

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        words, patches = self.text_projection(texts.values), self.patch_projection(images.values)
        first = one_each(self.class_token.weight.to(words.dtype).expand(len(texts.layout), -1))
        joined = join(first, images.with_values(patches), texts.with_values(words))
        layout = joined.layout
        kept = (
            layout.firsts,
            layout.tails(texts.layout.lengths)[word_rows],
            1 + layout.heads(images.layout.lengths)[region_rows],
        )
        pooled, words, patches = self.stack(joined, np.concatenate(kept)).split(list(map(len, kept)))
        return Fused(self.match_head.pool(pooled), words, patches)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """The contrastive loss has a pass of its own, in which nothing is masked."""
        wanted = frozenset(self.wanted(batch))
        losses = {}
        if masked := wanted - {"contrastive"}:
            part = replace(batch, objectives=masked)
            if masked <= ALONE or (masked & ALONE and batch.modality != "pairs"):
                losses = self._without_joint_encoder(part)
            else:
                losses = super().forward(part)
        if "contrastive" in wanted:
            texts = self.text_vectors(self.encode_text(batch.text.select(batch.places)))
            losses["contrastive"] = contrast(
                texts, self.image_vectors(self.encode_regions(batch.visual)), batch
            )
        return losses

    def corrupt(self, batch: Batch, visual: Visual | None = None) -> Corrupted:
        corrupted = super().corrupt(batch, visual)
        if self.wants(batch, "mlm_alone") and not self.wants(batch, "mlm"):
            corrupted = replace(corrupted, words=self.mask_words(batch))
        if self.wants(batch, "region_alone") and not self.wants(batch, "region_class"):
            corrupted = replace(corrupted, regions=self.mask_regions(batch, corrupted.visual))
        return corrupted

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        losses, pairs = {}, corrupted.pairs
        if self.wants(batch, "mlm_alone"):
            losses["mlm_alone"] = self._word_loss(
                done.texts, *corrupted.words.targets(pairs.texts, pairs.matched)
            )
        if self.wants(batch, "region_alone"):
            losses["region_alone"] = self._patch_loss(done.images, corrupted.regions)
        return losses

    def _without_joint_encoder(self, batch: Batch) -> dict[str, Loss]:
        losses = {}
        if self.wants(batch, "mlm_alone"):
            words = self.mask_words(batch)
            texts = self.encode_text(words.stream.select(batch.places))
            losses["mlm_alone"] = self._word_loss(texts, *words.targets(batch.places))
        if self.wants(batch, "region_alone"):
            patches = self.mask_regions(batch, self.look(batch.visual))
            images = self.encode_regions(batch.visual | {"patches": patches.stream})
            losses["region_alone"] = self._patch_loss(images, patches)
        return losses

    def _word_loss(self, texts: Stream, rows: np.ndarray, targets: Tensor) -> Loss:
        states = self.text_stack.final_norm(take(texts.values, rows))
        return classification(self.text_head(states, self.text_embedder.words), targets)

    def _patch_loss(self, images: Stream, patches: Masked) -> Loss:
        rows = images.layout.tails(patches.stream.layout.lengths)[patches.chosen]
        logits = self.patch_head(self.patch_stack.final_norm(take(images.values, rows)))
        return classification(logits, self.codes(take(patches.original, np.flatnonzero(patches.chosen))))

    def region_loss(self, name: str, hidden: Tensor, sources: np.ndarray, corrupted: Corrupted) -> Loss:
        codes = self.codes(take(corrupted.regions.original, sources))
        return classification(self.region_heads[name](hidden), codes)

    def codes(self, patches: Tensor) -> Tensor:
        return nearest(patches.float(), self.codebook)


SYSTEM = Flava
