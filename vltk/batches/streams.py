"""Sequences of unequal length, held flat with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# Span ids. Every token sees its sequence's open tokens; a causal token is seen only from its position on.
# An unseen token, such as a mask that asks for the next word, is seen by itself alone.
OPEN, CAUSAL, UNSEEN = 0, 1, 2
# The one mark that outlives `join`, by which attention is traced to words and regions. 0 is neither.
ORIGIN = "origin"


def send(values: Tensor, device: torch.device) -> Tensor:
    """An ordinary copy to a GPU would first wait for all the work that is queued there."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def on_device_of(reference: Tensor, array: np.ndarray) -> Tensor:
    return send(torch.from_numpy(array), reference.device)


def take(values: Tensor, rows: np.ndarray) -> Tensor:
    """`values[rows]`, with a gradient that is the same on every run."""
    return values.index_select(0, on_device_of(values, rows))


class Layout:
    """Which token belongs to which sequence. It stays on the host, so reading it never waits for a GPU.

    `marks` are named notes on each token, which follow it through `select`: a word's `segment`, or the region
    that it `mentions` (-1 for none), or whether a region is `masked`.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        spans: np.ndarray | None = None,
        marks: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.marks = marks or {}  # each [tokens, ...]
        self.lengths = np.asarray(lengths, np.int64)  # [sequences]
        self.offsets = np.concatenate([[0], self.lengths.cumsum()])  # [sequences + 1]
        self.spans = np.full(self.offsets[-1], OPEN) if spans is None else spans  # [tokens]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def firsts(self) -> np.ndarray:
        return self.offsets[:-1]

    @property
    def lasts(self) -> np.ndarray:
        return self.offsets[1:] - 1

    @cached_property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.lengths)  # [tokens]

    @cached_property
    def positions(self) -> np.ndarray:
        return np.arange(self.offsets[-1]) - self.offsets[self.owners]  # [tokens]

    @property
    def places(self) -> np.ndarray:
        """The positions to embed. In decoding, the few tokens of a step stand for later ones of a text."""
        return self.marks.get("place", self.positions)

    def padded_rows(self, length: int = 0) -> np.ndarray:
        """[sequences, `length` or the longest]: each sequence's rows, and then its last one repeated."""
        return np.minimum(self.firsts[:, None] + np.arange(length or self.lengths.max()), self.lasts[:, None])

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """An array with a row for each token, as a view for each sequence."""
        return np.split(rows, self.offsets[1:-1])

    def heads(self, counts: np.ndarray) -> np.ndarray:
        """The rows of each sequence's first `counts` tokens."""
        return np.flatnonzero(self.positions < counts[self.owners])

    def tails(self, counts: np.ndarray) -> np.ndarray:
        """The rows of each sequence's last `counts` tokens."""
        return np.flatnonzero(self.positions >= (self.lengths - counts)[self.owners])

    def select(self, sequences: np.ndarray) -> tuple["Layout", np.ndarray]:
        """The layout of `sequences`, which may repeat, and where each of its tokens is in this one."""
        layout = Layout(self.lengths[sequences])
        rows = self.offsets[sequences][layout.owners] + layout.positions
        layout.spans, layout.marks = self.spans[rows], {name: one[rows] for name, one in self.marks.items()}
        return layout, rows


