"""`--features embedding`: a unit vector, in a model's space of texts, for each image or span of a video."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
import torch

from vltk.batches.clips import Clips
from vltk.batches.joined import joined, others_of
from vltk.batches.mixture import dataset_of
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import VisualSource
from vltk.errors import UsageError, VltkError
from vltk.features.interface import Arrays, BadSample, Cost, Extent, Extractor, Plan, Sample
from vltk.features.pixels import turn_on
from vltk.features.spans import checked_rate, row_count, timed_rows
from vltk.media.failures import BadMedia
from vltk.media.recipe import WHOLE
from vltk.metrics.retrieval import blocks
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
MORE_OF_FEATURES = 4  # an image's few rows are otherwise too little work for a call


@dataclass(frozen=True)
class EmbeddingPlan(Plan):
    model: str  # a folder
    fingerprint: str
    width: int
    # The path and revision of what the model reads, and of each stream that is joined to it, after its name.
    source: tuple[tuple[str, int], tuple[tuple[str, str, int], ...]] | None = None
    flops: float = 0  # for a vector
    fps: float | None = None  # vectors for each second of a video; None is for images

    @property
    def media(self) -> str:
        return "video" if self.fps else "image"

    @property
    def options(self) -> dict[str, Any]:
        return {"model": self.model} | ({"fps": self.fps} if self.fps else {})

    @property
    def details(self) -> dict[str, Any]:
        widths = {"features": self.width, "boxes": 4}
        timed = {"widths": widths | {"times": 2}, "dtypes": {"times": "float32"}} if self.fps else {}
        return {"widths": widths, "classes": [], "attributes": []} | timed

    def weights_hash(self) -> str:
        return self.fingerprint

    def cost(self, extent: Extent) -> Cost:
        rows = row_count(extent.duration, 1 / self.fps) if self.fps else 1
        return Cost(rows, rows * self.flops)

    def load(self, device: torch.device, dtype: torch.dtype) -> "Embedder":
        assert self.source, "the stage finds what the model reads"
        main, others = self.source
        system = load_model(self.model).to(device)
        set_precision(system, dtype)
        streams = {name: Artifact.peek(path).at(revision) for name, path, revision in others}
        return Embedder(system, joined(Artifact.peek(main[0]).at(main[1]), streams), device, self.fps)


class Embedder(Extractor):
    def __init__(self, system: System, source: Artifact, device: torch.device, fps: float | None) -> None:
        self._fps = fps
        self._system, self._device, self._visuals = system, device, visual_source([source], system, cores=1)
        is_light = source.kind == "features" and not fps
        self._at_once = IMAGES_AT_ONCE[device.type] * (MORE_OF_FEATURES if is_light else 1)
        keys = self._visuals.samples.columns["key"]
        self._order = pc.sort_indices(keys).to_numpy()
        self._keys = keys.take(self._order).to_numpy().astype(bytes)

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        waiting = iter(samples)
        while batch := list(islice(waiting, self._at_once)):
            yield batch

    def extract(self, samples: Sequence[Sample]) -> Sequence[Arrays | BadSample]:
        try:
            return self.rows(self._numbers(samples))
        except (BadSample, VltkError) as error:
            if isinstance(error, VltkError) and not isinstance(error.__cause__, BadMedia):
                raise
            if len(samples) == 1:
                return [BadSample(str(error.__cause__ or error))]
            return [result for sample in samples for result in self.extract([sample])]

    def rows(self, numbers: np.ndarray) -> list[Arrays]:
        if not self._fps:
            vectors = self._vectors(self._visuals, numbers)
            return [{"features": vector[None], "boxes": np.array([WHOLE], np.float32)} for vector in vectors]
        clips = Clips.along(cast(VideoSource, self._visuals), numbers, 1 / self._fps)
        parts = blocks(len(clips), self._at_once)
        vectors = np.concatenate([self._vectors(clips, np.arange(part.start, part.stop)) for part in parts])
        return [timed_rows(vectors[own], clips.spans[own]) for own in clips.owners == np.c_[: len(numbers)]]

    @torch.no_grad()
    def _vectors(self, source: VisualSource, numbers: np.ndarray) -> np.ndarray:
        visual = source.load(numbers, self._device)
        with turn_on(self._device):
            return self._system.image_vectors(self._system.encode_images(visual)).cpu().numpy()

    def _numbers(self, samples: Sequence[Sample]) -> np.ndarray:
        keys = np.array([sample.row["key"] for sample in samples], bytes)
        places = self._keys.searchsorted(keys)
        if (self._keys.take(places, mode="clip") != keys).any():
            raise BadSample("it has none of the features that the model reads")
        return self._order[places]


def plan(model: str | None = None, fps: float | None = None) -> EmbeddingPlan:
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
    return EmbeddingPlan(
        str(trained.path), trained.fingerprint, width, fps=None if fps is None else checked_rate(fps)
    )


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
    embedder, rows = Embedder(system, source, torch.device("cpu"), plan.fps), list[Arrays]()
    try:
        flops = forward_flops(system, lambda: rows.extend(embedder.rows(np.zeros(1, int))))
        flops //= len(rows[0]["features"])
    except VltkError:  # that image is damaged, and will be counted as such
        flops = 0
    others = tuple((name, str(one.path), one.revision) for name, one in others_of(source).items())
    return replace(plan, source=((str(source.path), source.revision), others), flops=flops)
