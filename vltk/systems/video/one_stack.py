"""What the systems share that put words and frames through one BERT."""

from dataclasses import dataclass

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.encoders import Stack
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_presets import bert_socket
from vltk.systems.joint import OneStream
from vltk.systems.presets import Socket
from vltk.systems.system import DataShape
from vltk.systems.video.base import VideoFusion
from vltk.systems.video.presets import VideoPreset


@dataclass(frozen=True)
class OneStackPreset(VideoPreset):
    layers: int = 12

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket()


class OneStack(VideoFusion, OneStream):
    def __init__(
        self, preset: OneStackPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.shape, text = self.build_inputs()
        self.stack = Stack(self.shape, preset.layers)
        self.build_heads(self.shape, text)

    def encode_regions(self, visual: Visual) -> Stream:
        return self.frame_embedder(visual["features"])

    def apart(self, encoded: Stream, is_text: bool) -> Stream:
        return encoded.with_values(self.stack(encoded))
