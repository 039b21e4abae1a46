"""CIDEr-D (Vedantam et al., 2015), on its own scale of 0 to 10."""

from collections.abc import Sequence

import numpy as np

from vltk.metrics.ngrams import HALF, ORDERS, Counts, References, Shared, lengths_of
from vltk.metrics.ptb import caption_words

SIGMA = 6.0


class Cider:
    """An n-gram weighs less the more of the images have it among their references."""

    def __init__(self, references: References) -> None:
        self.references = references
        image_of = np.repeat(np.arange(len(references.sizes)), references.sizes)
        self._weights = []
        for counts, keys in zip(references.orders, references.keys, strict=True):
            cells = np.sort(counts.grams << HALF | image_of[counts.sentences])
            distinct = cells[np.diff(cells, prepend=-1) != 0]
            frequencies = np.bincount(distinct >> HALF, minlength=len(keys) + 1)  # the last: any unknown one
            self._weights.append(np.log(len(references.sizes)) - np.log(frequencies.clip(1)))
        self._inverse_norms = [
            _inverse_norms(counts, weights[counts.grams], len(image_of))
            for counts, weights in zip(references.orders, self._weights, strict=True)
        ]

    def scores(self, shared: list[Shared], lengths: np.ndarray, images: np.ndarray) -> np.ndarray:
        bigrams, their_bigrams = (lengths - 1).clip(0), self.references.lengths
        total = np.zeros(len(images))
        for order, all_weights, theirs in zip(shared, self._weights, self._inverse_norms, strict=True):
            weights = all_weights.take(order.own.grams, mode="clip")
            own = _inverse_norms(order.own, weights, len(images))
            hit = np.flatnonzero(order.counts)
            entries, references, counts = order.entries[hit], order.references[hit], order.counts[hit]
            candidates = order.own.sentences[entries]
            products = np.minimum(order.own.counts[entries], counts) * counts * weights[entries] ** 2
            gaps = bigrams[candidates] - (their_bigrams[references] - 1)
            products *= theirs[references] * np.exp(-(gaps**2) / (2 * SIGMA**2))
            total += own * np.bincount(candidates, products, len(images))
        return 10 * total / ORDERS / self.references.sizes[images]


class CiderReward:
    """For self-critical training: the frequencies are those of all the references, whatever the batch."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        self._cider = Cider(References([list(map(caption_words, group)) for group in references]))

    def __call__(self, captions: Sequence[str], images: Sequence[int] | np.ndarray) -> np.ndarray:
        """`images` are positions in the references, and may repeat."""
        words, positions = list(map(caption_words, captions)), np.asarray(images, np.int64)
        return self._cider.scores(
            self._cider.references.compare(words, positions), lengths_of(words), positions
        )


def _inverse_norms(counts: Counts, weights: np.ndarray, sentences: int) -> np.ndarray:
    norms = np.sqrt(np.bincount(counts.sentences, (counts.counts * weights) ** 2, sentences))
    return 1 / np.where(norms > 0, norms, 1)
