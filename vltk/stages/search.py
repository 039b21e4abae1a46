"""The search stage: the images whose stored vectors are nearest to a text's, or to a photo's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F

from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError, VltkError
from vltk.features import EMBEDDING
from vltk.features.shard import samples_in
from vltk.metrics.retrieval import best_columns
from vltk.stages.evaluate.retrieval import USUAL_SHORTLIST
from vltk.stages.in_use import ModelInUse, listed, require_texts
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import stored_input
from vltk.stages.raw_media import Photo, RawMedia
from vltk.store.arrays import read_rows
from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import MANIFEST
from vltk.store.paths import locate

SHOWN = {"id": "source_id", "path": "url", "caption": "caption", "key": "key"}  # a result's, from the index

Result = dict[str, Any]


def search(
    embeddings: PathLike,
    *,
    text: str | Sequence[str] = (),
    image: PathLike | Sequence[PathLike] = (),
    top: int = 10,
    rerank: PathLike | None = None,
    shortlist: int | None = None,
    model: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> list[Result]:
    """The `top` images for each text and then for each photo, best first.

    The keywords are the options of `vltk search`. A result has `query`, `rank`, `score`, and the image's
    `id`, `path`, `caption` and `key`.
    """
    texts, photos = require_texts(text), [Photo.read(path) for path in listed(image)]
    _check(texts, photos, top, rerank, shortlist)
    stored = _open_embeddings(embeddings)
    dataset = dataset_of(stored)
    hardware: dict[str, Any] = {"workers": workers, "device": device, "precision": precision}
    encoder = ModelInUse.open(model or _model_of(stored), **hardware)
    if encoder.trained.fingerprint != stored.manifest.details["weights"]:
        raise UsageError(
            f"{encoder.trained.path} is not the model that made these vectors: name that one with --model, "
            "or extract them again."
        )
    count = max(top, shortlist or USUAL_SHORTLIST) if rerank else top
    found = _described(dataset, *nearest(stored, _vectors(encoder, texts, photos, dataset), count))
    if rerank:
        found = _reranked(ModelInUse.open(rerank, **hardware), dataset, texts, found)
    return [
        {"query": query, "rank": rank, "score": row["score"]}
        | {ours: row[theirs] for ours, theirs in SHOWN.items()}
        for query, rows in zip([*texts, *(photo.name for photo in photos)], found, strict=True)
        for rank, row in enumerate(rows[:top], 1)
    ]


def _check(
    texts: list[str], photos: list[Photo], top: int, rerank: PathLike | None, shortlist: int | None
) -> None:
    if not (texts or photos):
        raise UsageError("There is nothing to search for: give --text or --image.")
    if top < 1 or (shortlist is not None and shortlist < 1):
        raise UsageError("--top and --shortlist must be at least 1.")
    if rerank and photos:
        raise UsageError(
            "A model scores a text with an image, not two images: leave out --rerank or --image."
        )
    if shortlist and not rerank:
        raise UsageError("--shortlist is how many results another model scores: name it with --rerank.")


def _open_embeddings(path: PathLike) -> Artifact:
    stored = Artifact.open(path)
    if stored.manifest.options.get("features") != EMBEDDING:
        raise UsageError(
            f"{stored.path} holds no embeddings: make them with "
            "`vltk extract DATASET --features embedding --model MODEL`."
        )
    return stored


def _model_of(stored: Artifact) -> Path:
    """Where it was, or else beside the embeddings, as it is once a workspace has moved."""
    recorded = locate(stored.manifest.options["model"])
    for folder in (stored.path.parent / recorded.name, recorded):
        if (folder / MANIFEST).is_file() and Artifact.peek(folder).fingerprint == stored.manifest.details[
            "weights"
        ]:
            return folder
    raise VltkError(
        f"These vectors were made by {recorded}, which is gone or has changed: name it with --model."
    )


@torch.no_grad()
def _vectors(encoder: ModelInUse, texts: list[str], photos: list[Photo], dataset: Artifact) -> torch.Tensor:
    """[queries, width], of unit length."""
    system, vectors = encoder.system, []
    if texts:
        vectors.append(F.normalize(encoder.ranker(None).text_vectors(texts)))
    if photos:
        with RawMedia(encoder.trained, system, encoder.hardware, like=dataset).prepared(photos) as prepared:
            vectors.append(encoder.ranker(prepared.source).image_vectors(np.arange(len(photos))))
    return torch.cat(vectors).cpu()


def nearest(stored: Artifact, queries: torch.Tensor, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best cosines, their shards' numbers and their keys, each [queries, count]. It holds one shard."""
    best = [np.empty((len(queries), 0), kind) for kind in (np.float32, np.int64, object)]
    for shard in stored.shards:
        index, vectors = read_rows(stored, shard, "features", np.dtype(np.float16), ["key"])
        if not len(index):
            continue
        scores = (queries @ torch.from_numpy(vectors).float().T).numpy()
        chosen = best_columns(scores, count)
        keys = index["key"].take(chosen.ravel()).to_numpy().reshape(chosen.shape)
        own = np.take_along_axis(scores, chosen, 1), np.full(chosen.shape, shard.number), keys
        both = [np.hstack(pair) for pair in zip(best, own, strict=True)]
        kept = best_columns(both[0], count)
        best = [np.take_along_axis(values, kept, 1) for values in both]
    return best[0], best[1], best[2]


def _described(
    dataset: Artifact, scores: np.ndarray, shards: np.ndarray, keys: np.ndarray
) -> list[list[Result]]:
    """Each query's rows of the dataset's index, with their `score` and `shard`."""
    rows: dict[str, Result] = {}
    for number in np.unique(shards):
        shard, wanted = dataset.shards[number], pa.array(keys[shards == number], pa.string())
        index = dataset.stored_in(shard, list(dict.fromkeys([*SHOWN.values(), *shard.columns()])))
        rows |= {
            row["key"]: row | {"shard": shard}
            for row in index.filter(pc.field("key").isin(wanted)).to_pylist()
        }
    return [
        [rows[key] | {"score": score} for key, score in zip(*own, strict=True)]
        for own in zip(keys.tolist(), scores.tolist(), strict=True)
    ]


@torch.no_grad()
def _reranked(
    judge: ModelInUse, dataset: Artifact, texts: list[str], found: list[list[Result]]
) -> list[list[Result]]:
    """In the order of another model's scores. It is shown only these images."""
    judge.task("retrieval")  # which refuses a model that has no score
    images = {row["key"]: row for rows in found for row in rows}
    places = {key: place for place, key in enumerate(images)}
    pairs = np.array([(at, places[row["key"]]) for at, rows in enumerate(found) for row in rows])
    samples = None
    if stored := stored_input(judge.trained, dataset):
        source = visual_source([stored], judge.system, judge.hardware.cores)
        samples = pc.index_in(pa.array(list(images)), source.samples.columns["key"])
    if samples is not None and not samples.null_count:
        scores = judge.ranker(source).pairs(texts, samples.to_numpy(), pairs)
    else:
        photos = (
            Photo(row["url"], sample.read())
            for row in images.values()
            for sample in samples_in(row["shard"], [row], "image")
        )
        with RawMedia(judge.trained, judge.system, judge.hardware).prepared(photos) as prepared:
            scores = judge.ranker(prepared.source).pairs(texts, np.arange(len(images)), pairs)
    return [
        sorted(
            (row | {"score": score} for row, score in zip(rows, own, strict=True)),
            key=lambda row: -row["score"],
        )
        for rows, own in zip(found, scores.reshape(len(found), -1).tolist(), strict=True)
    ]
