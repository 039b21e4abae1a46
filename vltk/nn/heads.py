"""Heads. They are given only the states that have a target."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.nn.layers import LayerNorm, Linear, Shape, Vocabulary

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
        return F.linear(hidden, (self.decoder or words).weight, self.bias.to(hidden.dtype))


class MatchHead(nn.Module):
    """A tanh pooler on the first token, and a two-way classifier in which class 1 is a match."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.pooler = Linear(shape.width, shape.width)
        self.classifier = Linear(shape.width, 2)

    def pool(self, first_states: Tensor) -> Tensor:
        return self.pooler(first_states).tanh()

    def forward(self, pooled: Tensor) -> Tensor:
        # In fp32: bf16 has so few values near a confident logit that rankings would be full of ties.
        return F.linear(pooled.float(), self.classifier.weight.float(), self.classifier.bias.float())

    def log_odds(self, first_states: Tensor) -> Tensor:
        return self(self.pool(first_states)).diff()[:, 0]


class ContrastHead(nn.Module):
    """Cosines between projected texts and images, over a learned temperature."""

    def __init__(self, text_width: int, vision_width: int, width: int) -> None:
        super().__init__()
        self.text = Linear(text_width, width, bias=False)
        self.vision = Linear(vision_width, width, bias=False)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, texts: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors whose products are the logits."""
        scale = self.log_scale.exp().clamp(max=LARGEST_LOGIT_SCALE)
        return scale * F.normalize(self.text(texts).float()), F.normalize(self.vision(images).float())

    def logits(self, texts: Tensor, images: Tensor) -> Tensor:
        """[texts, images]."""
        texts, images = self(texts, images)
        return texts @ images.T
