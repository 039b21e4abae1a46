"""Systems that write with a decoder, which shares their word table."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from vltk.batches.streams import Stream, on_device_of, one_each
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.generators import DecoderGenerator
from vltk.nn.decoding.search import Generator
from vltk.nn.decoding.writers import Continuer, Writer, preceding
from vltk.systems.generative.base import Generative
from vltk.systems.joint import OneStream


class WithDecoder(Generative):
    decoder: Decoder

    def memory(self, images: Stream, prompts: Stream | None = None) -> Stream:
        """What the decoder reads of encoded images, and of the token sequences beside them."""
        raise NotImplementedError

    def decode(self, memory: Stream, text: Stream) -> Tensor:
        """As `Writer.states`."""
        return self.decoder(self.text_embedder(preceding(text)), memory)

    def caption_states(self, images: Stream, shown: np.ndarray, text: Stream) -> Tensor:
        return self.decode(self.memory(images).select(shown), text)

    def writer(self) -> Writer | None:
        return OwnDecoder(self)


class EncoderDecoder(WithDecoder, OneStream):
    """The image and the prompt go through the one stack. No prompt is a start token alone."""

    def memory(self, images: Stream, prompts: Stream | None = None) -> Stream:
        starts = np.full(len(images.layout), self.tokenizer.start_id)
        prompts = prompts or one_each(on_device_of(images.values, starts))
        joined = self.embed(self.text_embedder(prompts), images)
        return joined.with_values(self.stack(joined))


@dataclass
class OwnDecoder(Continuer):
    system: WithDecoder
    prompts: Stream | None = None

    def __post_init__(self) -> None:
        self.tokenizer = self.system.tokenizer

    def after(self, prompts: Stream) -> Writer:
        return replace(self, prompts=prompts)

    def states(self, context: Stream, text: Stream) -> Tensor:
        return self.system.decode(self.system.memory(context, self.prompts), text)

    def logits(self, states: Tensor) -> Tensor:
        return self.system.word_head(states, self.system.text_embedder.words)

    def generator(self, context: Stream) -> Generator:
        def embed(tokens: Tensor, places: np.ndarray, _: np.ndarray) -> Tensor:
            return self.system.text_embedder(one_each(tokens).with_marks(place=places)).values

        decoder, memory = self.system.decoder, self.system.memory(context, self.prompts)
        return DecoderGenerator(decoder, memory, embed, self.writable_logits, self.tokenizer.start_id)
