"""What a pretrained model decides about a system, beyond the sizes that are settings.

It is saved with the model, which is therefore rebuilt with no access to the one that it came from.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from vltk.features.preprocessing import Preprocessing
from vltk.nn.embedders import TextEmbedder
from vltk.nn.layers import Shape

POSITIONS = 512  # of a text, in BERT
HALF = (0.5, 0.5, 0.5)  # as the mean and the deviation of pixels, it puts them between -1 and 1


@dataclass(frozen=True, kw_only=True)
class EncoderDesign:
    """See `Shape`."""

    norm: Literal["post", "pre"] = "post"
    eps: float = 1e-12
    activation: str = "gelu"
    widened: int | None = None
    scaled: bool = False
    library: dict[str, Any] | None = None  # how transformers or timm builds it, if a `Stack` cannot

    def shape(self, width: int, heads: int, dropout: float) -> Shape:
        return Shape(width, heads, dropout, self.norm, self.eps, self.activation, self.widened, self.scaled)


@dataclass(frozen=True, kw_only=True)
class TextDesign(EncoderDesign):
    vocabulary: int
    positions: int
    segments: int = 2  # with none, the embeddings are not normalised either
    pooling: Literal["first", "mean", "last"] = "first"  # `last` goes with causal attention
    tied: bool = True  # whether the word head's decoder is the word table
    has_word_head: bool = False  # whether the tower brought one
    pad_id: int | None = None  # which fills a text to all its positions, if the weights were trained so

    def embedder(self, shape: Shape, pin_first_rows: bool = False) -> TextEmbedder:
        plain = not self.segments
        return TextEmbedder(shape, self.vocabulary, self.positions, self.segments, plain, pin_first_rows)


@dataclass(frozen=True, kw_only=True)
class VisionDesign(EncoderDesign):
    preprocessing: Preprocessing
    patch_bias: bool = True
    first_norm: bool = False  # between the embeddings and the stack
    grid: int | None = None  # of the learned positions, if it is not that of the patches
    size_step: int | None = None  # an image that keeps its proportions is rounded to this, if not to patches


@dataclass(frozen=True)
class Design:
    """Whatever is None is as the system's paper has it."""

    text: TextDesign | None = None
    vision: VisionDesign | None = None
    embedding_width: int | None = None  # of a dual encoder's shared space
    crops_first: bool = False  # format 1 cut out the central square before resizing, as no processor can

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        text, vision = fields["text"], fields["vision"]
        if vision:
            stated = vision["preprocessing"].items()
            pixels: dict[str, Any] = {name: tuple(one) if type(one) is list else one for name, one in stated}
            vision = VisionDesign(**vision | {"preprocessing": Preprocessing(**pixels)})
        return replace(cls(**fields), text=text and TextDesign(**text), vision=vision)


OWN = Design()
