"""What a model has already met of the data that is scored, in training or in validation."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from vltk.batches.examples import Examples
from vltk.batches.identity import image_ids
from vltk.batches.mixture import dataset_of, with_images
from vltk.errors import VltkError
from vltk.stages.evaluate.source import own_choice
from vltk.stages.import_model import is_imported
from vltk.stages.training.history import mixture_of
from vltk.store.artifact import Artifact


@dataclass(frozen=True)
class Overlap:
    ids: np.ndarray  # of the stored images of the dataset that is scored
    trained_on: np.ndarray  # in any stage, as ids of the same kind
    is_whole: bool  # not if a stage's data has gone, or the model began as an imported one

    @classmethod
    def between(cls, model: Artifact, dataset: Artifact) -> "Overlap":
        stages, is_whole = [], not any(map(is_imported, model.lineage()))
        try:
            for stage in _training_samples(model):
                stages.append(stage)
        except VltkError:
            is_whole = False
        named = with_images([dataset, *(dataset_of(artifact) for artifact, _ in stages)])
        datasets = {(one.path, one.revision): one for one in named}
        ids = dict(zip(datasets, image_ids(list(datasets.values())) if named else (), strict=True))
        seen = [none := np.empty(0, np.int32)]
        for artifact, samples in stages:
            own, keys = dataset_of(artifact), artifact.stored(["key"])["key"].take(np.unique(samples))
            seen.append(ids[own.path, own.revision][pc.index_in(keys, own.stored(["key"])["key"]).to_numpy()])
        return cls(ids.get((dataset.path, dataset.revision), none), np.concatenate(seen), is_whole)

    def count(self, examples: Examples) -> int | None:
        """How many of their images were trained on. None if it found none, and there may be some."""
        seen = int(np.isin(np.unique(examples.every("images")), self.trained_on).sum())
        return seen if seen or self.is_whole else None


def validated_split(model: Artifact, task: str | None, dataset: Artifact) -> str | None:
    """The split that its training was validated on, if that was of this dataset."""
    choice = own_choice(model, task)
    with suppress(VltkError, IndexError):
        own = dataset_of(model.input(model.manifest.inputs[choice.get("scored_input", 0)]))
        if own.path == dataset.path or own.fingerprint == dataset.fingerprint:
            return choice.get("val_split")
    return None


def _training_samples(model: Artifact) -> Iterator[tuple[Artifact, np.ndarray]]:
    """Each input of a model and of those that it started from, with its samples that were trained on."""
    for stage in model.models_behind():
        for part in mixture_of(stage):
            if with_images([part.artifact]):
                yield part.artifact, part.training.every("samples") - part.first_sample
