"""Hierarchical k-means, as VideoBERT quantises: a row's nearest branches lead to its code, a leaf."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vltk.features.interface import Arrays, BadSample, Extractor, Refined
from vltk.features.threads import map_on_cores

MOST_ITERATIONS = 25
ROWS_PER_CENTRE = 256  # a node is fitted to no more, since more would barely move its centres
BLOCK_ROWS = 4096  # converted to fp32 at a time


@dataclass(frozen=True)
class Tree:
    # Each [nodes, branches, width]; branch b of node n is the next level's n * branches + b.
    levels: list[Tensor]

    @classmethod
    def fitted(cls, rows: Tensor, branches: int, levels: int, seed: int, cores: int) -> Self:
        """Each node has a seed and a core of its own, so the number of cores changes nothing."""
        tree, nodes = cls([]), torch.zeros(len(rows), dtype=torch.long)
        for depth in range(levels):
            members = nodes.argsort(stable=True).split(nodes.bincount(minlength=branches**depth).tolist())
            tasks = (([seed, depth, node], numbers) for node, numbers in enumerate(members))
            splits = list(map_on_cores(partial(split_node, rows, branches), tasks, cores))
            level = torch.stack([centres for centres, _ in splits])
            for node, (numbers, (_, branch)) in enumerate(zip(members, splits, strict=True)):
                nodes[numbers] = node * branches + branch
                if not len(numbers):
                    level[node] = tree.levels[-1].flatten(0, 1)[node]
            tree.levels.append(level)
        return tree

    @classmethod
    def restored(cls, tensors: dict[str, np.ndarray]) -> Self:
        inner = [torch.tensor(tensors[f"level.{depth}"]) for depth in range(len(tensors) - 1)]
        leaves = torch.tensor(tensors["vectors"])
        return cls([*inner, leaves.unflatten(0, (-1, inner[0].shape[1] if inner else len(leaves)))])

    def tensors(self) -> dict[str, np.ndarray]:
        inner = {f"level.{depth}": level.numpy() for depth, level in enumerate(self.levels[:-1])}
        return inner | {"vectors": self.levels[-1].flatten(0, 1).numpy()}

    def codes(self, rows: Tensor) -> Tensor:
        nodes = torch.zeros(len(rows), dtype=torch.long)
        for level in self.levels:
            below = nodes * level.shape[1]
            for node in nodes.unique():
                below[nodes == node] += nearest(rows[nodes == node], level[node])
            nodes = below
        return nodes


def centres_of(rows: Tensor, count: int) -> Tensor:
    """[count, width]: the leaves of a tree of two levels, which is far quicker to fit than a flat one."""
    tree = Tree.fitted(rows, math.ceil(count**0.5), levels=2, seed=0, cores=torch.get_num_threads())
    return tree.levels[-1].flatten(0, 1)[:count]


def nearest(rows: Tensor, centres: Tensor) -> Tensor:
    """Of equal centres, the first."""
    origin = centres[0]  # distances lose digits to a large mean
    centres = centres - origin
    half_norms = centres.square().sum(1) / 2
    return torch.cat(
        [(half_norms - (block - origin) @ centres.T).argmin(1) for block in rows.split(BLOCK_ROWS)]
    )


def split_node(all_rows: Tensor, branches: int, task: tuple[list[int], Tensor]) -> tuple[Tensor, Tensor]:
    """The centres for the rows with these numbers, and each row's branch."""
    seed, numbers = task
    if not len(numbers):
        return torch.zeros(branches, all_rows.shape[1]), numbers
    rng = np.random.default_rng(seed)
    rows = all_rows[numbers[rng.permutation(len(numbers))[: ROWS_PER_CENTRE * branches]]].float()
    centres, owners = spread_centres(rows, branches, rng), None
    for _ in range(MOST_ITERATIONS):
        before, owners = owners, nearest(rows, centres)
        if before is not None and owners.equal(before):
            break
        counts = owners.bincount(minlength=len(centres))[:, None]
        centres = torch.where(
            counts > 0, torch.zeros_like(centres).index_add_(0, owners, rows) / counts, centres
        )
    # With fewer distinct rows than branches, the spare ones repeat the first and are never chosen.
    centres = torch.cat([centres, centres[:1].expand(branches - len(centres), -1)])
    return centres, torch.cat([nearest(all_rows[block], centres) for block in numbers.split(BLOCK_ROWS)])


def spread_centres(rows: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """k-means++: each is drawn in proportion to its squared distance from those before."""
    chosen, distances = [0], torch.full([len(rows)], torch.inf)
    while len(chosen) < count:
        from_last = torch.cdist(rows, rows[chosen[-1:]], compute_mode="donot_use_mm_for_euclid_dist")
        distances = distances.minimum(from_last[:, 0])
        if not distances.any():
            break
        weights = distances.double().square().numpy()
        chosen.append(int(rng.choice(len(rows), p=weights / weights.sum())))
    return rows[chosen]


class Quantised(Refined):
    def __init__(self, base: Extractor, tree: Tree) -> None:
        self.base, self.tree = base, tree

    def refine(self, arrays: Arrays) -> Arrays | BadSample:
        rows = torch.tensor(arrays["features"]).half()  # as they would be stored, and as the tree was fitted
        if not rows.isfinite().all():
            return BadSample("the model gave features that half precision cannot hold")
        return arrays | {"codes": self.tree.codes(rows)[:, None].numpy()}
