"""How every video system reads: stored streams become a row for each frame."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.frames import frames_in, pooled, rows_during
from vltk.batches.streams import Layout, Stream, take
from vltk.batches.subtitles import NARRATION, SUBTITLES
from vltk.batches.visuals import Visual
from vltk.nn.embedders import Standardiser
from vltk.nn.frames import FrameEmbedder
from vltk.nn.layers import Shape
from vltk.systems.designs import POSITIONS, TextDesign
from vltk.systems.fusion import Fusion
from vltk.systems.fusion_encoder import REGION_TARGETS
from vltk.systems.video.presets import VideoPreset

CODES = "codes.codes"  # where they are joined


class VideoEncoder(Fusion):
    """Its regions are frames: an encoded video ends with a row for each."""

    preset: VideoPreset
    region_targets: Mapping[str, str] = REGION_TARGETS | {
        "frame_regression": "features",
        "frame_contrast": "features",
        "frame_code": "codes",
        "action": "classes",
        "object": "region.classes",
    }

    def build_text(self) -> tuple[Shape, TextDesign]:
        preset = self.preset
        self.text_design = text = self.design.text or TextDesign(
            vocabulary=self.tokenizer.size, positions=POSITIONS
        )
        shape = text.shape(preset.width, preset.heads, preset.dropout)
        self.text_embedder = text.embedder(shape)
        return shape, text

    def build_inputs(self) -> tuple[Shape, TextDesign]:
        self.preset.require_unset("a frame is the whole picture", "overlap_share", "mask_blocks")
        shape, text = self.build_text()
        self.standardise = Standardiser(self.feature_width, self.preset.root_features)
        self.frame_embedder = self.new_frame_embedder(shape)
        return shape, text

    def new_frame_embedder(self, shape: Shape) -> FrameEmbedder:
        return FrameEmbedder(shape, self.feature_width, self.preset.max_frames, self.preset.frame_changes)

    @property
    def feature_streams(self) -> list[str]:
        """Those that stand side by side in a frame's vector. Joined codes are only a target."""
        return [name for name in self.data.widths if name.endswith("features") and name != "codes.features"]

    @property
    def feature_width(self) -> int:
        return sum(self.data.widths[name] for name in self.feature_streams)

    @property
    def target_widths(self) -> dict[str, int]:
        return self.data.widths | {"features": self.feature_width, "codes": self.data.codes}

    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        self.standardise.fit(self._side_by_side(sample, frames_in(sample["features"].layout)[0]))

    def look(self, visual: Visual) -> Visual:
        """A row for each frame, into which all that overlaps it in time is averaged; and what is said."""
        frames = frames_in(visual["features"].layout)[0]
        dtype = self.word_head.transform.dense.weight.dtype
        rows = {"features": self.standardise(self._side_by_side(visual, frames), dtype)}
        labels = {self.region_targets[name] for name in self.region_heads} - {"features", "codes"}
        rows |= {name: pooled(visual[name], frames) for name in labels}
        if "frame_code" in self.region_heads:  # of several, the one in the middle
            codes = visual.get(CODES) or visual["codes"]
            during, found = rows_during(codes.layout, frames)
            middles = np.append(found, 0)[np.where(during.lengths, during.firsts + during.lengths // 2, -1)]
            rows["codes"] = take(codes.values, middles)[:, 0].long()
        return self.as_frames(rows, frames, visual)

    def as_frames(self, rows: Mapping[str, Tensor], frames: Layout, visual: Visual) -> Visual:
        """With what is said in `visual`."""
        said = {name: visual[name] for name in (SUBTITLES, NARRATION) if name in visual}
        return {name: Stream(values, frames) for name, values in rows.items()} | said

    def _side_by_side(self, visual: Visual, frames: Layout) -> Tensor:
        parts = [pooled(visual[name], frames) for name in self.feature_streams]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def region_boxes(self, visual: Visual) -> Stream:
        """The whole picture, for each frame."""
        rows = visual[self.masked_stream]
        frames, firsts = frames_in(rows.layout)
        corners = F.pad(torch.ones(len(firsts), 2, device=rows.values.device), (2, 0))
        return Stream(corners, frames)

    def frame_rows(self, videos: Stream, frames: Layout) -> np.ndarray:
        """The row of the encoded videos that stands for each frame."""
        return videos.layout.tails(frames.lengths)

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        """The final states of one side without the other. Of a video, there is one for each frame."""
        return encoded

    def summary(self, encoded: Stream, is_text: bool) -> Tensor:
        return self.apart(encoded, is_text).mean()
