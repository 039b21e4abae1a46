"""`--features embedding`: each image as a unit vector, in the space that a model shares with text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError, VltkError
from vltk.features.interface import Arrays, BadSample, Cost, Extent, Extractor, Plan, Sample
from vltk.features.pixels import turn_on
from vltk.media.images import BadImage
from vltk.media.recipe import WHOLE
from vltk.nn.layers import set_precision
from vltk.progress import say
from vltk.stages.evaluate.source import source_for
from vltk.stages.hardware import forward_flops
from vltk.stages.import_model import open_model
from vltk.stages.model_inputs import visual_source
from vltk.stages.own_data import stored_input
from vltk.store.artifact import Artifact
from vltk.systems.system import System
from vltk.train.saved import Config, load_model, which_weights

IMAGES_AT_ONCE = {"cpu": 16, "mps": 32, "cuda": 64}


@dataclass(frozen=True)
class EmbeddingPlan(Plan):
    model: str  # a folder
    fingerprint: str
    width: int
    source: tuple[str, int] | None = None  # the path and revision of what the model reads
    flops: float = 0

    @property
    def options(self) -> dict[str, Any]:
        return {"model": self.model}

    @property
    def details(self) -> dict[str, Any]:
        return {"widths": {"features": self.width, "boxes": 4}, "classes": [], "attributes": []}

    def weights_hash(self) -> str:
        return self.fingerprint

    def cost(self, extent: Extent) -> Cost:
        return Cost(1, self.flops)

    def load(self, device: torch.device, dtype: torch.dtype) -> "Embedder":
        assert self.source, "the stage finds what the model reads"
        system = load_model(self.model).to(device)
        set_precision(system, dtype)
        return Embedder(system, Artifact.peek(self.source[0]).at(self.source[1]), device)


class Embedder(Extractor):
    def __init__(self, system: System, source: Artifact, device: torch.device) -> None:
        self._system, self._device, self._visuals = system, device, visual_source([source], system, cores=1)
        keys = self._visuals.samples.columns["key"]
        self._order = pc.sort_indices(keys).to_numpy()
        self._keys = keys.take(self._order).to_numpy().astype(bytes)

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        waiting = iter(samples)
        while batch := list(islice(waiting, IMAGES_AT_ONCE[self._device.type])):
            yield batch

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        try:
            vectors = self.vectors(self._numbers(samples))
        except (BadSample, VltkError) as error:
            if isinstance(error, VltkError) and not isinstance(error.__cause__, BadImage):
                raise
            if len(samples) == 1:
                return [BadSample(str(error.__cause__ or error))]
            return [result for sample in samples for result in self.extract([sample])]
        return [{"features": vector[None], "boxes": np.array([WHOLE], np.float32)} for vector in vectors]

    @torch.no_grad()
    def vectors(self, numbers: np.ndarray) -> np.ndarray:
        visual = self._visuals.load(numbers, self._device)
        with turn_on(self._device):
            return self._system.image_vectors(self._system.encode_images(visual)).cpu().numpy()

    def _numbers(self, samples: Sequence[Sample]) -> np.ndarray:
        keys = np.array([sample.row["key"] for sample in samples], bytes)
        places = self._keys.searchsorted(keys)
        if (self._keys.take(places, mode="clip") != keys).any():
            raise BadSample("it has none of the features that the model reads")
        return self._order[places]


def plan(model: str | None = None) -> EmbeddingPlan:
    if model is None:
        raise UsageError("Embeddings come from a trained model: name one with --model.")
    trained = open_model(model)
    which_weights(trained, best=False, average=False)
    system = load_model(trained.path)
    if not system.has_vectors:
        raise UsageError(
            f"This {Config.read(trained.path).arch} model gives no vector for an image alone: embed with a "
            "dual encoder such as clip, or with a model pretrained with --set contrastive_weight=1. "
            "`vltk search --rerank` can still use this one."
        )
    with torch.no_grad():
        width = system.text_vectors(system.encode_text(system.tokenizer.encode([""], 2))).shape[1]
    return EmbeddingPlan(str(trained.path), trained.fingerprint, width)


def with_model_input(plan: Plan, given: Artifact, dry_run: bool, **hardware: Any) -> EmbeddingPlan | None:
    """With the features that its model reads; None if a dry run stopped short of extracting them."""
    assert isinstance(plan, EmbeddingPlan)
    trained, dataset = Artifact.open(plan.model), dataset_of(given)
    source = stored_input(trained, dataset) if given.kind == "dataset" else None
    source = source or source_for(trained, Config.read(trained.path), given.path, dry_run, **hardware)
    if source is None:
        say("extract: the embeddings' own needs can be estimated once those features exist.")
        return None
    system = load_model(plan.model)
    embedder = Embedder(system, source, torch.device("cpu"))
    try:
        flops = forward_flops(system, lambda: embedder.vectors(np.zeros(1, int)))
    except VltkError:  # that image is damaged, and will be counted as such
        flops = 0
    return replace(plan, source=(str(source.path), source.revision), flops=flops)
