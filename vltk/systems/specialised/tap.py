"""TAP (Yang et al., 2021): a question, tags, objects, and OCR words as text and as regions, in one stack.

Captions come with no OCR, so it pretrains on them with its tags alone. The task `scene-text` adds the rest.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Stream, join, on_device_of, take
from vltk.nn.layers import Dropout, Linear, Shape
from vltk.systems.one_stream.base import sizes
from vltk.systems.one_stream.oscar import Oscar, OscarPreset
from vltk.systems.specialised.laptop import EVERY_WORD

ALPHABET = string.ascii_lowercase + string.digits
LETTERS, LEVELS = 64, (1, 2, 3, 4, 5)  # other characters share the rows that the alphabet leaves


@dataclass(frozen=True)
class TapPreset(OscarPreset):
    batch_size: int = 128
    clip_norm: float = 0.25
    box_code: str = "box4"
    predict_mismatched: bool = False
    tag_swap_share: float = 0.5


def letter_pyramid(word: str) -> np.ndarray:
    """Which characters are in the word, in each of its halves, in each of its thirds, and so on (PHOC)."""
    rows = [
        ALPHABET.index(one) if one in ALPHABET else -1 - ord(one) % (LETTERS - len(ALPHABET)) for one in word
    ]
    pyramid = np.zeros((sum(LEVELS), LETTERS), np.float32)
    centres = (np.arange(len(word)) + 0.5) / max(len(word), 1)
    for first, level in zip(np.cumsum([0, *LEVELS]), LEVELS, strict=False):
        pyramid[first + (level * centres).astype(int), rows] = 1
    return pyramid.ravel()


class OcrEmbedder(nn.Module):
    """An OCR word as a region: its letters, its meaning and its look, and its box."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        inputs = sum(LEVELS) * LETTERS + 2 * shape.width
        self.content = nn.Sequential(Linear(inputs, shape.width), shape.layer_norm())
        self.place = nn.Sequential(Linear(4, shape.width), shape.layer_norm())
        self.dropout = Dropout(shape.dropout)

    def forward(self, words: Sequence[str], meanings: Tensor, looks: Tensor, boxes: np.ndarray) -> Tensor:
        letters = np.array(list(map(letter_pyramid, words)), np.float32).reshape(-1, sum(LEVELS) * LETTERS)
        parts = on_device_of(looks, letters), meanings, looks
        content = torch.cat([4 * F.normalize(part.float()) for part in parts], 1)
        return self.dropout(self.content(content) + self.place(on_device_of(looks, boxes)))


class Tap(Oscar):
    preset: TapPreset

    @property
    def merge(self) -> Literal["sum", "normed"]:
        return "sum" if self.preset.region_norm else "normed"

    def read(self, texts: Stream, images: Stream, *others: Stream) -> list[Stream]:
        """The final states of the encoded texts, of the encoded images, and of the `others` after them."""
        parts = [both := self.embed(texts, images), *others]
        order = np.concatenate([part.layout.owners for part in parts]).argsort(kind="stable")
        states, *rest = torch.split(self.stack(join(*parts), order.argsort()), [len(p.values) for p in parts])
        words = take(states, both.layout.tails(texts.layout.lengths))
        regions = take(states, both.layout.heads(images.layout.lengths))
        return list(map(Stream.with_values, (texts, images, *others), (words, regions, *rest)))


PRESETS = sizes(TapPreset(), **EVERY_WORD)
SYSTEM = Tap
