"""ViLT (Kim et al., 2021): words and raw patches in one transformer, with no visual backbone."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, join
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual, resize
from vltk.features.preprocessing import Preprocessing
from vltk.nn.embedders import PatchEmbedder
from vltk.nn.encoders import Stack
from vltk.nn.heads import MatchHead, WordHead
from vltk.objectives.losses import Loss, classification
from vltk.objectives.masking import choose_words, mask_words
from vltk.objectives.pairs import swap_half, true_and_false
from vltk.systems.designs import OWN, Design, EncoderDesign, TextDesign, VisionDesign
from vltk.systems.presets import SMALL, TINY, PixelPreset, Socket, same_names
from vltk.systems.system import DataShape, System

LONGEST_OVER_SHORTEST = 1333 / 800
HALF = (0.5, 0.5, 0.5)
OWN_VISION = VisionDesign(norm="pre", eps=1e-6, preprocessing=Preprocessing(384, None, HALF, HALF))


@dataclass(frozen=True)
class ViltPreset(PixelPreset):
    layers: int = 12
    image_size: int = 384
    max_tokens: int = 40
    beta2: float = 0.98
    word_share: float = 0.15
    mlm_weight: float = 1.0
    matching_weight: float = 1.0

    @property
    def sockets(self) -> dict[str, Socket]:
        """The stack is the vision tower's if there is one, as in the paper, or else the text tower's."""
        sizes = same_names("width", "heads", "layers")
        text = Socket({"embedder": "text_embedder"}, same_names("width", "tokenizer"))
        if not self.vision_tower:
            text = Socket({**text.parts, **same_names("stack", "word_head")}, {**text.settings, **sizes})
        parts = {"embedder": "patch_embedder", "stack": "stack"}
        return {
            "text_tower": text,
            "vision_tower": Socket(parts, sizes | same_names("image_size", "patch_size")),
        }


PRESETS = {
    "tiny": ViltPreset(**TINY, layers=3, image_size=64, patch_size=16),
    "small": ViltPreset(**SMALL, layers=6, image_size=128, patch_size=16),
    "base": ViltPreset(),
}


class Vilt(System):
    preset: ViltPreset

    def __init__(
        self, preset: ViltPreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.stack_design: EncoderDesign = design.vision or design.text or OWN_VISION
        self.vision_design = vision = design.vision or OWN_VISION
        self.text_design = text = design.text or TextDesign(
            eps=vision.eps, vocabulary=tokenizer.size, positions=preset.max_tokens
        )
        sizes, pixels = (preset.width, preset.heads, preset.dropout), vision.preprocessing
        shape = self.stack_design.shape(*sizes)
        self.text_embedder = text.embedder(text.shape(*sizes))
        self.patch_embedder = PatchEmbedder(
            preset.width, preset.patch_size, vision.grid or preset.grid, pixels.mean, pixels.std
        )
        self.modalities = nn.Embedding(2, preset.width)
        self.stack = Stack(shape, preset.layers)
        self.word_head = WordHead(shape, text.vocabulary, text.tied)
        self.match_head = MatchHead(shape)
        self.ranks_by = "matching logit" if preset.matching_weight else None

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Two passes: masked words on true pairs, then matching with nothing masked."""
        images, losses = self.encode_images(batch.visual), {}
        if self.wants(batch, "mlm"):
            chosen = choose_words(batch, self.tokenizer, self.preset.word_share, whole_words=True)
            words = mask_words(batch, self.tokenizer, chosen)
            text = self.encode_text(words.stream.select(batch.places))
            rows, targets = words.targets(batch.places)
            states = self.fuse(text, images, rows)
            losses["mlm"] = classification(self.word_head(states, self.text_embedder.words), targets)
        if self.wants(batch, "matching"):
            pairs = swap_half(batch) if self.training else true_and_false(batch)
            text = self.encode_text(batch.text.select(pairs.texts))
            pooled = self.match_head.pool(self.fuse(text, images.select(pairs.images), text.layout.firsts))
            losses["matching"] = classification(self.match_head(pooled), pairs.matched)
        return losses

    @property
    def decoded_size(self) -> int:
        return self.preset.image_size

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        """The short side at `image_size`, less if the image is very long, and both sides in whole patches."""
        sides, size = np.array(pixels.shape[:2]), self.preset.image_size
        step = self.vision_design.size_step or self.preset.patch_size
        scale = min(size / sides.min(), int(LONGEST_OVER_SHORTEST * size) / sides.max())
        height, width = np.maximum((sides * scale + 0.5).astype(int) // step, 1) * step
        return resize(pixels, width, height)

    def encode_text(self, text: Stream) -> Stream:
        return self._mark(self.text_embedder(text), modality=0)

    def encode_images(self, visual: Visual) -> Stream:
        return self._mark(self.patch_embedder(visual), modality=1)

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        return self.match_head.log_odds(self.fuse(texts, images, texts.layout.firsts))

    def _mark(self, stream: Stream, modality: int) -> Stream:
        return stream.with_values(stream.values + self.modalities.weight[modality].to(stream.values.dtype))

    def fuse(self, text: Stream, images: Stream, text_rows: np.ndarray) -> Tensor:
        """The final states of some tokens of `text`."""
        joined = join(text, images)
        return self.stack(joined, keep=text_rows + images.layout.firsts[text.layout.owners[text_rows]])


SYSTEM = Vilt
