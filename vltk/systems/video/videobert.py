"""VideoBERT (Sun et al., 2019): a video is a sentence of cluster ids, in one softmax with the words."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.nn.heads import Transform, WordHead
from vltk.nn.layers import Shape
from vltk.nn.packing import linear
from vltk.objectives.losses import Loss, classification
from vltk.systems.designs import OWN, Design, TextDesign
from vltk.systems.fusion_corruption import Corrupted
from vltk.systems.fusion_presets import QUICK_MATCHING
from vltk.systems.system import DataShape
from vltk.systems.video.one_stack import OneStack, OneStackPreset
from vltk.systems.video.presets import SMALL_VIDEO, TINY_VIDEO


@dataclass(frozen=True)
class VideoBertPreset(OneStackPreset):
    width: int = 1024
    heads: int = 16
    layers: int = 24
    max_frames: int = 64
    longest_step: int = 5  # a training video keeps every nth frame, with n drawn up to this
    batch_size: int = 128
    learning_rate: float = 1e-5
    mlm_weight: float = 1.0
    matching_weight: float = 1.0
    frame_code_weight: float = 1.0


PRESETS = {
    "tiny": VideoBertPreset(**TINY_VIDEO | QUICK_MATCHING, layers=3, longest_step=1, frame_code_weight=0.2),
    "small": VideoBertPreset(**SMALL_VIDEO | QUICK_MATCHING, layers=6, longest_step=2, frame_code_weight=0.2),
    "base": VideoBertPreset(),
}


class WordsAndCodes(WordHead):
    """The logits of the words, and after them those that `code_logits` gives."""

    def __init__(self, shape: Shape, text: TextDesign, code_logits: Callable[[Tensor], Tensor]) -> None:
        super().__init__(shape, text.vocabulary, text.tied)
        self.code_logits = code_logits

    def forward(self, states: Tensor, words: nn.Embedding) -> Tensor:
        hidden = self.transform(states)
        logits = linear(hidden, (self.decoder or words).weight, self.bias.to(hidden.dtype))
        return torch.cat([logits, self.code_logits(hidden)], 1)


class VideoBert(OneStack):
    """A code's entry in the vocabulary is its fixed centroid, projected to the encoder's width."""

    preset: VideoBertPreset
    centroids: Tensor

    def __init__(
        self, preset: VideoBertPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        preset.require(data.codes > 0, "videobert reads codes, from `vltk extract --features codes`")
        super().__init__(preset, tokenizer, data, design)
        self.register_buffer("centroids", torch.zeros(data.codes, self.feature_width))
        self.code_bias = nn.Parameter(torch.zeros(data.codes))
        self.word_head = WordsAndCodes(self.shape, self.text_design, self.code_logits)

    @property
    def feature_streams(self) -> list[str]:
        return ["codes.features" if "codes.features" in self.data.widths else "features"]

    def build_region_heads(self, shape: Shape, widths: dict[str, int]) -> tuple[nn.Module, nn.ModuleDict]:
        """Codes go through the word head."""
        heads = super().build_region_heads(shape, widths)[1]
        if "frame_code" in heads:
            heads["frame_code"] = nn.Identity()
        return Transform(shape) if widths.keys() - {"frame_code"} else nn.Identity(), heads

    def fit_videos(self, sample: Visual, code_vectors: Tensor | None) -> None:
        super().fit_videos(sample, code_vectors)
        assert code_vectors is not None
        self.centroids.copy_(self.standardise(code_vectors, torch.float32))

    def code_logits(self, hidden: Tensor) -> Tensor:
        wanted = hidden @ self.frame_embedder.features.weight * self.frame_embedder.scale
        return linear(wanted, self.centroids.to(wanted.dtype), self.code_bias.to(wanted.dtype))

    def thinned(self, batch: Batch, frames: Visual) -> Visual:
        layout = frames["features"].layout
        steps = 1 + batch.draws.below(self.preset.longest_step, "frame step", batch.places)
        is_kept = layout.positions % steps[layout.owners] == 0
        return super().thinned(batch, {name: stream.only(is_kept) for name, stream in frames.items()})

    def region_loss(self, name: str, hidden: Tensor, sources: np.ndarray, corrupted: Corrupted) -> Loss:
        if name != "frame_code":
            return super().region_loss(name, hidden, sources, corrupted)
        codes = take(corrupted.visual["codes"].values, sources) + self.text_design.vocabulary
        return classification(self.word_head(hidden, self.text_embedder.words), codes)


SYSTEM = VideoBert
