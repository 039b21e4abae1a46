"""Language reconstruction: a decoder writes a text from its corrupted copy, fused with a video."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from vltk.batches.streams import Layout, Stream, join, on_device_of, take
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.generators import DecoderGenerator
from vltk.nn.decoding.search import Generator
from vltk.nn.decoding.writers import Writer
from vltk.objectives.losses import Loss, classification

if TYPE_CHECKING:
    from vltk.systems.video.base import VideoFusion


def emptied(text: Stream, dropped: np.ndarray) -> Stream:
    """The `dropped` texts keep only their start and end tokens."""
    layout = text.layout
    is_kept = ~dropped[layout.owners]
    is_kept[layout.firsts] = is_kept[layout.lasts] = True
    return text.only(is_kept)


@dataclass
class Rebuilder(Writer):
    """It shares the encoder's word table and head. To caption, it rebuilds a text that was dropped."""

    system: "VideoFusion"
    decoder: Decoder

    def __post_init__(self) -> None:
        self.tokenizer = self.system.tokenizer

    def memory(self, seen: Stream, videos: Stream) -> Stream:
        """The fused states of some token ids and of encoded videos."""
        texts = self.system.encode_text(seen)
        fused = self.system.fuse(texts, videos, np.arange(len(texts.values)), np.arange(len(videos.values)))
        return join(videos.with_values(fused.regions), texts.with_values(fused.words))

    def loss(self, seen: Stream, videos: Stream, text: Stream) -> Loss:
        following = take(text.values, text.layout.tails(text.layout.lengths - 1))
        return classification(self.logits(self.read(self.memory(seen, videos), text)), following)

    def read(self, memory: Stream, text: Stream) -> Tensor:
        lengths = text.layout.lengths - 1
        before = Stream(take(text.values, text.layout.heads(lengths)), Layout(lengths))
        return self.decoder(self.system.text_embedder(before), memory)

    def states(self, context: Stream, text: Stream) -> Tensor:
        return self.read(self._without_text(context), text)

    def logits(self, states: Tensor) -> Tensor:
        return self.system.word_head(states, self.system.text_embedder.words)

    def generator(self, context: Stream) -> Generator:
        def embed(tokens: Tensor, places: np.ndarray, owners: np.ndarray) -> Tensor:
            return self.system.text_embedder(
                Stream(tokens, Layout([len(tokens)], marks={"place": places}))
            ).values

        memory, start = self._without_text(context), self.tokenizer.start_id
        return DecoderGenerator(self.decoder, memory, embed, self.writable_logits, start)

    def _without_text(self, videos: Stream) -> Stream:
        tokens = np.tile([self.tokenizer.start_id, self.tokenizer.end_id], len(videos.layout))
        return self.memory(
            Stream(on_device_of(videos.values, tokens), Layout([2] * len(videos.layout))), videos
        )
