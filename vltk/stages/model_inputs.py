"""What pretraining and evaluation share: finding the artifacts that a system reads."""

from typing import Any, cast

from vltk.batches.examples import Examples
from vltk.batches.visuals import Patches, StoredFeatures, VisualSource
from vltk.progress import say
from vltk.stages.extract import extract
from vltk.store.artifact import Artifact
from vltk.systems import Entry
from vltk.systems.presets import PixelPreset
from vltk.systems.system import System


def artifact_for(system: Entry, given: Artifact, dry_run: bool, **extract_options: Any) -> Artifact | None:
    """The dataset or features that `system` reads. None if a dry run stopped short of extracting them."""
    if system.reads == "pixels":
        return dataset_of(given)
    if given.kind == "features":
        return given
    Examples.read(given, given)  # a dataset without text is refused before hours go into its features
    say(f"This model reads features and was given a dataset, so they are extracted from {given.path}.")
    path = extract(given.path, dry_run=dry_run, **extract_options)
    return None if dry_run else Artifact.open(path, "features")


def dataset_of(artifact: Artifact) -> Artifact:
    return artifact.inputs()[0] if artifact.kind == "features" else artifact


def extractor_of(artifact: Artifact) -> dict[str, Any] | None:
    """What decides the meaning of stored features. The precision does not."""
    if artifact.kind != "features":
        return None
    options = {name: value for name, value in artifact.manifest.options.items() if name != "precision"}
    details = artifact.manifest.details
    return {"options": options} | {name: details.get(name) for name in ("weights", "classes", "attributes")}


def visual_source(artifact: Artifact, model: System, cores: int) -> VisualSource:
    if artifact.kind == "features":
        return StoredFeatures(artifact)
    preset = cast(PixelPreset, model.preset)
    return Patches(artifact, model.fit_image, preset.image_size, preset.patch_size, cores)
