"""Retrieval's protocol: a split's images dealt into galleries, and each query ranked within its own."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.examples import HELD_OUT_SEED, Examples
from vltk.errors import VltkError
from vltk.metrics.recalls import DEPTH, DIRECTIONS, as_table
from vltk.metrics.retrieval import CUTOFFS, TIE_RULE, Ranking, chance_recalls, folds, rank_in_blocks, reranked
from vltk.nn.packing import fixed_weights
from vltk.tasks.ranker import Progress, Ranker


@dataclass(frozen=True)
class Shortlist:
    size: int
    ranker: Ranker  # whose vectors choose it


@dataclass(frozen=True)
class Side:
    """A gallery's captions, or its images."""

    ids: pa.Array
    pictures: np.ndarray  # equal for a caption and its image
    asking: np.ndarray  # the places of those that are queries, and not only distractors


class Galleries:
    """`size` images each, or all in one. The deal is a fixed shuffle, or else follows the dataset's order."""

    def __init__(self, captions: Examples, column: str, size: int | None, shuffled: bool = True) -> None:
        self._captions, self._column = captions, column
        _, firsts, numbers = np.unique(captions["image"], return_index=True, return_inverse=True)
        order = firsts.argsort()
        if shuffled:
            order = order[np.random.default_rng(HELD_OUT_SEED).permutation(len(firsts))]
        self._samples = captions["sample"][firsts[order]]  # [images]
        self._owners = order.argsort()[numbers]  # [captions], as places in `_samples`
        self._firsts = firsts[order]  # [images], the first caption of each
        self.size = min(size or len(firsts), len(firsts))
        self.folds = folds(len(firsts), self.size)

    def pairs(self, shortlist: int = 0) -> int:
        """How many scores decide the ranks."""
        counts = [len(self._captions_of(gallery)) for gallery, _ in self.folds]
        if not shortlist:
            return sum(counts) * self.size
        return sum(
            len(self._captions_of(queried)) * min(shortlist, self.size) + len(queried) * min(shortlist, count)
            for (_, queried), count in zip(self.folds, counts, strict=True)
        )

    @fixed_weights()
    def rank(
        self, ranker: Ranker, on_progress: Progress, shortlist: Shortlist | None = None
    ) -> tuple[pa.Table, dict[str, Any]]:
        """A row for each query, and the protocol."""
        tables, chances, tied = [], defaultdict(list), 0
        keys = ranker.keys.take(self._samples).combine_chunks()
        if "media" in self._captions.table.column_names:  # which stays put if a baseline shuffles the samples
            keys = pc.list_element(self._captions.table["media"].take(self._firsts), 0).combine_chunks()
        for fold, (gallery, queried) in enumerate(self.folds):
            numbers, pictures = self._captions_of(gallery), np.array(gallery)
            captions, owners = self._captions.take(numbers).table, self._owners[numbers]
            sides = {
                "caption": Side(
                    captions["id"].combine_chunks(), owners, np.flatnonzero(owners >= queried.start)
                ),
                "image": Side(keys.take(pictures), pictures, np.flatnonzero(pictures >= queried.start)),
            }
            texts, samples = captions[self._column].to_pylist(), self._samples[pictures]
            if shortlist:
                rankings = _through_shortlist(ranker, shortlist, texts, samples, sides, on_progress)
            elif ranker.system.has_vectors and not ranker.system.fuses:
                rankings = _by_vectors(ranker, texts, samples, sides, DEPTH, on_progress)
            else:
                matrix = ranker.matrix(texts, samples, on_progress)
                rankings = _ranked({"t2i": matrix.__getitem__, "i2t": matrix.T.__getitem__}, sides, DEPTH)
            for direction, ranking in rankings.items():
                queries, items = (sides[kind] for kind in DIRECTIONS[direction])
                tables.append(as_table(direction, fold, queries.ids.take(queries.asking), items.ids, ranking))
                counts = np.bincount(items.pictures - gallery.start)
                right = counts[queries.pictures[queries.asking] - gallery.start]
                chances[direction].append(chance_recalls(right, len(items.ids)))
                tied += int(ranking.tied.sum())
        chance = {
            f"{direction}_r{cutoff}": 100 * float(value)
            for direction, parts in chances.items()
            for cutoff, value in zip(CUTOFFS, np.concatenate(parts).mean(0), strict=True)
        }
        chance["rsum"] = sum(chance.values())
        return pa.concat_tables(tables), {
            "images": len(self._samples),
            "captions": len(self._captions),
            "gallery": self.size,
            "folds": len(self.folds),
            "ranked_by": "fine-tuned logit" if ranker.head else ranker.system.ranks_by,
            "ties": TIE_RULE,
            "tied_queries": tied,
            "chance": {name: round(value, 2) for name, value in chance.items()},
        }

    def _captions_of(self, images: range) -> np.ndarray:
        return np.flatnonzero((self._owners >= images.start) & (self._owners < images.stop))


