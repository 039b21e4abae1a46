"""UniVL (Luo et al., 2020): an encoder for each side, trained first; then a cross encoder and a decoder."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from vltk.batches.streams import Stream, join
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.decoding.writers import Writer
from vltk.nn.encoders import Stack
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_presets import bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape
from vltk.systems.video.base import ON_VECTORS, VideoFusion
from vltk.systems.video.presets import SMALL_VIDEO, TINY_VIDEO, VideoPreset


@dataclass(frozen=True)
class UnivlPreset(VideoPreset):
    text_layers: int = 12
    frame_layers: int = 6
    cross_layers: int = 2
    decoder_layers: int = 3
    max_frames: int = 64
    batch_size: int = 960
    first_stage_share: float = 0.5  # of the run, in which only the two encoders learn
    text_drop_share: float = 0.15
    swap_half: bool = False
    mask_unpredicted: bool = True
    mil_weight: float = 1.0
    mlm_weight: float = 1.0
    frame_contrast_weight: float = 1.0
    matching_weight: float = 1.0
    reconstruction_weight: float = 1.0

    @property
    def objective_starts(self) -> dict[str, float]:
        weighted = {name[:-7] for name, value in vars(self).items() if name.endswith("_weight") and value}
        later = weighted - ON_VECTORS if weighted & ON_VECTORS and self.first_stage_share else ()
        return dict.fromkeys(later, self.first_stage_share) | super().objective_starts

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("text_stack", "text_layers")


SHORT: dict[str, Any] = {"first_stage_share": 0.3, "decoder_layers": 1}
PRESETS = {
    "tiny": UnivlPreset(**TINY_VIDEO | SHORT, text_layers=1, frame_layers=1, cross_layers=2),
    "small": UnivlPreset(**SMALL_VIDEO | SHORT, text_layers=4, frame_layers=2, cross_layers=2),
    "base": UnivlPreset(),
}


class Univl(VideoFusion, OneStream):
    """Its `stack` is the cross encoder."""

    def __init__(
        self, preset: UnivlPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape, text = self.build_inputs()
        self.text_stack = Stack(shape, preset.text_layers)
        self.frame_stack = Stack(shape, preset.frame_layers)
        self.sides, self.cross_norm = nn.Embedding(2, shape.width), shape.layer_norm()
        self.stack = Stack(shape, preset.cross_layers)
        self.build_heads(shape, text)

    def encode_text(self, text: Stream) -> Stream:
        return text.with_values(self.text_stack(self.text_embedder(text)))

    def encode_regions(self, visual: Visual) -> Stream:
        frames = self.frame_embedder(visual["features"])
        return frames.with_values(self.frame_stack(frames))

    def embed(self, texts: Stream, images: Stream) -> Stream:
        joined = join(images.plus(self.sides.weight[1]), texts.plus(self.sides.weight[0]))
        return joined.with_values(self.cross_norm(joined.values))

    def writer(self) -> Writer | None:
        return self.rebuilder()


SYSTEM = Univl
