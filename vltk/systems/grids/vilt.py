"""ViLT (Kim et al., 2021): words and raw patches in one transformer, with no visual backbone."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.features.preprocessing import Preprocessing
from vltk.nn.embedders import PatchEmbedder
from vltk.nn.encoders import Stack
from vltk.systems.designs import HALF, OWN, Design, EncoderDesign, TextDesign, VisionDesign
from vltk.systems.fusion_presets import FusionPreset
from vltk.systems.grids.whole_images import fit_whole
from vltk.systems.joint import OneStream
from vltk.systems.presets import SMALL, TINY, PixelPreset, Socket, off, same_names
from vltk.systems.system import DataShape

OWN_VISION = VisionDesign(norm="pre", eps=1e-6, preprocessing=Preprocessing(384, None, HALF, HALF))


@dataclass(frozen=True)
class ViltPreset(FusionPreset, PixelPreset):
    layers: int = 12
    image_size: int = 384
    max_tokens: int = 40
    beta2: float = 0.98
    word_share: float = 0.15
    word_unit: str = off("word")
    separate_passes: bool = off(True)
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


class Vilt(OneStream):
    preset: ViltPreset
    masked_stream = "patches"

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
        self.build_heads(shape, text)

    @property
    def decoded_size(self) -> int:
        return self.preset.image_size

    def fit_image(self, pixels: np.ndarray) -> np.ndarray:
        return fit_whole(
            pixels, self.preset.image_size, self.vision_design.size_step or self.preset.patch_size
        )

    def encode_text(self, text: Stream) -> Stream:
        return self.text_embedder(text).plus(self.modalities.weight[0])

    def look(self, visual: Visual) -> Visual:
        return visual

    def encode_regions(self, visual: Visual) -> Stream:
        return self.patch_embedder(visual).plus(self.modalities.weight[1])


SYSTEM = Vilt
