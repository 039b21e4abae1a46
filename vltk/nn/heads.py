"""Heads. They are given only the states that have a target."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.nn.layers import LayerNorm, Linear, Shape, Vocabulary
from vltk.nn.packing import linear

LARGEST_LOGIT_SCALE = 100


class Transform(nn.Module):
    """Linear, GELU, norm: how most heads begin."""

    def __init__(self, shape: Shape, widening: int = 1) -> None:
        super().__init__()
        self.dense = Linear(shape.width, widening * shape.width)
        self.norm = LayerNorm(widening * shape.width, shape.eps)

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(F.gelu(self.dense(states)))


class WordHead(nn.Module):
    """Logits over the vocabulary, from a decoder that is, if `tied`, the word table itself."""

    def __init__(self, shape: Shape, vocabulary: int, tied: bool = True) -> None:
        super().__init__()
        self.transform = Transform(shape)
        self.decoder = None if tied else Vocabulary(vocabulary, shape.width)
        self.bias = nn.Parameter(torch.zeros(vocabulary))

    def forward(self, states: Tensor, words: nn.Embedding) -> Tensor:
        hidden = self.transform(states)
        return linear(hidden, (self.decoder or words).weight, self.bias.to(hidden.dtype))


class MatchHead(nn.Module):
    """A pooler on the first word, and perhaps the first region, and a classifier in which class 1 is a match.

    `tanh` projects the word. `twin` multiplies the two after projection and ReLU, and `both` concatenates
    them after projection and tanh. `first` has no weights, nor has `product` between equal widths.
    """

    def __init__(
        self,
        text_width: int,
        region_width: int,
        kind: str = "tanh",
        width: int = 0,
        classes: int = 2,
        classifies: bool = True,
    ) -> None:
        super().__init__()
        self.kind, self.reads_images = kind, kind in ("twin", "both", "product")
        projects = kind in ("tanh", "twin", "both")
        width = width if width and projects else text_width
        self.width = 2 * width if kind == "both" else width
        self.pooler = Linear(text_width, width) if projects else nn.Identity()
        projects_images = self.reads_images and (projects or region_width != width)
        self.image_pooler = Linear(region_width, width) if projects_images else nn.Identity()
        if projects or classifies:
            self.classifier = Linear(self.width, classes)

    def pool(self, words: Tensor, regions: Tensor | None = None) -> Tensor:
        words = self.pooler(words)
        if not self.reads_images:
            return words.tanh() if self.kind == "tanh" else words
        regions = self.image_pooler(regions)
        if self.kind == "both":
            return torch.cat([words, regions], 1).tanh()
        return words.relu() * regions.relu() if self.kind == "twin" else words * regions

    def forward(self, pooled: Tensor) -> Tensor:
        # In fp32: bf16 has so few values near a confident logit that rankings would be full of ties.
        return F.linear(pooled.float(), self.classifier.weight.float(), self.classifier.bias.float())

    def log_odds(self, pooled: Tensor) -> Tensor:
        logits = self(pooled)
        return logits[:, 1] - torch.cat([logits[:, :1], logits[:, 2:]], 1).logsumexp(1)


class Projections(nn.Module):
    """Cosines, over a temperature, between what `text` and `vision` make of each side: vectors of `width`."""

    largest_scale = math.inf

    def __init__(
        self, text: nn.Module, vision: nn.Module, width: int, temperature: float = 0.07, learned: bool = True
    ) -> None:
        super().__init__()
        self.text, self.vision, self.width = text, vision, width
        log_scale = torch.tensor(math.log(1 / temperature))
        if learned:
            self.log_scale = nn.Parameter(log_scale)
        else:
            self.register_buffer("log_scale", log_scale, persistent=False)

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp().clamp(max=self.largest_scale)

    @property
    def input_widths(self) -> list[int]:
        linears = ([one for one in side.modules() if isinstance(one, Linear)] for side in self.children())
        return [found[0].in_features if found else self.width for found in linears]

    def text_vectors(self, texts: Tensor) -> Tensor:
        return self.scale * F.normalize(self.text(texts).float())

    def image_vectors(self, images: Tensor) -> Tensor:
        return F.normalize(self.vision(images).float())


class ContrastHead(Projections):
    """CLIP's."""

    largest_scale = LARGEST_LOGIT_SCALE

    def __init__(self, text_width: int, vision_width: int, width: int) -> None:
        super().__init__(
            Linear(text_width, width, bias=False), Linear(vision_width, width, bias=False), width
        )
