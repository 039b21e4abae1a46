"""Reading artifacts' samples in any order, by their byte offsets."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from vltk.store.artifact import Artifact
from vltk.store.members import ends_early, is_gone, open_tar, place_columns, read_range
from vltk.store.parquet import concat
from vltk.store.paths import is_remote
from vltk.store.remote.stretches import Stretches
from vltk.store.shards import BORROWED, MEMBERS, survey_loans

MEDIA = "media"  # as an extension, it is the image or the video, whichever a dataset holds


class Samples:
    """The stored samples of datasets or of features, numbered in the order of artifacts, shards and keys."""

    def __init__(
        self, artifacts: Artifact | Sequence[Artifact], extensions: Sequence[str], columns: Sequence[str] = ()
    ) -> None:
        self.extensions = list(extensions)
        self._tars: list[Path] = []
        parts, tars, starts, sizes = [], [], [], []
        for artifact in [artifacts] if isinstance(artifacts, Artifact) else artifacts:
            places = [place_columns(MEMBERS[artifact.media] if one == MEDIA else one) for one in extensions]
            wanted = ["key", BORROWED, *columns, *(name for pair in places for name in pair)]
            survey_loans(artifact.shards)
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
        self._is_far = np.array([is_remote(tar) for tar in self._tars])  # [tars]
        self.is_remote = bool(self._is_far.any())
        self._stretches: dict[int, Stretches] = {}  # by process: a forked one needs its own

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stretches": {}}

    def __len__(self) -> int:
        return len(self._tar)

    def place_of(self, number: int) -> tuple[Path, int, int]:
        """The tar, offset and size of a sample's first member, which may be too large to read at once."""
        return self._tars[self._tar[number]], int(self._starts[number, 0]), int(self._sizes[number, 0])

    def read(self, numbers: np.ndarray) -> list[dict[str, bytes]]:
        """Each sample's members by extension."""
        members: list[dict[str, bytes]] = [{} for _ in numbers]
        starts, sizes = self._starts[numbers].tolist(), self._sizes[numbers].tolist()
        for at, first, data in self._from_stores(numbers):
            for extension, start, size in zip(self.extensions, starts[at], sizes[at], strict=True):
                members[at][extension] = bytes(data[start - first : start - first + size])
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
        views = [target.data.cast("B") for target in targets]
        orders = starts.argsort(1).tolist()
        skipped = np.empty(int(np.ptp(starts, axis=1).max()), np.uint8).data
        for at, first, data in self._from_stores(numbers):
            for view, (start, length, place) in zip(views, places[at], strict=True):
                view[place : place + length] = data[start - first : start - first + length]
        for at, tar in self._in_disk_order(numbers):
            first = reached = places[at][orders[at][0]][0]
            pieces: list[memoryview] = []
            for member in orders[at]:
                start, length, place = places[at][member]
                pieces += skipped[: start - reached], views[member][place : place + length]
                reached = start + length
            if os.preadv(tar.fileno(), pieces, first) < reached - first:
                raise ends_early(tar.name)

    def read_rows(
        self, numbers: np.ndarray, extension: str, target: np.ndarray, rows: np.ndarray, from_end: np.ndarray
    ) -> None:
        """Fill `target` with `rows` rows of each sample's member, which begin `from_end` rows before its end.

        Nothing else is read, however long the member is.
        """
        member, view = self.extensions.index(extension), target.data.cast("B")
        starts = self._starts[numbers, member] + self._sizes[numbers, member] - from_end * target.strides[0]
        sizes = rows * target.strides[0]
        ends = sizes.cumsum()
        for at, _, data in self._from_stores(numbers, (starts, starts + sizes)):
            view[ends[at] - sizes[at] : ends[at]] = data
        for at, tar in self._in_disk_order(numbers):
            view[ends[at] - sizes[at] : ends[at]] = read_range(tar, int(starts[at]), int(sizes[at]))

    def _from_stores(
        self, numbers: np.ndarray, bounds: tuple[np.ndarray, np.ndarray] | None = None
    ) -> Iterable[tuple[int, int, memoryview]]:
        """Each place in `numbers` whose sample is on a store, with where that starts, and its bytes.

        `bounds` are the starts and ends in the tars, if less than whole samples is wanted.
        """
        if not self.is_remote:
            return ()
        places = np.flatnonzero(self._is_far[self._tar[numbers]])
        chosen, starts = numbers[places], self._starts[numbers]
        bounds = bounds or (starts.min(1), (starts + self._sizes[numbers]).max(1))
        firsts, sizes = bounds[0][places], (bounds[1] - bounds[0])[places]
        urls = [str(self._tars[tar]) for tar in self._tar[chosen]]
        stretches = self._stretches.get(os.getpid()) or self._stretches.setdefault(os.getpid(), Stretches())
        try:
            found = stretches.read(list(zip(urls, firsts.tolist(), sizes.tolist(), strict=True)))
        except EOFError as error:
            raise ends_early(str(error)) from None
        except FileNotFoundError as error:
            raise is_gone(error.filename) from None
        return zip(places.tolist(), firsts.tolist(), found, strict=True)

    def _in_disk_order(self, numbers: np.ndarray) -> Iterator[tuple[int, BinaryIO]]:
        """Each place in `numbers` whose sample is on a disk, with its tar, which is opened once."""
        order = numbers.argsort()
        if self.is_remote:
            order = order[~self._is_far[self._tar[numbers[order]]]]
        tars = self._tar[numbers[order]]
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(tars)) + 1)):
            with open_tar(self._tars[self._tar[numbers[places[0]]]]) as tar:
                yield from ((at, tar) for at in places.tolist())
