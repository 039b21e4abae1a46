"""The settings of all video systems, so that any can take another's losses."""

import math
from dataclasses import dataclass
from typing import Any

from vltk.batches.videos import Framing
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.presets import SMALL, TINY, off


@dataclass(frozen=True)
class VideoPreset(FusionPreset):
    """`region_share` and the other settings for regions apply to frames."""

    max_tokens: int = 48
    max_frames: int = 32  # a longer video is seen through a window
    clip_seconds: float = 5.0  # the least that is shown around a line of narration; 0 is the whole window
    frame_changes: bool = off(False)  # whether a frame's difference from the one before is embedded with it
    root_features: bool = off(False)
    neighbours: int = off(1)  # lines of narration on each side, in a bag of MIL-NCE
    margin: float = off(0.1)  # of global matching
    frame_order_share: float = off(0.15)
    sentence_order_share: float = off(0.15)
    text_drop_share: float = off(0.0)  # of the texts, which are reconstructed from the video alone
    decoder_layers: int = off(3)
    frame_regression_weight: float = off(0.0)
    frame_contrast_weight: float = off(0.0)
    frame_code_weight: float = off(0.0)
    action_weight: float = off(0.0)  # of the best stored class of a masked frame
    object_weight: float = off(0.0)  # of the class scores of the regions that are joined to it
    frame_order_weight: float = off(0.0)
    sentence_order_weight: float = off(0.0)
    reconstruction_weight: float = off(0.0)
    global_weight: float = off(0.0)
    local_weight: float = off(0.0)
    mil_weight: float = off(0.0)

    @property
    def reads_subtitles(self) -> bool:
        """Whether its encoder does."""
        return False

    @property
    def framing(self) -> Framing:
        subtitles = self.reads_subtitles or self.local_weight > 0
        neighbours = self.neighbours * (self.mil_weight > 0)
        return Framing(self.max_frames, self.clip_seconds or math.inf, subtitles, neighbours)

    @property
    def reads_questions(self) -> bool:
        return self.qa_weight > 0


# The published features come from video networks. A laptop's mostly come from a backbone for images.
LAPTOP_VIDEO: dict[str, Any] = {
    "max_frames": 32,
    "max_tokens": 32,
    "frame_changes": True,
    "root_features": True,
}
TINY_VIDEO, SMALL_VIDEO = TINY | LAPTOP_VIDEO, SMALL | LAPTOP_VIDEO
