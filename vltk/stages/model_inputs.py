"""What pretraining and evaluation share: finding the artifacts that a system reads."""

from collections.abc import Sequence
from typing import Any, cast

from vltk.batches.augment import Augmentation
from vltk.batches.examples import modality_of
from vltk.batches.mixture import dataset_of, with_images
from vltk.batches.visuals import Patches, StoredFeatures, VisualSource
from vltk.errors import UsageError
from vltk.features import MODEL_NAMES
from vltk.progress import say
from vltk.stages.extract import extract
from vltk.store.artifact import Artifact
from vltk.systems import Entry
from vltk.systems.presets import PixelPreset
from vltk.systems.system import System

# The weights' hash stands for these options, which may be paths.
NAMES_OF_WEIGHTS = (*MODEL_NAMES, "files")


def artifact_for(system: Entry, given: Artifact, dry_run: bool, **extract_options: Any) -> Artifact | None:
    """The dataset or features that `system` reads. None if a dry run stopped short of extracting them."""
    dataset = dataset_of(given)
    is_video = dataset.media == "video"
    if system.reads == "pixels" and is_video:
        raise UsageError(
            f"{dataset.path} holds videos, and this system reads pictures: choose one that reads features."
        )
    if system.reads == "pixels":
        return dataset
    if given.kind == "features" or modality_of(dataset) == "texts":
        return given
    say(f"This model reads features and was given a dataset, so they are extracted from {given.path}.")
    usual: dict[str, Any] = {"features": "frame"} if is_video else dict(system.extraction)
    options = extract_options if "features" in extract_options else usual | extract_options
    path = extract(given.path, dry_run=dry_run, **options)
    return None if dry_run else Artifact.open(path, "features")


def extractor_of(artifact: Artifact) -> dict[str, Any] | None:
    """What decides the meaning of stored features. The precision does not."""
    if artifact.kind != "features":
        return None
    options = {name: value for name, value in artifact.manifest.options.items() if name != "precision"}
    details = artifact.manifest.details
    names = ["weights", "classes", "attributes"]
    if options.get("features") == "imported":  # files of one format come from many detectors
        names.append("widths")
    return {"options": options} | {name: details.get(name) for name in names}


def extractor_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    one, other = ({**extractor, **extractor["options"]} for extractor in (first, second))
    names = [name for name in one | other if name not in ("options", *NAMES_OF_WEIGHTS)]
    return [name for name in names if one.get(name) != other.get(name)]


def cure_for_differences(extractor: dict[str, Any], differing: list[str]) -> str:
    """How to come by features that are like `extractor`'s."""
    if extractor["options"].get("features") == "imported":
        return "import files that the same detector wrote, in the same format"
    if extractor["options"].get("boxes") and set(differing) <= {"classes", "attributes"}:
        return "choose a dataset whose boxes have the same labels and attributes"
    return "give its dataset instead, and they are extracted alike"


def visual_source(artifacts: Sequence[Artifact], model: System, cores: int) -> VisualSource:
    artifacts = with_images(artifacts)
    if artifacts[0].kind == "features":
        return StoredFeatures(artifacts)
    preset = cast(PixelPreset, model.preset)
    augmentation = Augmentation(preset.crop_share, preset.flip_share, preset.jitter_share)
    return Patches(artifacts, model.fit_image, model.decoded_size, preset.patch_size, augmentation, cores)
