"""Kaleido-BERT (Zhuge et al., 2021): an image cut at five scales, each of which is spoiled in its own way."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.nn.convolutions import IMAGENET, Convolutions
from vltk.nn.embedders import RegionEmbedder
from vltk.nn.encoders import Stack
from vltk.nn.perturbation import perturbing
from vltk.objectives import kaleido
from vltk.objectives.decisions import decision
from vltk.objectives.losses import Loss
from vltk.objectives.masking import Masked
from vltk.systems.designs import OWN, Design, TextDesign
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.fusion_encoder import REGION_TARGETS
from vltk.systems.fusion_presets import QUICK_MATCHING, FusionPreset, bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, PixelPreset, Socket
from vltk.systems.system import DataShape

TEMPERATURE = 0.1  # of the cosines between words and patches


@dataclass(frozen=True)
class KaleidoPreset(FusionPreset, PixelPreset):
    layers: int = 12
    network: str = "resnet50"  # see `Convolutions`; a `vision_tower` takes its place
    image_size: int = 320
    patch_side: int = 64  # to which a patch of any scale is resized
    max_tokens: int = 64
    batch_size: int = 64
    learning_rate: float = 2e-5
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    aligner_weight: float = 1.0  # of the loss that teaches which patch goes with which word
    region_rotation_weight: float = 1.0
    region_jigsaw_weight: float = 1.0
    region_camouflage_weight: float = 1.0
    region_grey_weight: float = 1.0
    region_blank_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = "region_share", "region_blank_share", "region_replace_share", "overlap_share"
        others = "most_regions", "mask_blocks", "label_every_region", "mask_unpredicted"
        self.require_unset("Kaleido-BERT spoils each scale in its own way", *shares, *others)

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket() | {"vision_tower": Socket({"stack": "convolutions"}, {}, takes_any=True)}


SHORT_RUN: dict[str, Any] = QUICK_MATCHING | {f"{name}_weight": 0.1 for name in kaleido.SCALES}
SHORT_RUN["aligner_weight"] = 8.0  # it is what first teaches a random network to see
PRESETS = {
    "tiny": KaleidoPreset(**TINY | SHORT_RUN, layers=2, network="plain8", image_size=96, patch_side=16),
    "small": KaleidoPreset(**SMALL | SHORT_RUN, layers=6, network="plain16", image_size=160, patch_side=32),
    "base": KaleidoPreset(),
}


class KaleidoBert(OneStream):
    preset: KaleidoPreset
    masked_stream = "patches"
    needs_spare_images = True
    region_targets = REGION_TARGETS | {name: name for name in kaleido.SCALES}

    def __init__(
        self, preset: KaleidoPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        text, tower = design.text or TextDesign(vocabulary=tokenizer.size, positions=512), design.vision
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = text.embedder(shape)
        self.convolutions = Convolutions(
            tower.library if tower else preset.network, tower.preprocessing if tower else IMAGENET
        )
        self.region_embedder = RegionEmbedder(shape, self.convolutions.width, merge="normed", box_code="box5")
        self.stack = Stack(shape, preset.layers)
        self.build_heads(shape, text)

    @property
    def target_widths(self) -> dict[str, int]:
        return kaleido.HEAD_WIDTHS

    @property
    def decoded_size(self) -> int:
        return self.preset.image_size

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        return resize(pixels, self.preset.image_size, self.preset.image_size)

    def region_boxes(self, visual: Visual) -> Stream:
        patches = visual["patches"]
        return Stream.pack(len(patches.layout) * [kaleido.BOXES]).to(patches.values.device)

    def look(self, visual: Visual) -> Visual:
        boxes = self.region_boxes(visual)
        return {
            "patches": boxes.with_values(kaleido.cut(visual["patches"], self.preset.patch_side)),
            "boxes": boxes,
        }

    def encode_regions(self, visual: Visual) -> Stream:
        """The network sees each patch alone, as a whole image."""
        patches = visual["patches"]
        each, corners = Layout(np.ones(len(patches.values))), patches.values.new_zeros(len(patches.values), 2)
        # It normalises them in place.
        alone = {"patches": Stream(patches.values.flatten(1).clone(), each), "cells": Stream(corners, each)}
        cells = self.convolutions(alone, self.region_embedder.features.weight.dtype)
        # On a map of one cell, torch's bf16 convolutions for the CPU give garbage gradients.
        self.preset.require(cells.layout.lengths[0] > 1, "patch_side must exceed the network's stride")
        return self.region_embedder(patches.with_values(cells.mean()), visual["boxes"])

    def mask_regions(self, batch: Batch, visual: Visual) -> Masked:
        spare = self.look(batch.spare)["patches"].values
        names = self._region_objectives(batch)
        return kaleido.spoil(batch, visual["patches"], spare, names, self.guide(batch, visual))

    @decision
    @torch.no_grad()
    @perturbing(None)  # the rounds of an adversarial step must all spoil the same patches
    def guide(self, batch: Batch, visual: Visual) -> np.ndarray:
        """[images, patches]: how well each goes with a word that is shown, or 0 if with a hidden one."""
        logits, rows, is_word = self._affinities(batch, self.encode_regions(visual))
        is_hidden = self.choose_words(batch)[rows] & self.wants(batch, "mlm")
        return kaleido.guide(logits.cpu().numpy(), is_word & ~is_hidden, is_word & is_hidden)

    def region_loss(self, name: str, hidden: Tensor, sources: np.ndarray, corrupted: Corrupted) -> Loss:
        return kaleido.loss(name, self.region_heads[name], hidden, sources, corrupted.regions)

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        """A word should find a better patch in its own image than in a spare one.

        Neither is spoiled, or every word would just point at the blanks, which only its own image has.
        """
        if not self.wants(batch, "aligner"):
            return {}
        whole, spare = self.encode_regions(corrupted.visual), self.encode_images(batch.spare)
        spare = spare.select(batch.draws.below(len(spare.layout), "aligner", batch.places))
        (own, _, is_word), (other, *_) = (self._affinities(batch, one) for one in (whole, spare))
        each = F.softplus(other.logsumexp(2) - own.logsumexp(2)) * on_device_of(own, is_word)
        return {"aligner": Loss(each.sum(), int(is_word.sum()))}

    def _affinities(self, batch: Batch, images: Stream) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """[images, longest text, patches], with each place's row of the text, and whether it has a word."""
        layout = batch.text.layout
        lasts = layout.lasts[batch.places, None]
        rows = np.minimum(layout.firsts[batch.places, None] + np.arange(1, layout.lengths.max()), lasts)
        words = self.text_embedder.words(on_device_of(images.values, batch.tokens[rows]))
        patches = F.normalize(images.values.float()).unflatten(0, (len(rows), -1))
        return F.normalize(words, dim=2) @ patches.mT / TEMPERATURE, rows, rows < lasts


SYSTEM = KaleidoBert
