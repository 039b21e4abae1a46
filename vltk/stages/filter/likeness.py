"""Which samples show the same picture."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.media.perceptual import near_pairs


@dataclass(frozen=True)
class Likeness:
    """Samples are alike if they have the same node, or two nodes that are a pair."""

    nodes: np.ndarray  # [samples]; one without a hash has a node of its own
    pairs: np.ndarray  # [pairs, 2]

    @classmethod
    def of_contents(cls, sha256: pa.ChunkedArray) -> Self:
        nodes = pc.dictionary_encode(sha256.cast(pa.large_string()).combine_chunks()).indices
        return cls(_numbered(nodes.fill_null(-1).to_numpy().astype(np.int64)), np.empty((0, 2), np.int64))

    @classmethod
    def of_looks(cls, hashes: pa.ChunkedArray, distance: int) -> Self:
        nodes = np.full(len(hashes), -1)
        distinct, nodes[hashes.is_valid().to_numpy()] = np.unique(
            hashes.drop_null().to_numpy(), return_inverse=True
        )
        return cls(_numbered(nodes), near_pairs(distinct, distance))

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
        """
        neighbours = defaultdict(list)
        for one, other in self.pairs.tolist():
            neighbours[one].append(other)
            neighbours[other].append(one)
        is_shared = np.bincount(self.nodes[among], minlength=len(self.nodes)) > 1
        is_shared[self.pairs.ravel()] = True
        numbers = np.flatnonzero(among & is_shared[self.nodes])
        found = np.full(len(self.nodes), -1)
        kept: dict[tuple[int, int], int] = {}
        for number, node, group in np.stack([numbers, self.nodes[numbers], groups[numbers]], 1).tolist():
            earlier = [
                kept[key] for near in (node, *neighbours.get(node, ())) if (key := (near, group)) in kept
            ]
            if earlier:
                found[number] = min(earlier)
            else:
                kept[node, group] = number
        return found


def _numbered(nodes: np.ndarray) -> np.ndarray:
    missing = nodes < 0
    nodes[missing] = nodes.max(initial=-1) + 1 + np.arange(missing.sum())
    return nodes
