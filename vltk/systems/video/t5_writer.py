"""How VX2TEXT writes: T5's encoder reads a prompt and a video's tokens, and its decoder answers."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from vltk.batches.streams import Stream
from vltk.nn.decoding.search import Generator
from vltk.nn.decoding.writers import Continuer, preceding
from vltk.nn.t5 import T5Generator

if TYPE_CHECKING:
    from vltk.systems.video.vx2text import Vx2text


@dataclass
class T5Writer(Continuer):
    system: "Vx2text"
    prompts: Stream | None = None  # token ids, which the encoder reads before each video

    def __post_init__(self) -> None:
        self.tokenizer = self.system.tokenizer

    def after(self, prompts: Stream) -> "T5Writer":
        return replace(self, prompts=prompts)

    def memory(self, videos: Stream) -> Stream:
        prompts = self.prompts or self.system.tokens_for(
            videos, self.tokenizer.start_id, self.tokenizer.end_id
        )
        return self.system.read(self.system.text_embedder(prompts), videos)[0]

    def states(self, context: Stream, text: Stream) -> Tensor:
        return self.decode(self.memory(context), text)

    def logits(self, states: Tensor) -> Tensor:
        return self.system.text_embedder.logits(states)

    def generator(self, context: Stream) -> Generator:
        words, start = self.system.text_embedder.words, self.tokenizer.start_id
        return T5Generator(self.system.t5, self.memory(context), words, self.writable_logits, start)

    def decode(self, memory: Stream, text: Stream) -> Tensor:
        before = preceding(text)
        return self.system.t5.decode(
            before.with_values(self.system.text_embedder.words(before.values)), memory
        )
