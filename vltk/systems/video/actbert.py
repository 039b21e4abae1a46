"""ActBERT (Zhu and Yang, 2020): streams of words, regions and actions, tangled by the actions' queries.

A frame's features are its action. The regions are those that are joined to it, or else its own rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vltk.batches.frames import on_one_axis, overlapping, rows_during
from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, join, on_device_of, one_each, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.embedders import RegionEmbedder, Standardiser
from vltk.nn.encoders import UNREAD, Stack
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.nn.tangled import Tangled
from vltk.objectives import masking
from vltk.objectives.losses import Loss, distribution
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion import Pass
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.fusion_presets import QUICK_MATCHING, bert_socket
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape, Fused
from vltk.systems.video.base import CHOSEN, UNCHOSEN, VideoFusion
from vltk.systems.video.presets import SMALL_VIDEO, TINY_VIDEO, VideoPreset

REGIONS, BOXES, OBJECTS = "region.features", "region.boxes", "region.classes"  # as `look` names them
# An encoded video has a row for all its regions, one for each, one for all its frames, and one for each.
PART, (ALL_REGIONS, REGION, ALL_FRAMES, FRAME) = "part", range(4)


@dataclass(frozen=True)
class ActbertPreset(VideoPreset):
    text_layers: int = 12
    action_layers: int = 3
    tangled_layers: int = 2  # the last of the words' and of the actions' layers, and all of the regions'
    max_tokens: int = 36
    pooler: str = "twin"
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    action_weight: float = 1.0
    object_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        most = min(self.text_layers, self.action_layers)
        self.require(
            self.tangled_layers <= most, "tangled_layers must be at most text_layers and action_layers"
        )

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("text_stack", "text_layers")


QUICK: dict[str, Any] = QUICK_MATCHING | {
    "action_weight": 0.1,
    "object_weight": 0.1,
    "contrastive_weight": 1.0,
}
# Every size has two tangled layers. The actions hear a question in one, and only in the next can they look
# for the frames that it is about.
PRESETS = {
    "tiny": ActbertPreset(**TINY_VIDEO | QUICK, text_layers=2),
    "small": ActbertPreset(**SMALL_VIDEO | QUICK, text_layers=4),
    "base": ActbertPreset(),
}


class Actbert(VideoFusion):
    preset: ActbertPreset
    # Here objects are predicted region by region, and not for a frame.
    region_targets = {loss: name for loss, name in VideoFusion.region_targets.items() if loss != "object"}  # noqa: RUF012

    def __init__(
        self, preset: ActbertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, text = self.build_inputs()
        self.is_alone = REGIONS not in data.widths  # whether it is given nothing but regions
        self.prefix = "" if self.is_alone else "region."
        width, objects = data.widths[f"{self.prefix}features"], data.widths.get(f"{self.prefix}classes")
        self.standardise_regions = Standardiser(width, preset.root_features)
        self.region_embedder = RegionEmbedder(shape, width, merge="sum", box_code="box5")
        depths = preset.text_layers, preset.tangled_layers, preset.action_layers
        self.text_stack, self.region_stack, self.action_stack = (Stack(shape, depth) for depth in depths)
        self.fusion = Tangled(shape, preset.tangled_layers)
        self.build_heads(shape, text)
        self.action_pooler = Linear(shape.width, self.pooled_width)
        if objects and preset.object_weight:
            self.object_head = torch.nn.Sequential(Transform(shape), Linear(shape.width, objects))
        else:
            self.idle.add("object")

    @property
    def feature_streams(self) -> list[str]:
        return [name for name in super().feature_streams if name != REGIONS]

    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        super().fit_videos(sample, code_vectors)
        self.standardise_regions.fit(sample[f"{self.prefix}features"].values)

    def look(self, visual: Visual) -> Visual:
        frames, regions = super().look(visual), visual[f"{self.prefix}features"]
        standard = self.standardise_regions(regions.values, frames["features"].values.dtype)
        frames |= {REGIONS: regions.with_values(standard), BOXES: visual[f"{self.prefix}boxes"]}
        return frames | ({OBJECTS: visual[f"{self.prefix}classes"]} if "object" in self.objectives else {})

    def encode_text(self, text: Stream) -> Stream:
        return self._alone(self.text_stack, self.text_embedder(text))

    def encode_regions(self, visual: Visual) -> Stream:
        frames, found = self.frame_embedder(visual["features"]), visual[REGIONS].layout
        # A region has the position of the frame during which it is seen.
        firsts, counts = overlapping(on_one_axis(frames.layout), on_one_axis(found))
        places = (firsts + counts // 2 - frames.layout.firsts[found.owners]).clip(
            0, self.preset.max_frames - 1
        )
        positions = self.frame_embedder.positions(on_device_of(frames.values, places))
        regions = self.region_embedder(visual[REGIONS], visual[BOXES], positions)
        encoded = join(_after_mean(regions), self._alone(self.action_stack, _after_mean(frames)))
        places, length = encoded.layout.positions, found.lengths[encoded.layout.owners]
        parts = np.sum([places > 0, places > length, places > length + 1], 0)
        chosen = np.full(len(places), UNCHOSEN)
        chosen[parts == REGION] = found.marks.get(CHOSEN, UNCHOSEN)
        return encoded.with_marks(**{PART: parts, CHOSEN: chosen})

    def _alone(self, stack: Stack, stream: Stream) -> Stream:
        return stream.with_values(stack.partway(stream, slice(-self.preset.tangled_layers)))

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        return encoded if is_text else encoded.only(encoded.layout.marks[PART] == FRAME)

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        is_action = images.layout.marks[PART] >= ALL_FRAMES
        sides = ~is_action, is_action
        wanted = [(side.cumsum() - 1)[region_rows[side[region_rows]]] for side in sides]
        stacks = self.text_stack, self.region_stack, self.action_stack
        words, *rest = self.fusion([texts, *map(images.only, sides)], [word_rows, *wanted], stacks)
        return [words, take(torch.cat(rest), is_action[region_rows].argsort(kind="stable").argsort())]

    def fuse(
        self, texts: Stream, images: Stream, word_rows: np.ndarray = UNREAD, region_rows: np.ndarray = UNREAD
    ) -> Fused:
        leading, count = np.flatnonzero(images.layout.marks[PART] == ALL_FRAMES), len(images.layout)
        fused = super().fuse(texts, images, word_rows, np.concatenate([leading, region_rows]))
        actions = self.action_pooler(fused.regions[:count]).relu()
        return Fused(fused.pooled + actions, fused.words, fused.regions[count:])

    def losses(
        self, batch: Batch, corrupted: Corrupted, unmasked: Callable[[], Stream] | None = None
    ) -> dict[str, Loss]:
        regions, preset, predicts = corrupted.visual[REGIONS], self.preset, self.wants(batch, "object")
        if not (predicts or (corrupted.regions.stream is not corrupted.visual["features"] and self.is_alone)):
            return super().losses(batch, corrupted, unmasked)
        chosen = masking.region_lots(batch, regions.layout, "object") < preset.region_share
        if self.is_alone:  # a frame is then its regions' mean, and each would give the other away
            corrupted = replace(corrupted, regions=self.mask_regions(batch, corrupted.visual))
            during, rows = rows_during(regions.layout, corrupted.regions.stream.layout)
            chosen = np.isin(np.arange(len(chosen)), rows[corrupted.regions.chosen[during.owners]])
        blanked = 1 if self.is_alone else preset.region_blank_share
        seen = masking.mask_regions(batch, regions, regions.values, chosen, blanked, 0).stream
        seen = seen.with_marks(**{CHOSEN: np.where(chosen, np.arange(len(chosen)), UNCHOSEN)})
        return super().losses(batch, replace(corrupted, visual=corrupted.visual | {REGIONS: seen}))

    def own_losses(self, batch: Batch, corrupted: Corrupted, done: Pass) -> dict[str, Loss]:
        losses = super().own_losses(batch, corrupted, done)
        if self.wants(batch, "object"):
            states, regions = self.chosen_states(corrupted.pairs, done)
            scores = take(corrupted.visual[OBJECTS].values, regions)
            losses["object"] = distribution(self.object_head(states), scores, len(regions))
        return losses

    def order_losses(self, batch: Batch, visual: Visual, wanted: set[str]) -> dict[str, Loss]:
        """The regions are blanked, since they stay in their places and would tell a moved frame's."""
        blank = {name: visual[name].with_values(0 * visual[name].values) for name in (REGIONS, BOXES)}
        return super().order_losses(batch, visual | blank, wanted)


def _after_mean(stream: Stream) -> Stream:
    return join(one_each(stream.mean().to(stream.values.dtype)), stream)


SYSTEM = Actbert
