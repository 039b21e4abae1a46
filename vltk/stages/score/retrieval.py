"""Retrieval's predictions: a matrix of scores, each query's best items, or what `eval` wrote."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.identity import image_ids
from vltk.errors import UsageError, VltkError
from vltk.metrics.measures import Scored, numbered
from vltk.metrics.recalls import rankings_of, score_rankings
from vltk.metrics.scoring import scorer_of
from vltk.sources.tables import TEXT, TEXTS, table_for
from vltk.stages.score.artifacts import Evaluation
from vltk.stages.score.files import Given, column, explaining
from vltk.store.names import PREDICTIONS
from vltk.store.parquet import read_parquet

COLUMNS = {"direction": TEXT, "query": TEXT, "top": TEXTS}


def rescore(evaluation: Evaluation, text_task: str) -> Scored:
    """From its stored rankings of that task's texts, in which copies of a picture are one image."""
    dataset, rankings = evaluation.dataset, read_parquet(evaluation.artifact.file(PREDICTIONS))
    asked = rankings.filter(pc.field("direction") == "t2i")["query"].combine_chunks()
    is_asked = pc.field("id").isin(asked) & pc.field("split").isin(evaluation.split.split("+"))
    table = table_for(evaluation.task, scorer_of(text_task).table, dataset.table_names())
    captions = dataset.table(table, ["id", "media", "split"]).filter(is_asked)
    places = pc.index_in(pc.list_element(captions["media"], 0), dataset.stored(["key"])["key"]).to_numpy()
    captions = captions.append_column("image", pa.array(image_ids([dataset])[0][places]))
    captions = captions.take(places.argsort(kind="stable"))
    scored = score_rankings(captions, rankings, medians=dataset.media == "video")
    return replace(scored, protocol=evaluation.report["protocol"] | scored.protocol)


def as_captions(translations: pa.Table) -> pa.Table:
    """One that names no image, such as a line of a file, is of the image that has its id."""
    if len(languages := sorted(translations["language"].drop_null().unique().to_pylist())) > 1:
        raise UsageError(f"The translations are into {', '.join(languages)}: choose one with --subset.")
    ids = translations["id"].to_pylist()
    media = [own or [id_] for id_, own in zip(ids, translations["media"].to_pylist(), strict=True)]
    return pa.table({"id": ids, "media": pa.array(media, TEXTS), "caption": translations["translation"]})


def score_file(path: Path, captions: pa.Table, settings: Mapping[str, Any]) -> Scored:
    captions = _by_image(captions)
    is_matrix, gallery = path.suffix.lower() == ".npy", str(settings.get("gallery", 0))
    if settings.keys() - ({"gallery"} if is_matrix else set()) or not gallery.isdecimal():
        raise UsageError(
            "Scoring retrieval has one setting, for a matrix: gallery=N, the images in each fold."
        )
    if not is_matrix:
        with explaining(path, "predictions of retrieval"):
            records = Given(path).records(["query"], "top")
            rankings = pa.table(
                {name: column([row[name] for row in records], kind) for name, kind in COLUMNS.items()}
            )
        return score_rankings(captions, rankings)
    with explaining(path, "matrix of scores"):
        matrix = np.load(path, mmap_mode="r")
    rankings = rankings_of(captions, matrix, int(gallery))
    scored, count = score_rankings(captions, rankings), len(rankings["fold"].unique())
    return replace(
        scored, protocol=scored.protocol | {"gallery": scored.protocol["images"] // count, "folds": count}
    )


def _by_image(captions: pa.Table) -> pa.Table:
    """Each image's captions side by side. Those that have no ids of their own become IMAGE#0, IMAGE#1, ..."""
    captions = captions.filter(pc.field("caption").is_valid())
    if not len(captions):
        raise VltkError("The references have no captions: choose a split that has.")
    images, ids = pc.list_element(captions["media"], 0).to_pylist(), captions["id"].to_pylist()
    if ids == images:
        seen: Counter[str] = Counter()
        for at, image in enumerate(images):
            ids[at] = f"{image}#{seen[image]}"
            seen[image] += 1
    return pa.table({"id": ids, "media": captions["media"]}).take(numbered(images).argsort(kind="stable"))
