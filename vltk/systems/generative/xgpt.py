"""XGPT (Xia et al., 2020): one stack is both encoder and decoder, and learns four ways to generate."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, join, on_device_of, one_each
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.attention import Context
from vltk.nn.decoding.decoder import Decoder
from vltk.nn.decoding.writers import preceding
from vltk.nn.encoders import Layer, Stack
from vltk.nn.layers import Linear, Shape
from vltk.objectives.likelihood import next_tokens
from vltk.objectives.losses import Loss, regression
from vltk.systems.designs import OWN, Design
from vltk.systems.generative.base import GenerativePreset
from vltk.systems.generative.decoders import EncoderDecoder
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class XgptPreset(GenerativePreset, BertPreset):
    max_tokens: int = 60
    box_code: str = "box5"
    one_objective: bool = True
    fragment_share: float = 0.5  # of a caption's tokens
    denoising_share: float = 0.3
    caption_weight: float = 1.0
    fragment_weight: float = 1.0
    denoising_weight: float = 1.0
    feature_generation_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            not (self.global_region and self.feature_generation_weight),
            "a global_region gives the features away, so feature_generation_weight must be 0",
        )


PRESETS = sizes(XgptPreset(), objective_odds="caption:9")


class TwoWayLayer(Layer):
    """Given its `own` tokens too, it decodes: the one attention reads those, and then the context."""

    def forward(
        self, states: Tensor, context: Context, keep: np.ndarray | None = None, own: Context | None = None
    ) -> Tensor:
        if own:
            mixed = own.attend(self.attention, self.around_attention.enter(states))
            states = self.around_attention.leave(states, self.attention.out(mixed))
        return super().forward(states, context, keep)


class SharedDecoder(Decoder):
    """It has no weights but the encoder's."""

    encoder: Stack

    def __init__(self, shape: Shape, encoder: Stack) -> None:
        super().__init__(shape, 0)
        del self.final_norm
        vars(self).update(encoder=encoder, final_norm=encoder.final_norm)  # not parts, or saved twice

    def read(self, states: Tensor, own: Context, memory: Context) -> Tensor:
        for layer in self.encoder.layers:
            states = self.run(layer, states, memory, None, own)
        return self.final_norm(states)


class Xgpt(EncoderDecoder, RegionBert):
    preset: XgptPreset

    def __init__(
        self, preset: XgptPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        shape = self.text_design.shape(preset.width, preset.heads, preset.dropout)
        self.stack = Stack(shape, 0)
        self.stack.layers.extend(TwoWayLayer(shape) for _ in range(preset.layers))
        self.decoder = SharedDecoder(shape, self.stack)
        if preset.feature_generation_weight:
            self.feature_head = Linear(preset.width, data.widths["features"])

    def encode_regions(self, visual: Visual) -> Stream:
        return self.region_embedder(*self.regions(visual), self.segment(1))

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        text = batch.text.select(batch.places)
        if name == "fragment":
            masked, fragments = self.fragments(batch)
            return next_tokens(self.own_writer.after(masked), images, fragments)
        if name == "denoising":
            corrupted = self.infilled(batch, self.choose_run(batch, self.preset.denoising_share))
            return next_tokens(self.own_writer.after(corrupted), images, text)
        if name == "feature_generation":
            features = visual["features"].values
            return regression(self.generate_features(text, images), features, len(features), "squared")
        return super().generative_loss(name, batch, visual, images)

    def choose_run(self, batch: Batch, share: float) -> np.ndarray:
        """Of the global batch's tokens, one unbroken run of words in each text."""
        layout = batch.text.layout
        words = layout.lengths - 2
        counts = np.ceil(share * words).astype(np.int64)
        firsts = 1 + batch.draws.below(words - counts + 1, "run", np.arange(len(layout)))
        steps = layout.positions - firsts[layout.owners]
        return (steps >= 0) & (steps < counts[layout.owners])

    def fragments(self, batch: Batch) -> tuple[Stream, Stream]:
        """Each text with a mask on every token of a run; and that run, between a start and an end token."""
        text, chosen = batch.text, self.choose_run(batch, self.preset.fragment_share)
        masked = text.values.masked_fill(on_device_of(text.values, chosen), self.tokenizer.mask_id)
        is_framing = np.isin(np.arange(len(chosen)), [text.layout.firsts, text.layout.lasts])
        return text.with_values(masked).select(batch.places), text.only(chosen | is_framing).select(
            batch.places
        )

    def generate_features(self, text: Stream, images: Stream) -> Tensor:
        """Each region's features, from the text and the regions before it."""
        words = self.text_embedder(text)
        starts = one_each(self.segment(1).expand(len(images.layout), -1).to(images.values.dtype))
        earlier = join(starts, preceding(images))
        return self.feature_head(self.decoder(earlier, words.with_values(self.stack(words))))


SYSTEM = Xgpt
