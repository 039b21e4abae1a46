"""M6 (Lin et al., 2021): one stack over an image, corrupted text and a causal target, or only some."""

from dataclasses import dataclass

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.experts import SparseStack
from vltk.objectives.likelihood import next_tokens
from vltk.objectives.losses import Loss
from vltk.systems.designs import OWN, Design
from vltk.systems.generative.base import Generative, GenerativePreset, emptied
from vltk.systems.one_stream.base import BertPreset, RegionBert, sizes
from vltk.systems.system import DataShape


@dataclass(frozen=True)
class M6Preset(GenerativePreset, BertPreset):
    width: int = 1024
    heads: int = 16
    layers: int = 24
    tokenizer: str = "google-bert/bert-base-chinese"
    max_tokens: int = 64
    box_code: str = "none"
    word_unit: str = "span"
    experts: int = 0  # feed-forward networks in each layer; 0 is the one dense network
    active_experts: int = 1  # for each token
    imageless_share: float = 0.5  # of the examples, which are shown without their image
    denoising_share: float = 0.5  # and, by another draw, with their text corrupted
    prefix_lm_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.max_tokens <= 256, "a text stands twice, so max_tokens must be at most 256")
        self.require(self.experts != 1, "experts must be 0 or at least 2")
        self.require(self.active_experts <= max(self.experts, 1), "active_experts must be at most experts")
        self.require(not (self.experts and self.text_tower), "a text_tower has no experts")


PRESETS = sizes(M6Preset(), imageless_share=0.1, denoising_share=0.15)


class M6(Generative, RegionBert):
    preset: M6Preset
    captioning_losses = ("caption", "prefix_lm")

    def __init__(self, preset: M6Preset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN) -> None:
        super().__init__(preset, tokenizer, data, design)
        if preset.experts:
            shape = self.text_design.shape(preset.width, preset.heads, preset.dropout)
            self.stack = SparseStack(shape, preset.layers, preset.experts, preset.active_experts)

    def encode_regions(self, visual: Visual) -> Stream:
        """Patches are numbered as words are."""
        table, layout = self.text_embedder.positions.weight, self.regions(visual)[0].layout
        positions = take(table, layout.positions.clip(max=len(table) - 1))
        return self.region_embedder(*self.regions(visual), positions + self.segment(1))

    def prefix(self, batch: Batch, images: Stream) -> tuple[Stream, Stream]:
        """What each example is shown of its image and of its text. The four ways are the four tasks."""
        preset, draws = self.preset, batch.draws
        is_imageless = draws.uniform("imageless", batch.places) < preset.imageless_share
        is_denoised = draws.uniform("denoised", batch.places) < preset.denoising_share
        corrupted = self.infilled(batch, self.choose_words(batch))
        return (
            emptied(images, is_imageless | (batch.modality == "texts")),
            emptied(corrupted, ~is_denoised, but_first=True),
        )

    def generative_loss(self, name: str, batch: Batch, visual: Visual, images: Stream) -> Loss:
        if name != "prefix_lm":
            return super().generative_loss(name, batch, visual, images)
        images, prompts = self.prefix(batch, images)
        return next_tokens(self.own_writer.after(prompts), images, batch.text.select(batch.places))


SYSTEM = M6
