"""TDEN (Li et al., 2021): an encoder for each side feeds both a joint encoder and a separate decoder."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, join, on_device_of
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.attention import Context
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.writers import following
from vltk.nn.encoders import UNREAD, Stack
from vltk.nn.layers import Shape
from vltk.objectives.losses import Loss, classification
from vltk.systems.designs import OWN, Design
from vltk.systems.fusion_presets import RegionPreset, bert_socket
from vltk.systems.generative.base import GenerativePreset
from vltk.systems.generative.decoders import WithDecoder
from vltk.systems.joint import states_of
from vltk.systems.presets import SMALL, TINY, Socket
from vltk.systems.system import DataShape

CANDIDATES = 32  # the likeliest tokens, among which one is sampled


@dataclass(frozen=True)
class TdenPreset(GenerativePreset, RegionPreset):
    text_layers: int = 12
    region_layers: int = 6
    cross_layers: int = 6
    decoder_layers: int = 6
    max_tokens: int = 38
    box_code: str = "box5"
    mlm_weight: float = 1.0
    region_distribution_weight: float = 1.0
    contrastive_weight: float = 1.0
    caption_weight: float = 1.0
    second_pass_weight: float = 1.0

    @property
    def sockets(self) -> dict[str, Socket]:
        return bert_socket("text_stack", "text_layers")


PRESETS = {
    "tiny": TdenPreset(**TINY, text_layers=1, region_layers=1, cross_layers=1, decoder_layers=1),
    "small": TdenPreset(**SMALL, text_layers=3, region_layers=2, cross_layers=3, decoder_layers=3),
    "base": TdenPreset(),
}


class DecoderOnStack(Decoder):
    """Its tokens first go through the text encoder, causally."""

    below: Stack

    def __init__(self, shape: Shape, depth: int, below: Stack) -> None:
        super().__init__(shape, depth)
        vars(self)["below"] = below  # not a part of it, or its weights would be saved twice

    def read(self, states: Tensor, own: Context, memory: Context) -> Tensor:
        return super().read(self.below.read(states, own), own, memory)


class Tden(WithDecoder):
    preset: TdenPreset

    def __init__(
        self, preset: TdenPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape = self.build_text_embedder()
        self.standardise, self.region_embedder = preset.region_input(shape, data.widths["features"])
        self.text_stack = Stack(shape, preset.text_layers)
        self.region_stack = Stack(shape, preset.region_layers)
        self.fusion = Stack(shape, preset.cross_layers)
        self.decoder = DecoderOnStack(shape, preset.decoder_layers, self.text_stack)
        self.build_heads(shape, self.text_design)

    def encode_text(self, text: Stream) -> Stream:
        embedded = super().encode_text(text)
        return embedded.with_values(self.text_stack(embedded))

    def encode_regions(self, visual: Visual) -> Stream:
        regions = self.region_embedder(visual["features"], visual["boxes"])
        return regions.with_values(self.region_stack(regions))

    def meet(
        self, texts: Stream, images: Stream, word_rows: np.ndarray, region_rows: np.ndarray
    ) -> list[Tensor]:
        return states_of(self.fusion, join(images, texts), texts, images, word_rows, region_rows)

    def memory(self, images: Stream, prompts: Stream | None = None) -> Stream:
        return join(images, self.encode_text(prompts)) if prompts else images

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        if name != "second_pass":
            return super().generative_loss(name, batch, visual, images)
        text, (filled, rows) = batch.text.select(batch.places), self.resampled(batch, images)
        written = self.own_writer.logits(self.decode(images, filled))
        guessed = self._guess(filled, images, rows)
        true = torch.cat([following(text), text.values[on_device_of(text.values, rows)]])
        return replace(classification(torch.cat([written, guessed]), true), logits=None)

    @torch.no_grad()
    def resampled(self, batch: Batch, images: Stream) -> tuple[Stream, np.ndarray]:
        """The part's texts, with a sample of its own guesses in place of each masked word; and their rows."""
        words = self.mask_words(batch)
        masked, (rows, _) = words.stream.select(batch.places), words.targets(batch.places)
        logits, tokens = self._guess(masked, images, rows).float().topk(min(CANDIDATES, self.tokenizer.size))
        where = batch.places[masked.layout.owners[rows], None], masked.layout.positions[rows, None]
        noise = batch.draws.gumbel("second pass", *where, tokens.cpu().numpy()).astype(np.float32)
        sampled = tokens.gather(1, (logits + on_device_of(logits, noise)).argmax(1, keepdim=True))[:, 0]
        return masked.with_values(masked.values.index_copy(0, on_device_of(sampled, rows), sampled)), rows

    def _guess(self, text: Stream, images: Stream, rows: np.ndarray) -> Tensor:
        return self.own_writer.logits(self.meet(self.encode_text(text), images, rows, UNREAD)[0])


SYSTEM = Tden
