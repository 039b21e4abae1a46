"""Zero-shot retrieval between held-out captions and images."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch

from vltk.batches.examples import Examples
from vltk.batches.loader import HELD_OUT_SEED, Loader
from vltk.batches.streams import Stream
from vltk.errors import VltkError
from vltk.metrics.retrieval import CUTOFFS, chance_recalls, folds, ranks
from vltk.systems.system import System

IMAGES_AT_ONCE = 50
PAIRS_AT_ONCE = 400  # few enough for a small model's activations to stay in a CPU's cache
TEXTS_AT_ONCE = 512
PREDICTIONS_SCHEMA = pa.schema(
    {
        "direction": pa.string(),
        "fold": pa.int32(),
        "query": pa.string(),  # a caption's id or an image's key
        "rank": pa.int32(),  # of the best right answer, from 1
        "top": pa.list_(pa.string()),
    }
)


class Retrieval:
    """The captions of a loader, with their images dealt into galleries in a fixed random order."""

    def __init__(self, loader: Loader, gallery: int | None) -> None:
        self._loader, self._captions = loader, loader.examples.captions()
        _, firsts, numbers = np.unique(self._captions["image"], return_index=True, return_inverse=True)
        order = firsts.argsort()[np.random.default_rng(HELD_OUT_SEED).permutation(len(firsts))]
        self._samples = self._captions["sample"][firsts[order]]  # [images]
        self._owners = order.argsort()[numbers]  # [captions], as places in `_samples`
        self.images, self.captions = len(firsts), len(self._captions)
        self.gallery = min(gallery or self.images, self.images)
        self.folds = folds(self.images, self.gallery)
        self.pairs = sum(len(self._captions_of(images)) * len(images) for images, _ in self.folds)

    @torch.no_grad()
    def run(
        self, model: System, on_progress: Callable[[int], None]
    ) -> tuple[dict[str, tuple[float, float]], pa.Table]:
        """Each recall (0 to 100) with its chance level, and a row per query."""
        rows, chances = [], defaultdict(list)
        keys = self._loader.source.samples.columns["key"].take(self._samples).to_numpy()
        for fold, (gallery, queried) in enumerate(self.folds):
            numbers = self._captions_of(gallery)
            captions, owners = self._captions.take(numbers), self._owners[numbers]
            scores = self._scores(model, captions, self._samples[gallery], on_progress)
            right = owners[:, None] == np.array(gallery)
            directions = {
                "t2i": (scores, right, owners >= queried.start, captions["id"], keys[gallery]),
                "i2t": (scores.T, right.T, np.array(gallery) >= queried.start, keys[gallery], captions["id"]),
            }
            for direction, (matrix, truth, asked, queries, items) in directions.items():
                matrix, truth = matrix[asked], truth[asked]
                chances[direction].append(chance_recalls(truth))
                tops = items[np.argsort(-matrix, axis=1, kind="stable")[:, : max(CUTOFFS)]].tolist()
                rows += [
                    {"direction": direction, "fold": fold, "query": query, "rank": rank, "top": top}
                    for query, rank, top in zip(
                        queries[asked], ranks(matrix, truth).tolist(), tops, strict=True
                    )
                ]
        found = {}
        for direction, parts in chances.items():
            placed = np.array([row["rank"] for row in rows if row["direction"] == direction])
            for cutoff, chance in zip(CUTOFFS, np.concatenate(parts).mean(0), strict=True):
                found[f"{direction}_r{cutoff}"] = 100 * float((placed <= cutoff).mean()), 100 * float(chance)
        found["rsum"] = sum(score for score, _ in found.values()), sum(chance for _, chance in found.values())
        return found, pa.Table.from_pylist(rows, PREDICTIONS_SCHEMA)

    def _captions_of(self, images: range) -> np.ndarray:
        return np.flatnonzero((self._owners >= images.start) & (self._owners < images.stop))

    def _scores(
        self, model: System, captions: Examples, samples: np.ndarray, on_progress: Callable[[int], None]
    ) -> np.ndarray:
        """[captions, images]. Each text and each image goes through its own encoder once."""
        images = [
            model.encode_images(self._loader.visual(samples[part]))
            for part in _parts(len(samples), IMAGES_AT_ONCE)
        ]
        scores = np.empty((len(captions), len(samples)), np.float32)
        for rows, texts in self._encoded_texts(model, captions):
            scores[rows] = torch.cat([model.similarity(texts, part) for part in images], 1).cpu().numpy()
            on_progress(len(rows) * len(samples))
        if not np.isfinite(scores).all():
            raise VltkError(
                "The model gives scores that are not finite: try --precision fp32, or train it again."
            )
        return scores

    def _encoded_texts(self, model: System, captions: Examples) -> Iterator[tuple[np.ndarray, Stream]]:
        """A few captions at a time, of like length, so that attention hardly pads."""
        text = self._loader.text(captions)
        by_length = text.layout.lengths.argsort(kind="stable")
        at_once = PAIRS_AT_ONCE // IMAGES_AT_ONCE if model.fuses else TEXTS_AT_ONCE
        for block in _parts(len(captions), TEXTS_AT_ONCE):
            encoded = model.encode_text(text.select(by_length[block]))
            for part in _parts(len(block), at_once):
                yield by_length[block[part]], encoded.select(part)


def _parts(count: int, size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(size, count, size))
