"""Which samples show the same picture."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.media.perceptual import COLOUR_BYTES, have_like_colours, near_pairs

MOST_VARIANTS = 100  # of one hash that are compared with, so that a common hash does not cost its square


@dataclass(frozen=True)
class Likeness:
    """Samples are alike if they have the same node, or two nodes that are a pair."""

    nodes: np.ndarray  # [samples]; one without a hash has a node of its own
    pairs: np.ndarray  # [pairs, 2]
    colours: np.ndarray | None = None  # [samples, COLOUR_BYTES]

    @classmethod
    def of_contents(cls, sha256: pa.ChunkedArray) -> Self:
        nodes = pc.dictionary_encode(sha256.cast(pa.large_string()).combine_chunks()).indices
        return cls(_numbered(nodes.fill_null(-1).to_numpy().astype(np.int64)), np.empty((0, 2), np.int64))

    @classmethod
    def of_looks(cls, hashes: pa.ChunkedArray, colours: pa.ChunkedArray, distance: int) -> Self:
        nodes = np.full(len(hashes), -1)
        distinct, nodes[hashes.is_valid().to_numpy()] = np.unique(
            hashes.drop_null().to_numpy(), return_inverse=True
        )
        data = colours.fill_null(bytes(COLOUR_BYTES)).combine_chunks().buffers()[1]
        grids = np.frombuffer(data, np.uint8, len(nodes) * COLOUR_BYTES).reshape(-1, COLOUR_BYTES)
        return cls(_numbered(nodes), near_pairs(distinct, distance), grids)

    def matches(self, among: np.ndarray) -> np.ndarray:
        """For each sample, the number of one of those marked in `among` that it is like, or -1."""
        own = np.full(len(self.nodes), -1)
        own[self.nodes[among]] = np.flatnonzero(among)
        found = own.copy()
        for here, there in (self.pairs.T, self.pairs.T[::-1]):
            leads = (own[here] < 0) & (own[there] >= 0)
            found[here[leads]] = own[there[leads]]
        return found[self.nodes]

    def repeats(self, among: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """For each of those marked, an earlier one of its group that it is like and that is no repeat, or -1.

        Likeness is not passed along a chain, so every sample that is dropped is like one that is kept.
        Colours must agree here, where a doubt costs a picture, but not in `matches`, where it may be a leak.
        """
        neighbours = defaultdict(list)
        for one, other in self.pairs.tolist():
            neighbours[one].append(other)
            neighbours[other].append(one)
        is_shared = np.bincount(self.nodes[among], minlength=len(self.nodes)) > 1
        is_shared[self.pairs.ravel()] = True
        numbers = np.flatnonzero(among & is_shared[self.nodes])
        found = np.full(len(self.nodes), -1)
        kept: dict[tuple[int, int], list[int]] = {}
        for number, node, group in np.stack([numbers, self.nodes[numbers], groups[numbers]], 1).tolist():
            earlier = [
                one for near in (node, *neighbours.get(node, ())) for one in kept.get((near, group), ())
            ]
            if earlier and self.colours is not None:
                earlier = list(
                    compress(earlier, have_like_colours(self.colours[number], self.colours[earlier]))
                )
            if earlier:
                found[number] = min(earlier)
            elif len(variants := kept.setdefault((node, group), [])) < MOST_VARIANTS:
                variants.append(number)
        return found


def _numbered(nodes: np.ndarray) -> np.ndarray:
    missing = nodes < 0
    nodes[missing] = nodes.max(initial=-1) + 1 + np.arange(missing.sum())
    return nodes
