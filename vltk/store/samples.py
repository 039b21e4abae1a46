"""Reading an artifact's samples in any order, by their byte offsets."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from vltk.store.artifact import Artifact
from vltk.store.shards import BORROWED, concat, open_tar, place_columns, read_range


class Samples:
    """The stored samples of a dataset or of features, numbered in the order of their shards and keys."""

    def __init__(self, artifact: Artifact, extensions: Sequence[str], columns: Sequence[str] = ()) -> None:
        self.extensions = list(extensions)
        places = [place_columns(extension) for extension in extensions]
        wanted = ["key", BORROWED, *columns, *(name for pair in places for name in pair)]
        parts = [shard.stored(wanted) for shard in artifact.shards]
        index = concat(parts)
        self.columns = index.select(["key", *columns])
        self._tars: list[Path] = []
        numbers = []
        for shard, part in zip(artifact.shards, parts, strict=True):
            names = part[BORROWED].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
            numbers.append(len(self._tars) + names.indices.to_numpy())
            self._tars += map(shard.tar_of, names.dictionary.to_pylist())
        self._tar = np.concatenate(numbers)  # [samples]
        self._starts = np.stack([index[offset].to_numpy() for offset, _ in places], 1)  # [samples, members]
        self._stops = self._starts + np.stack([index[size].to_numpy() for _, size in places], 1)

    def __len__(self) -> int:
        return len(self._tar)

    def read(self, numbers: np.ndarray) -> list[dict[str, memoryview]]:
        """Each sample's members by extension. A sample is one read, and each tar is opened once."""
        members = dict(self._read_in_disk_order(np.unique(numbers).tolist()))
        return [members[number] for number in numbers.tolist()]

    def _read_in_disk_order(self, numbers: list[int]) -> Iterator[tuple[int, dict[str, memoryview]]]:
        for tar_number, group in groupby(numbers, self._tar.__getitem__):
            with open_tar(self._tars[tar_number]) as tar:
                for number in group:
                    starts, stops = self._starts[number].tolist(), self._stops[number].tolist()
                    base = min(starts)
                    data = memoryview(read_range(tar, base, max(stops) - base))
                    places = zip(self.extensions, starts, stops, strict=True)
                    yield number, {extension: data[a - base : b - base] for extension, a, b in places}