def _ranked(
    scores: dict[str, Callable[[np.ndarray], np.ndarray]], sides: dict[str, Side], depth: int
) -> dict[str, Ranking]:
    """`scores` give, for each direction, the rows of some of its queries."""

    def one_way(direction: str) -> Ranking:
        queries, items = (sides[kind] for kind in DIRECTIONS[direction])
        asking = queries.asking
        return rank_in_blocks(
            lambda block: scores[direction](asking[block]), queries.pictures[asking], items.pictures, depth
        )

    return {direction: one_way(direction) for direction in DIRECTIONS}


def _by_vectors(
    ranker: Ranker,
    texts: list[str],
    samples: np.ndarray,
    sides: dict[str, Side],
    depth: int,
    on_progress: Progress | None = None,
) -> dict[str, Ranking]:
    """Each direction makes its own products, a few whole rows at a time, so that no matrix is held."""
    captions, images = ranker.text_vectors(texts), ranker.image_vectors(samples)

    def products(queries: torch.Tensor, items: torch.Tensor) -> Callable[[np.ndarray], np.ndarray]:
        def of(rows: np.ndarray) -> np.ndarray:
            if on_progress:
                on_progress(len(rows) * len(items) // len(DIRECTIONS))
            return (queries[torch.from_numpy(rows)] @ items.T).cpu().numpy()

        return of

    return _ranked({"t2i": products(captions, images), "i2t": products(images, captions)}, sides, depth)


def _through_shortlist(
    ranker: Ranker,
    shortlist: Shortlist,
    texts: list[str],
    samples: np.ndarray,
    sides: dict[str, Side],
    on_progress: Progress,
) -> dict[str, Ranking]:
    its_samples = pc.index_in(ranker.keys.take(samples), shortlist.ranker.keys)
    if its_samples.null_count:
        raise VltkError("Some of these images gave the shortlist's model no features: choose another model.")
    first = _by_vectors(shortlist.ranker, texts, its_samples.to_numpy(), sides, max(shortlist.size, DEPTH))
    listed = {direction: ranking.tops[:, : shortlist.size] for direction, ranking in first.items()}
    chosen = [  # each [queries, shortlist, 2]: a caption and an image
        np.stack(np.broadcast_arrays(sides["caption"].asking[:, None], listed["t2i"]), -1),
        np.stack(np.broadcast_arrays(listed["i2t"], sides["image"].asking[:, None]), -1),
    ]
    scores = ranker.pairs(texts, samples, np.concatenate([one.reshape(-1, 2) for one in chosen]), on_progress)
    rankings = {}
    for direction, pairs, own in zip(DIRECTIONS, chosen, np.split(scores, [listed["t2i"].size]), strict=True):
        right = sides["caption"].pictures[pairs[..., 0]] == sides["image"].pictures[pairs[..., 1]]
        rankings[direction] = reranked(first[direction], own.reshape(right.shape), right)
    return rankings
