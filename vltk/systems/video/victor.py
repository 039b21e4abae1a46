"""VICTOR (Lei et al., 2021): reconstruction and order tasks, and contrasts with a momentum copy's queues."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.encoders import UNREAD
from vltk.nn.heads import ContrastHead
from vltk.nn.momentum import MomentumCopy, Queue
from vltk.objectives.contrasts import queued_contrast
from vltk.objectives.losses import Loss, contrast
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.system import DataShape
from vltk.systems.video.one_stack import OneStack, OneStackPreset
from vltk.systems.video.presets import SMALL_VIDEO, TINY_VIDEO


@dataclass(frozen=True)
class VictorPreset(OneStackPreset):
    queue: int = 65536
    momentum: float = 0.999
    pooler: str = "first"
    mask_at_least_one: bool = True
    mask_unpredicted: bool = True
    mlm_weight: float = 1.0
    sentence_order_weight: float = 1.0
    frame_order_weight: float = 1.0
    reconstruction_weight: float = 1.0
    frame_contrast_weight: float = 1.0
    frame_queue_weight: float = 1.0  # a masked frame must find its key among those of other videos
    contrastive_weight: float = 1.0


# In a short run the keys must follow quickly, and the queues must not outlast them.
SHORT: dict[str, Any] = {
    "momentum": 0.9,
    "decoder_layers": 1,
    "sentence_order_share": 0.5,
    "contrastive_weight": 3.0,
}
PRESETS = {
    "tiny": VictorPreset(**TINY_VIDEO | SHORT, layers=2, queue=256),
    "small": VictorPreset(**SMALL_VIDEO | SHORT, layers=6, queue=1024),
    "base": VictorPreset(),
}


class KeyNetwork(OneStack):
    """The parts of a `Victor` that make its keys, under the same names."""

    def build_heads(self, *_: Any) -> None:
        width = self.preset.width
        self.contrast_head = ContrastHead(width, width, width)


class Victor(OneStack):
    preset: VictorPreset
    contrast_head: ContrastHead

    def __init__(
        self, preset: VictorPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        preset.require(
            preset.contrastive_weight > 0 or not preset.frame_queue_weight,
            "frame_queue needs a contrastive_weight",
        )
        super().__init__(preset, tokenizer, data, design)
        if preset.contrastive_weight:
            self.momentum = MomentumCopy(self, KeyNetwork(preset, tokenizer, data, design), preset.momentum)
            self.text_queue, self.video_queue, self.frame_queue = (
                Queue(preset.queue, preset.width) for _ in range(3)
            )

    @property
    def keys(self) -> KeyNetwork:
        return cast(KeyNetwork, self.momentum.copy)

    def contrast(self, texts: Tensor, videos: Tensor, batch: Batch, visual: Visual) -> Loss:
        if not self.training:
            return contrast(texts, videos, batch)
        with torch.no_grad():
            video_keys = self.keys.image_vectors(self.keys.encode_regions(visual))
            text_keys = F.normalize(
                self.keys.text_vectors(self.keys.encode_text(batch.text.select(batch.places)))
            )
        queries = texts, self.contrast_head.scale * videos
        return queued_contrast(queries, (video_keys, text_keys), (self.video_queue, self.text_queue), batch)

    def corrupt(self, batch: Batch, visual: Visual | None = None) -> Corrupted:
        """`frame_queue` needs masked frames, whatever else is in its pass."""
        corrupted = super().corrupt(batch, visual)
        if self.wants(batch, "frame_queue") and corrupted.regions.stream is corrupted.visual["features"]:
            return replace(corrupted, regions=self.mask_regions(batch, corrupted.visual))
        return corrupted

    def own_rows(self, batch: Batch, texts: Stream, images: Stream) -> tuple[np.ndarray, np.ndarray]:
        """The first pairs have the batch's videos in their order."""
        if not self.wants(batch, "frame_queue"):
            return UNREAD, UNREAD
        return UNREAD, np.arange(images.layout.offsets[len(batch.places)])

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        losses = super().own_losses(batch, corrupted, done)
        if not self.wants(batch, "frame_queue"):
            return losses
        frames = done.images.layout
        lots = batch.draws.uniform("queued frame", batch.places[frames.owners], frames.positions)
        # One of each video, and a masked one if it has any.
        rows = np.lexsort((lots, ~corrupted.regions.chosen, frames.owners))[frames.firsts]
        with torch.no_grad():
            states = self.keys.stack(self.keys.encode_regions(corrupted.visual), rows)
            keys = cast(ContrastHead, self.keys.contrast_head).image_vectors(states)
        queries = self.contrast_head.scale * self.contrast_head.image_vectors(take(done.regions, rows))
        if self.training:
            return losses | {"frame_queue": queued_contrast([queries], [keys], [self.frame_queue], batch)}
        return losses | {"frame_queue": contrast(queries, keys, batch)}


SYSTEM = Victor