@dataclass(frozen=True)
class Stream:
    values: Tensor  # [tokens, ...]
    layout: Layout
    # If `select` repeated rows: the rows before it did, and which of them each token is.
    copies_of: tuple[Tensor, np.ndarray] | None = None

    @classmethod
    def pack(cls, sequences: Sequence[np.ndarray]) -> "Stream":
        return cls(torch.from_numpy(np.concatenate(sequences)), Layout([len(one) for one in sequences]))

    def unpack(self) -> list[np.ndarray]:
        return self.layout.split(self.values.cpu().numpy())

    def with_values(self, values: Tensor) -> "Stream":
        return Stream(values, self.layout)

    def plus(self, vector: Tensor) -> "Stream":
        return self.with_values(self.values + vector.to(self.values.dtype))

    def with_spans(self, spans: np.ndarray) -> "Stream":
        return Stream(self.values, Layout(self.layout.lengths, spans, self.layout.marks))

    def with_marks(self, **marks: np.ndarray) -> "Stream":
        return Stream(
            self.values, Layout(self.layout.lengths, self.layout.spans, {**self.layout.marks, **marks})
        )

    def to(self, device: torch.device) -> "Stream":
        return self.with_values(send(self.values, device))

    def select(self, sequences: np.ndarray) -> "Stream":
        if np.array_equal(sequences, np.arange(len(self.layout))):
            return self
        layout, rows = self.layout.select(sequences)
        return Stream(
            take(self.values, rows), layout, (self.values, rows) if len(rows) > len(self.values) else None
        )

    def only(self, is_kept: np.ndarray) -> "Stream":
        """Without the other tokens. A sequence may be left empty."""
        whole, rows = self.layout, np.flatnonzero(is_kept)
        marks = {name: one[rows] for name, one in whole.marks.items()}
        layout = Layout(np.bincount(whole.owners[rows], minlength=len(whole)), whole.spans[rows], marks)
        return Stream(take(self.values, rows), layout)

    def mean(self) -> Tensor:
        """[sequences, width], in full precision."""
        zeros = self.values.new_zeros(len(self.layout), self.values.shape[1], dtype=torch.float32)
        sums = zeros.index_add(0, on_device_of(zeros, self.layout.owners), self.values.float())
        return sums / on_device_of(sums, self.layout.lengths)[:, None]


def padded(stream: Stream, length: int = 0) -> Tensor:
    """[sequences, `length` or the longest, width]. A sequence is filled up with its last row."""
    layout = stream.layout
    rows = layout.padded_rows(length)
    return take(stream.values, rows.ravel()).unflatten(0, rows.shape)


def filled(stream: Stream, fill: float, length: int = 0) -> Tensor:
    """As `padded`, but filled up with `fill`."""
    layout, values = stream.layout, stream.values
    table = values.new_full((len(layout), length or layout.lengths.max(), *values.shape[1:]), fill)
    return table.index_put(
        tuple(on_device_of(values, at) for at in (layout.owners, layout.positions)), values
    )


def is_padding(layout: Layout, like: Tensor) -> Tensor:
    """[sequences, longest]."""
    return on_device_of(like, np.arange(layout.lengths.max()) >= layout.lengths[:, None])


def one_each(vectors: Tensor) -> Stream:
    return Stream(vectors, Layout(np.ones(len(vectors))))


def join(*streams: Stream) -> Stream:
    """Sequence i of the result is sequence i of each stream in turn."""
    order = np.concatenate([stream.layout.owners for stream in streams]).argsort(kind="stable")
    spans = np.concatenate([stream.layout.spans for stream in streams])[order]
    layout = Layout(sum(stream.layout.lengths for stream in streams), spans, origins_of(streams, order))
    return Stream(take(torch.cat([stream.values for stream in streams]), order), layout)


def origins_of(streams: Sequence[Stream], rows: np.ndarray) -> dict[str, np.ndarray]:
    """The mark ORIGIN, if any stream has it, for these rows of them all in turn. A later row has none."""
    if not any(ORIGIN in stream.layout.marks for stream in streams):
        return {}
    each = [one.layout.marks.get(ORIGIN, np.zeros(one.layout.offsets[-1], np.int64)) for one in streams]
    return {ORIGIN: np.concatenate([*each, np.zeros(1, np.int64)]).take(rows, mode="clip")}


def end_to_end(*streams: Stream) -> Stream:
    """The sequences of one stream after those of another, with the marks that they all have."""
    layouts = [stream.layout for stream in streams]
    names = [name for name in layouts[0].marks if all(name in one.marks for one in layouts)]
    layout = Layout(
        np.concatenate([one.lengths for one in layouts]),
        np.concatenate([one.spans for one in layouts]),
        {name: np.concatenate([one.marks[name] for one in layouts]) for name in names},
    )
    return Stream(torch.cat([stream.values for stream in streams]), layout)
