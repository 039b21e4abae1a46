"""The search stage: the images, or spans of videos, whose stored vectors are nearest to a query's."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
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
from vltk.stages.in_use import ModelInUse, require_texts
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import stored_input
from vltk.stages.raw_media import Photo, RawMedia, existing_file
from vltk.stages.search_videos import (
    IN_VIDEO,
    Result,
    in_source,
    in_turn,
    lines_with,
    reranked_spans,
    seen_during,
)
from vltk.store.arrays import read_rows
from vltk.store.artifact import Artifact, PathLike
from vltk.store.manifest import MANIFEST
from vltk.store.paths import listed, locate

SHOWN = {"id": "source_id", "path": "url", "caption": "caption", "key": "key"}  # a result's, from the index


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
    `id`, `path`, `caption` and `key`. One in a video also has `start`, `end`, `found_in` and `subtitle`.
    """
    texts, photos = require_texts(text), listed(image)
    for path in photos:
        existing_file(path)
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
    found = nearest(stored, _vectors(encoder, texts, photos, dataset), count)
    is_video = dataset.media == "video"
    if rerank:
        judge, found = ModelInUse.open(rerank, **hardware), _described(dataset, found)
        if is_video:
            found = reranked_spans(judge, dataset, texts, found, top)
        else:
            found = _reranked(judge, dataset, texts, found)
    if is_video:
        found[: len(texts)] = map(in_turn, lines_with(dataset, texts, top), found[: len(texts)])
    found = [list(map(in_source, rows)) if is_video else rows for rows in _described(dataset, found)]
    shown = SHOWN | {name: name for name in IN_VIDEO if is_video}
    return [
        {"query": query, "rank": rank, "score": row["score"]}
        | {ours: row[theirs] for ours, theirs in shown.items()}
        for query, rows in zip([*texts, *map(str, photos)], found, strict=True)
        for rank, row in enumerate(rows[:top], 1)
    ]


def _check(
    texts: list[str], photos: list[PathLike], top: int, rerank: PathLike | None, shortlist: int | None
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
    recorded, weights = locate(stored.manifest.options["model"]), stored.manifest.details["weights"]
    for folder in (stored.path.parent / recorded.name, recorded):
        if (folder / MANIFEST).is_file() and Artifact.peek(folder).fingerprint == weights:
            return folder
    raise VltkError(
        f"These vectors were made by {recorded}, which is gone or has changed: name it with --model."
    )


@torch.no_grad()
def _vectors(
    encoder: ModelInUse, texts: list[str], photos: list[PathLike], dataset: Artifact
) -> torch.Tensor:
    """[queries, width], of unit length."""
    system, vectors = encoder.system, []
    if texts:
        vectors.append(F.normalize(encoder.ranker(None).text_vectors(texts)))
    if photos:
        with RawMedia(encoder.trained, system, encoder.hardware, like=dataset).opened(photos) as prepared:
            vectors.append(encoder.ranker(prepared.source).image_vectors(np.arange(len(photos))))
    return torch.cat(vectors).cpu()


def nearest(stored: Artifact, queries: torch.Tensor, count: int) -> list[list[Result]]:
    """Each query's best: their cosine as `score`, `shard` number, `key` and any span. It holds one shard."""
    best: list[list[Result]] = [[] for _ in queries]
    for shard in stored.shards:
        index, vectors = read_rows(stored, shard, "features", np.dtype(np.float16), ["key"])
        if not len(index):
            continue
        is_timed = "times" in stored.manifest.details["widths"]
        spans = read_rows(stored, shard, "times", np.dtype(np.float32), [])[1] if is_timed else None
        scores = (queries @ torch.from_numpy(vectors).float().T).numpy()
        for rows, own, chosen in zip(best, scores, best_columns(scores, count), strict=True):
            rows += [
                {"score": float(own[at]), "shard": shard.number, "key": index["key"][at].as_py()}
                | ({} if spans is None else seen_during(*spans[at]))
                for at in chosen
                if len(rows) < count or own[at] > rows[count - 1]["score"]
            ]
            rows[:] = sorted(rows, key=lambda row: -row["score"])[:count]
    return best


def _described(dataset: Artifact, found: list[list[Result]]) -> list[list[Result]]:
    """Each with its row of the dataset's index, whose own `start` is `cut_at`."""
    keys, rows = defaultdict(list), dict[str, Result]()
    for row in chain.from_iterable(found):
        keys[row["shard"]].append(row["key"])
    for number, wanted in keys.items():
        shard = dataset.shards[number]
        index = dataset.stored_in(shard, list(dict.fromkeys([*SHOWN.values(), *shard.columns()])))
        rows |= {row["key"]: row for row in index.filter(pc.field("key").isin(wanted)).to_pylist()}
    return [
        [rows[row["key"]] | {"cut_at": rows[row["key"]].get("start")} | row for row in own] for own in found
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
            for sample in samples_in(dataset.shards[row["shard"]], [row], "image")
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
