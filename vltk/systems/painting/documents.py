"""The order in which a stack reads words, codes and marks. It is worked out on the host."""

import math
from dataclasses import dataclass

import numpy as np

from vltk.batches.draws import Draws
from vltk.batches.streams import Layout

Document = np.ndarray  # rows of `Parts`

MOST_SPANS = 16
POISSON_CUMULATIVE = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(MOST_SPANS)])


@dataclass(frozen=True)
class Parts:
    """Numbers all the words of a batch, then all its codes, then one of each of the system's marks."""

    text: Layout
    pictures: Layout

    @property
    def first_code(self) -> int:
        return int(self.text.offsets[-1])

    @property
    def first_mark(self) -> int:
        return self.first_code + int(self.pictures.offsets[-1])

    def words(self, number: int) -> Document:
        return np.arange(*self.text.offsets[number : number + 2])

    def codes(self, number: int) -> Document:
        return self.first_code + np.arange(*self.pictures.offsets[number : number + 2])

    def marks(self, *numbers: int) -> Document:
        return self.first_mark + np.array(numbers, np.int64)

    def are_codes(self, rows: Document) -> np.ndarray:
        return (rows >= self.first_code) & (rows < self.first_mark)


def draw_spans(length: int, draws: Draws, place: int) -> np.ndarray:
    """[spans, 2] starts and stops, which do not touch. Their number is Poisson(1), kept from 1 to 16."""
    count = max(int(POISSON_CUMULATIVE.searchsorted(draws.uniform("spans", place)[0])), 1)
    ends = draws.uniform("span ends", place, np.arange(length + 1)).argsort()
    return np.sort(ends[: 2 * min(count, len(ends) // 2)]).reshape(-1, 2)


def move_spans(document: Document, spans: np.ndarray, sentinels: Document) -> Document:
    """Each span leaves its sentinel behind, and follows that sentinel again at the end."""
    pieces = np.split(document, spans.ravel())
    body, tail = [pieces[0]], []
    for sentinel, span, after in zip(sentinels[:, None], pieces[1::2], pieces[2::2], strict=False):
        body += [sentinel, after]
        tail += [sentinel, span]
    return np.concatenate(body + tail)
