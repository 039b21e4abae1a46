"""What is known of the data that a model was trained on."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from vltk.batches.joined import input_of
from vltk.batches.mixture import dataset_of
from vltk.errors import VltkError
from vltk.features.codebook import CODEBOOK
from vltk.media.recipe import Recipe
from vltk.stages.fetch.options import IMAGE_SIZE
from vltk.store.artifact import Artifact
from vltk.systems import find_system
from vltk.train.saved import Config

USUAL_RECIPE: dict[str, Any] = {"image_size": IMAGE_SIZE}
OF_VIDEOS = ("image_size", "fps", "subtitles")
FILTERS = ("min_image_size", "max_image_area", "max_aspect_ratio")  # they choose pictures, and change none


def recipe_options(dataset: Artifact) -> dict[str, Any]:
    """The options of `fetch` that decided how a dataset's pictures or videos are stored."""
    names = {field.name for field in fields(Recipe)} - {*FILTERS}
    fetched = next(
        (one.manifest.options for one in dataset.lineage() if "source" in one.manifest.options), {}
    )
    if dataset_of(dataset).media == "video":
        return {"media": "video"} | {name: fetched[name] for name in OF_VIDEOS if name in fetched}
    return {name: value for name, value in fetched.items() if name in names} or USUAL_RECIPE


def own_input(trained: Artifact) -> Artifact | None:
    """The dataset or features that a model was trained on, if they are still there."""
    with suppress(VltkError, IndexError):
        return input_of(trained, trained.manifest.details.get("scored_input", 0))
    return None


def own_subtitles(trained: Artifact) -> str | None:
    """The --subtitles with which a model's videos were fetched."""
    own = own_input(trained)
    return (recipe_options(own) if own else trained.manifest.details.get("recipe") or {}).get("subtitles")


def codebook_of(artifacts: Iterable[Artifact | None]) -> Path | None:
    """That of the first which has one. A model keeps a copy, if its codes stand for pixels."""
    return next((one.file(CODEBOOK) for one in artifacts if one and CODEBOOK in one.manifest.files), None)


def with_own_codebook(trained: Artifact | None, options: dict[str, Any]) -> dict[str, Any]:
    """A model's options of `extract`, naming its copy of the codebook if it has one."""
    return options | {"codebook": str(trained.path)} if trained and codebook_of([trained]) else options


def stored_input(trained: Artifact, dataset: Artifact) -> Artifact | None:
    """What the model reads of a dataset, if that needs no extraction."""
    if find_system(Config.read(trained.path).arch).reads == "pixels":
        return dataset
    with suppress(VltkError):
        if (own := own_input(trained)) and dataset_of(own).fingerprint == dataset.fingerprint:
            return own
    return None
