"""A model's scores for many texts with many images. Each of them goes through its own encoder once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vltk.batches.streams import Stream, end_to_end
from vltk.batches.visuals import VisualSource
from vltk.errors import VltkError
from vltk.metrics.retrieval import blocks
from vltk.systems.system import System, every_pair

IMAGES_AT_ONCE, TEXTS_AT_ONCE = 50, 512
PAIRS_AT_ONCE = {"cpu": 625, "mps": 625, "cuda": 2500}
CACHED_WIDTHS = 80_000  # pairs times their width, up to which a CPU keeps the activations in its cache

Progress = Callable[[int], None]  # counts pairs


def no_progress(count: int) -> None:
    pass


def in_shares(on_progress: Progress, examples: int, pairs: int) -> Progress:
    """It is told of pairs, and tells of as large a share of the examples."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        before, done = done, done + count
        on_progress(examples * done // pairs - examples * before // pairs)

    return advance


@dataclass(frozen=True)
class Ranker:
    """Call it with no gradient. Equal texts are scored once, and so tie exactly."""

    system: System
    source: VisualSource | None  # None will do for texts alone
    tokens: Callable[[Sequence[str]], Stream]
    head: Callable[[Stream, Stream], Tensor] | None = None  # scores pairs, if the system itself does not

    @classmethod
    def of(cls, system: System, source: VisualSource) -> "Ranker":
        """For a system that reads text as it did in pretraining."""
        device, most = next(system.parameters()).device, system.preset.max_tokens
        return cls(system, source, lambda texts: system.tokenizer.encode(texts, most).to(device))

    @property
    def device(self) -> torch.device:
        return next(self.system.parameters()).device

    @property
    def keys(self) -> pa.ChunkedArray:
        """Of the stored samples."""
        assert self.source
        return self.source.samples.columns["key"]

    def text_vectors(self, texts: Sequence[str]) -> Tensor:
        distinct, places = _distinct(texts)
        parts = [(rows, self.system.text_vectors(encoded)) for rows, encoded in self._texts(distinct)]
        order = np.concatenate([rows for rows, _ in parts]).argsort()
        return finite(torch.cat([vectors for _, vectors in parts]))[torch.from_numpy(order[places])]

    def image_vectors(self, samples: np.ndarray) -> Tensor:
        return finite(torch.cat([self.system.image_vectors(images) for _, images in self._images(samples)]))

    def matrix(
        self, texts: Sequence[str], samples: np.ndarray, on_progress: Progress = no_progress
    ) -> np.ndarray:
        """[texts, samples]."""
        distinct, places = _distinct(texts)
        encoded, copies = self._texts(distinct), np.bincount(places)
        scores = np.empty((len(distinct), len(samples)), np.float32)
        # In square tiles, which share the most of the work that a text or an image needs only once.
        side = math.isqrt(self._pairs_at_once) if self.system.fuses else TEXTS_AT_ONCE
        text_tiles = [(rows[part], tile) for rows, block in encoded for part, tile in _tiles(block, side)]
        for block, images in self._images(samples):
            for (columns, image_tile), (rows, text_tile) in product(_tiles(images, side), text_tiles):
                found = finite(self._similarity(text_tile, image_tile))
                scores[rows[:, None], block.start + columns] = found.float().cpu().numpy()
                on_progress(int(copies[rows].sum()) * len(columns))
        return scores if len(distinct) == len(texts) else scores[places]

    def pairs(
        self,
        texts: Sequence[str],
        samples: np.ndarray,
        chosen: np.ndarray,
        on_progress: Progress = no_progress,
    ) -> np.ndarray:
        """The score of each of `chosen`, [pairs, 2]: a place in `texts`, and one in `samples`."""
        distinct, places = _distinct(texts)
        numbers, parts = zip(*self._texts(distinct), strict=True)
        encoded, places = end_to_end(*parts), np.concatenate(numbers).argsort()[places]
        codes, inverse, copies = np.unique(
            chosen[:, 1] * len(distinct) + places[chosen[:, 0]], return_inverse=True, return_counts=True
        )
        image_numbers, text_numbers = np.divmod(codes, len(distinct))
        scores, score = np.empty(len(codes), np.float32), self.head or self.system.pair_scores
        for columns, images in self._images(samples):
            own = np.arange(*image_numbers.searchsorted([columns.start, columns.stop]))
            own = own[text_numbers[own].argsort(kind="stable")]
            for part in (own[block] for block in blocks(len(own), self._pairs_at_once)):
                found = score(
                    encoded.select(text_numbers[part]), images.select(image_numbers[part] - columns.start)
                )
                scores[part] = finite(found).float().cpu().numpy()
                on_progress(int(copies[part].sum()))
        return scores[inverse]

    @property
    def _pairs_at_once(self) -> int:
        most = PAIRS_AT_ONCE[self.device.type]
        return min(most, CACHED_WIDTHS // self.system.preset.width) if self.device.type == "cpu" else most

    def _similarity(self, texts: Stream, images: Stream) -> Tensor:
        return every_pair(self.head, texts, images) if self.head else self.system.similarity(texts, images)

    def _texts(self, texts: list[str]) -> Iterator[tuple[np.ndarray, Stream]]:
        """In blocks of like length, so that attention hardly pads; each with its places in `texts`."""
        text = self.tokens(texts)
        by_length = text.layout.lengths.argsort(kind="stable")
        for block in blocks(len(texts), TEXTS_AT_ONCE):
            yield by_length[block], self.system.encode_text(text.select(by_length[block]))

    def _images(self, samples: np.ndarray) -> Iterator[tuple[slice, Stream]]:
        assert self.source
        for block in blocks(len(samples), IMAGES_AT_ONCE):
            yield block, self.system.encode_images(self.source.load(samples[block], self.device))


def finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        raise VltkError(
            "The model gives scores that are not finite: try --precision fp32, or train it again."
        )
    return scores


def _tiles(stream: Stream, size: int) -> Iterator[tuple[np.ndarray, Stream]]:
    count = len(stream.layout)
    return ((part, stream.select(part)) for part in np.array_split(np.arange(count), -(-count // size)))


def _distinct(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    numbers: dict[str, int] = {}
    places = np.array([numbers.setdefault(text, len(numbers)) for text in texts])
    return list(numbers), places
