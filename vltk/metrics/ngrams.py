"""The n-grams that candidates share with their references, counted once for BLEU and CIDEr-D."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

ORDERS = 4
HALF = 32  # two numbers are packed in one, which sorts by the first and then by the second
LOW = (1 << HALF) - 1

Words = Sequence[str]


@dataclass(frozen=True)
class Counts:
    """How often each n-gram of one order is in each sentence, where it is at all."""

    cells: np.ndarray  # sentence and n-gram, packed and sorted
    counts: np.ndarray

    @property
    def sentences(self) -> np.ndarray:
        return self.cells >> HALF

    @property
    def grams(self) -> np.ndarray:
        return self.cells & LOW


@dataclass(frozen=True)
class Shared:
    """For one order: each n-gram of each candidate, beside each of that candidate's references."""

    own: Counts  # the candidates'
    starts: np.ndarray  # [own]: where each one's entries begin in the arrays below
    entries: np.ndarray  # positions in `own`
    references: np.ndarray  # sentence numbers
    counts: np.ndarray  # in those sentences


class References:
    """Several tokenised sentences for each image, indexed to be compared with any candidates."""

    def __init__(self, sentences_by_image: Sequence[Sequence[Words]]) -> None:
        sentences = list(chain.from_iterable(sentences_by_image))
        self.sizes = np.array([len(group) for group in sentences_by_image])
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.lengths = lengths_of(sentences)
        self._words = {word: at for at, word in enumerate(dict.fromkeys(chain.from_iterable(sentences)))}
        self.keys: list[np.ndarray] = []  # of each order's n-grams, whose numbers are their places here
        self.orders = self._count(sentences)

    def of_images(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each of `images` starts, and for each of their sentences: which it belongs to, its number."""
        sizes = self.sizes[images]
        starts, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(images)), sizes)
        return starts, owners, np.arange(len(owners)) + (self.firsts[images] - starts)[owners]

    def compare(self, candidates: Sequence[Words], images: np.ndarray) -> list[Shared]:
        shared = []
        for own, theirs in zip(self._count(candidates), self.orders, strict=True):
            starts, entries, references = self.of_images(images[own.sentences])
            places, found = _find(theirs.cells, references << HALF | own.grams[entries])
            counts = np.zeros(len(places), np.int64)
            counts[found] = theirs.counts[places[found]]
            shared.append(Shared(own, starts, entries, references, counts))
        return shared

    def _count(self, sentences: Sequence[Words]) -> list[Counts]:
        """The first call numbers the references' n-grams. Later ones number the unknown after those."""
        lengths, flat = lengths_of(sentences), list(chain.from_iterable(sentences))
        new = {word: at for at, word in enumerate(set(flat).difference(self._words), len(self._words))}
        known = self._words
        numbers = (
            (known[word] if word in known else new[word] for word in flat) if new else map(known.get, flat)
        )
        words = np.fromiter(numbers, np.int64, len(flat))
        owners = np.repeat(np.arange(len(sentences)), lengths)
        ends = np.cumsum(lengths)[owners]
        starts, grams, orders = np.arange(len(words)), np.zeros(len(words), np.int64), []
        for order in range(ORDERS):
            fits = starts + order < ends[starts]
            starts = starts[fits]
            keys, grams = np.unique(grams[fits] << HALF | words[starts + order], return_inverse=True)
            if order == len(self.keys):
                self.keys.append(keys)
            else:
                places, found = _find(self.keys[order], keys)
                grams = np.where(found, places, len(self.keys[order]) + np.arange(len(keys)))[grams]
            cells, counts = np.unique(owners[starts] << HALF | grams, return_counts=True)
            orders.append(Counts(cells, counts.astype(np.int32)))
        return orders


def lengths_of(sentences: Sequence[Words]) -> np.ndarray:
    return np.fromiter(map(len, sentences), np.int64, len(sentences))


def _find(ordered: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = ordered.searchsorted(wanted).clip(max=len(ordered) - 1)
    return places, ordered[places] == wanted if len(ordered) else np.zeros(len(wanted), bool)
