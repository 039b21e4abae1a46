"""Reading artifacts' samples in any order, by their byte offsets."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from vltk.errors import VltkError
from vltk.store.artifact import Artifact
from vltk.store.shards import BORROWED, concat, open_tar, place_columns, read_range


class Samples:
    """The stored samples of datasets or of features, numbered in the order of artifacts, shards and keys."""

    def __init__(
        self, artifacts: Artifact | Sequence[Artifact], extensions: Sequence[str], columns: Sequence[str] = ()
    ) -> None:
        self.extensions = list(extensions)
        places = [place_columns(extension) for extension in extensions]
        wanted = ["key", BORROWED, *columns, *(name for pair in places for name in pair)]
        self._tars: list[Path] = []
        parts, tars, starts, sizes = [], [], [], []
        for artifact in [artifacts] if isinstance(artifacts, Artifact) else artifacts:
            for shard in artifact.shards:
                if not (part := artifact.stored_in(shard, wanted)):
                    continue
                shard.require_loans()
                names = part[BORROWED].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
                tars.append(len(self._tars) + names.indices.to_numpy())
                self._tars += map(shard.tar_of, names.dictionary.to_pylist())
                starts.append(np.stack([part[offset].to_numpy() for offset, _ in places], 1))
                sizes.append(np.stack([part[size].to_numpy() for _, size in places], 1))
                parts.append(part.select(["key", *columns]))
        self.columns = concat(parts)
        self._tar = np.concatenate(tars)  # [samples]
        self._starts, self._sizes = np.concatenate(starts), np.concatenate(sizes)  # [samples, members]

    def __len__(self) -> int:
        return len(self._tar)

    def read(self, numbers: np.ndarray) -> list[dict[str, bytes]]:
        """Each sample's members by extension."""
        members: list[dict[str, bytes]] = [{} for _ in numbers]
        starts, sizes = self._starts[numbers].tolist(), self._sizes[numbers].tolist()
        for at, tar in self._in_disk_order(numbers):
            for extension, start, size in zip(self.extensions, starts[at], sizes[at], strict=True):
                members[at][extension] = read_range(tar, start, size)
        return members

    def read_into(self, numbers: np.ndarray, targets: Sequence[np.ndarray], rows: np.ndarray) -> None:
        """Fill each extension's [sum of `rows`, width] array with the rows that end the samples' members.

        A sample is one read that goes straight to its place in the batch, with no header parsed.
        """
        lengths = rows[:, None] * [target.strides[0] for target in targets]  # [samples, members], in bytes
        starts = self._starts[numbers] + self._sizes[numbers] - lengths
        places = np.stack([starts, lengths, lengths.cumsum(0) - lengths], -1).tolist()
        views = [memoryview(target).cast("B") for target in targets]
        orders = starts.argsort(1).tolist()
        skipped = memoryview(np.empty(int(np.ptp(starts, axis=1).max()), np.uint8))
        for at, tar in self._in_disk_order(numbers):
            first = reached = places[at][orders[at][0]][0]
            pieces = []
            for member in orders[at]:
                start, length, place = places[at][member]
                pieces += skipped[: start - reached], views[member][place : place + length]
                reached = start + length
            if os.preadv(tar.fileno(), pieces, first) < reached - first:
                raise VltkError(f"{tar.name} ends early: delete it and run the command that made it again.")

    def _in_disk_order(self, numbers: np.ndarray) -> Iterator[tuple[int, BinaryIO]]:
        """Each place in `numbers`, with its sample's tar, which is opened once."""
        order = numbers.argsort()
        tars = self._tar[numbers[order]]
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(tars)) + 1)):
            with open_tar(self._tars[self._tar[numbers[places[0]]]]) as tar:
                yield from ((at, tar) for at in places.tolist())
