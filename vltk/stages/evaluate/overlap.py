"""Which of the images that are scored a model has been trained on."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import Examples
from vltk.batches.identity import image_ids
from vltk.batches.mixture import dataset_of, read_mixture, with_images
from vltk.errors import VltkError
from vltk.stages.import_model import is_imported
from vltk.store.artifact import Artifact


def images_seen(trained: Artifact, source: Artifact, examples: Examples) -> int | None:
    """How many of the images to be scored were trained on, in any stage. None if that cannot be known."""
    try:
        stages = list(_training_stages(trained))
    except VltkError:
        return None
    datasets = [dataset_of(source), *(dataset_of(artifact) for artifact, _ in stages)]
    scored, *others = (
        ids[pc.index_in(_keys(artifact, samples), dataset.stored(["key"])["key"]).to_numpy()]
        for (artifact, samples), dataset, ids in zip(
            [(source, examples["sample"]), *stages], datasets, image_ids(datasets), strict=True
        )
    )
    seen = int(np.isin(np.unique(scored), np.concatenate([scored[:0], *others])).sum())
    return (seen or None) if any(map(is_imported, trained.lineage())) else seen


def _training_stages(model: Artifact) -> Iterator[tuple[Artifact, np.ndarray]]:
    """Each input of a model and of those that it started from, with its samples that were trained on."""
    inputs, options = model.inputs(), model.manifest.options
    if data := [artifact for artifact in inputs if artifact.kind != "model"]:
        for part in read_mixture(data, options["train_split"], options["val_split"]):
            if with_images([part.artifact]):
                yield part.artifact, part.training["sample"] - part.first_sample
    for earlier in (artifact for artifact in inputs if artifact.kind == "model"):
        yield from _training_stages(earlier)


def _keys(artifact: Artifact, samples: np.ndarray) -> pa.ChunkedArray:
    return artifact.stored(["key"])["key"].take(np.unique(samples))
