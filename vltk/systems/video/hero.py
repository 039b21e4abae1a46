"""HERO (Li et al., 2020): each subtitle is fused with its frames, and then all frames with one another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vltk.batches.frames import SPAN
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, end_to_end, join, on_device_of, take
from vltk.batches.subtitles import SUBTITLES, lines_in
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.videos import TOLD
from vltk.batches.visuals import Visual
from vltk.nn.decoding.writers import Writer
from vltk.nn.encoders import Stack
from vltk.objectives import masking
from vltk.objectives.losses import Loss, classification
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_presets import bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape
from vltk.systems.video.base import VideoFusion
from vltk.systems.video.presets import SMALL_VIDEO, TINY_VIDEO, VideoPreset


@dataclass(frozen=True)
class HeroPreset(VideoPreset):
    cross_layers: int = 6
    temporal_layers: int = 3
    tokenizer: str = "FacebookAI/roberta-base"
    max_tokens: int = 60
    max_frames: int = 100
    clip_seconds: float = 0.0
    subtitles: bool = True
    pooler: str = "first"
    mask_at_least_one: bool = True
    region_blank_share: float = 1.0
    learning_rate: float = 3e-5
    beta2: float = 0.98
    warmup: float = 0.1
    one_objective: bool = True
    objective_odds: str = "mlm:2,frame_contrast:2,frame_order:1,global:2"
    mlm_weight: float = 1.0
    frame_contrast_weight: float = 1.0
    frame_order_weight: float = 1.0
    global_weight: float = 16.0  # 8 for each of its two directions
    local_weight: float = 0.02  # 0.01 for each of the two ends

    @property
    def reads_subtitles(self) -> bool:
        return self.subtitles

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("cross_stack", "cross_layers")


# A short run spends half of its steps on matching.
SHORT: dict[str, Any] = {"objective_odds": "mlm:2,global:4", "local_weight": 0.2, "margin": 0.2}
PRESETS = {
    "tiny": HeroPreset(**TINY_VIDEO | SHORT, cross_layers=1, temporal_layers=2),
    "small": HeroPreset(**SMALL_VIDEO | SHORT, cross_layers=4, temporal_layers=2),
    "base": HeroPreset(),
}


class Hero(VideoFusion, OneStream):
    """Its `stack` is the temporal transformer, in which a task's text meets the frames."""

    preset: HeroPreset

    def __init__(
        self, preset: HeroPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, text = self.build_inputs()
        self.local_embedder = self.new_frame_embedder(shape)
        self.cross_stack, self.stack = Stack(shape, preset.cross_layers), Stack(shape, preset.temporal_layers)
        self.build_heads(shape, text)

    def encode_text(self, text: Stream) -> Stream:
        return text.with_values(self.cross_stack(self.text_embedder(text)))

    def encode_regions(self, visual: Visual) -> Stream:
        features = visual["features"]
        lines, members, rows = self.lines_with_frames(visual)
        # One more line, so that every rank runs the stack even if its videos have none.
        blank = Stream(on_device_of(features.values, np.array([self.tokenizer.start_id])), Layout([1]))
        members = Layout(np.append(members.lengths, 0))
        joined = self.with_frames(end_to_end(lines, blank), features, members, rows)
        states = self.cross_stack(joined, joined.layout.heads(members.lengths))
        own = self.frame_embedder.project(features)
        # The states are of unit size, and the projections of the size of an embedding.
        states = states.to(own.values.dtype) * states.shape[1] ** -0.5
        return self.frame_embedder.place(
            own.with_values(own.values.index_add(0, on_device_of(states, rows), states))
        )

    def lines_with_frames(self, visual: Visual) -> tuple[Stream, Layout, np.ndarray]:
        """The subtitles, and for each a sequence of frames' rows. A frame goes to the one of highest IoU."""
        frames = visual["features"].layout
        subtitles = visual.get(SUBTITLES) if self.preset.subtitles else None
        lines, owners, spans = lines_in(subtitles, visual["features"].values.device)
        pairs, candidates = Layout(np.bincount(owners, minlength=len(frames))).select(frames.owners)
        shown, said = frames.marks[SPAN][pairs.owners], spans[candidates]
        lows, highs = np.minimum(shown, said), np.maximum(shown, said)
        overlaps = (lows[:, 1] - highs[:, 0]) / (highs[:, 1] - lows[:, 0]).clip(1e-6)
        best = np.lexsort((-overlaps, pairs.owners))[pairs.firsts[pairs.lengths > 0]]
        best = best[overlaps[best] > 0]
        best = best[candidates[best].argsort(kind="stable")]
        return lines, Layout(np.bincount(candidates[best], minlength=len(owners))), pairs.owners[best]

    def with_frames(self, lines: Stream, features: Stream, members: Layout, rows: np.ndarray) -> Stream:
        """The input of the cross-modal transformer: each line after its own frames."""
        frames = Stream(take(self.local_embedder.project(features).values, rows), members)
        return join(self.local_embedder.place(frames), self.text_embedder(lines))

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        return encoded if is_text else encoded.with_values(self.stack(encoded))

    def writer(self) -> Writer | None:
        return self.rebuilder()

    def draw_objectives(self, possible: list[str], lot: float) -> list[str]:
        """Local matching goes with global matching."""
        if not {"global", "local"} <= {*possible}:
            return super().draw_objectives(possible, lot)
        drawn = super().draw_objectives([name for name in possible if name != "local"], lot)
        return [*drawn, "local"] if "global" in drawn else drawn

    def all_losses(self, batch: Batch, visual: Visual, wanted: set[str]) -> dict[str, Loss]:
        losses = super().all_losses(batch, visual, wanted - {"mlm"})
        return (
            losses | {"mlm": classification(*self.masked_words(batch, visual))} if "mlm" in wanted else losses
        )

    def masked_words(self, batch: Batch, visual: Visual) -> tuple[Tensor, Tensor]:
        """Logits and targets, in the example's text and then in the subtitles. Each sees its own frames."""
        features, frames = visual["features"], visual["features"].layout
        is_told = frames.marks.get(TOLD, np.zeros(frames.offsets[-1], bool))
        own_rows = np.flatnonzero(is_told | ~np.logical_or.reduceat(is_told, frames.firsts)[frames.owners])
        lines, members, rows = self.lines_with_frames(visual)
        members = Layout(
            np.append(np.bincount(frames.owners[own_rows], minlength=len(frames)), members.lengths)
        )

        own, said = self.mask_words(batch), self._mask_lines(batch, lines, visual)
        texts = end_to_end(own.stream.select(batch.places), said.stream)
        own_chosen, own_targets = own.targets(batch.places)
        chosen = np.append(own_chosen, texts.layout.offsets[len(frames)] + np.flatnonzero(said.chosen))
        joined = self.with_frames(texts, features, members, np.append(own_rows, rows))
        states = self.cross_stack(joined, joined.layout.tails(texts.layout.lengths)[chosen])
        targets = torch.cat([own_targets, take(said.original, np.flatnonzero(said.chosen))])
        return self.word_head(states, self.text_embedder.words), targets

    def _mask_lines(self, batch: Batch, lines: Stream, visual: Visual) -> masking.Masked:
        if not len(lines.values):
            return masking.Masked.nowhere(lines)
        videos = visual[SUBTITLES].layout
        where = batch.places[videos.owners], videos.positions, np.ones(1)  # apart from the text's own draws
        chosen = batch.draws.uniform("word", *where) < self.preset.word_share
        chosen[lines.layout.firsts] = chosen[lines.layout.lasts] = False
        return masking.mask_tokens(lines, batch.draws, where, self.tokenizer, chosen)


SYSTEM = Hero
