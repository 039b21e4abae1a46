"""What pretraining and evaluation share: finding the artifacts that a system reads."""

from collections.abc import Sequence
from typing import Any, cast

from vltk.batches.augment import Augmentation
from vltk.batches.examples import modality_of
from vltk.batches.joined import JOINED, others_of
from vltk.batches.mixture import dataset_of, with_images
from vltk.batches.raw_frames import RawFrames
from vltk.batches.stored_videos import StoredVideos
from vltk.batches.videos import Framing, VideoSource
from vltk.batches.visuals import Patches, StoredFeatures, VisualSource
from vltk.errors import UsageError
from vltk.features import MODEL_NAMES, options_for
from vltk.progress import say
from vltk.stages.extract import extract
from vltk.store.artifact import Artifact
from vltk.systems import Entry
from vltk.systems.presets import PixelPreset, Preset
from vltk.systems.system import System

# The weights' hash stands for these options, which may be paths.
NAMES_OF_WEIGHTS = (*MODEL_NAMES, "files")


def artifact_for(system: Entry, given: Artifact, dry_run: bool, **extract_options: Any) -> Artifact | None:
    """The dataset or features that `system` reads. None if a dry run stopped short of extracting them."""
    dataset = dataset_of(given)
    is_video = dataset.media == "video"
    if is_video:
        refuse_pictures_only(system, f"{dataset.path} holds videos")
    if system.reads == "pixels":
        return dataset
    if given.kind == "features" or modality_of(dataset) == "texts":
        return given
    say(f"This model reads features and was given a dataset, so they are extracted from {given.path}.")
    usual = dict(system.extraction) or ({"features": "frame"} if system.video else {})
    if is_video and not system.video:
        usual = {"features": "frame"}
    options = extract_options if "features" in extract_options else usual | extract_options
    path = extract(given.path, dry_run=dry_run, **options_for(dataset.media, options) or options)
    return None if dry_run else Artifact.open(path, "features")


def refuse_pictures_only(system: Entry, given: str) -> None:
    if system.reads == "pixels" and not system.video and system.load().SYSTEM.fuses:
        raise UsageError(
            f"{given}, and this system reads pictures: choose a video system, a dual encoder, or one that "
            "reads features."
        )


def extractor_of(artifact: Artifact) -> dict[str, Any] | None:
    """What decides the meaning of stored features, and of those joined to them. The precision does not."""
    beside = {name: extractor_of(one) for name, one in others_of(artifact).items()}
    if artifact.kind != "features":
        return {"options": {}, "weights": None, JOINED: beside} if beside else None
    options = {name: value for name, value in artifact.manifest.options.items() if name != "precision"}
    details = artifact.manifest.details
    names = ["weights", "classes", "attributes"]
    if options.get("features") == "imported":  # files of one format come from many detectors
        names.append("widths")
    return (
        {"options": options}
        | {name: details.get(name) for name in names}
        | ({JOINED: beside} if beside else {})
    )


def extractor_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """`second` may lack a joined stream, as an image lacks sound. Frames are like an image's grid."""
    options = [first["options"], second["options"]]
    if ("fps" in options[0]) != ("fps" in options[1]):
        options = [options_for("image", one) or one for one in options]
    one, other = {**first, **options[0]}, {**second, **options[1]}
    names = [name for name in one | other if name not in ("options", JOINED, *NAMES_OF_WEIGHTS)]
    differing = [name for name in names if one.get(name) != other.get(name)]
    for stream, theirs in second.get(JOINED, {}).items():
        ours = first.get(JOINED, {}).get(stream)
        found = extractor_differences(ours, theirs) if ours else ["being joined"]
        differing += [f"{name} ({stream} features)" for name in found]
    return differing


def leading_input(inputs: Sequence[Artifact]) -> Artifact:
    """The one whose extractor a model records: videos, which may have more streams than images."""
    return next((one for one in inputs if dataset_of(one).media == "video"), inputs[0])


def cure_for_differences(extractor: dict[str, Any], differing: list[str]) -> str:
    """How to come by features that are like `extractor`'s."""
    if extractor["options"].get("features") == "imported":
        return "import files that the same detector wrote, in the same format"
    if extractor["options"].get("boxes") and set(differing) <= {"classes", "attributes"}:
        return "choose a dataset whose boxes have the same labels and attributes"
    return "give its dataset instead, and they are extracted alike"


def stored_source(artifacts: Sequence[Artifact], preset: Preset) -> StoredFeatures | StoredVideos:
    is_timed = any("times" in one.manifest.details["widths"] for one in artifacts)
    if preset.framing or is_timed or any(map(others_of, artifacts)):
        return StoredVideos(artifacts, preset.framing or Framing())
    return StoredFeatures(artifacts)


def read_by(model: System, source: VisualSource) -> VisualSource:
    if isinstance(source, VideoSource):
        source.spell_with(model.tokenizer, model.preset.max_tokens)
    return source


def visual_source(artifacts: Sequence[Artifact], model: System, cores: int) -> VisualSource:
    artifacts = with_images(artifacts)
    if artifacts[0].kind == "features":
        return read_by(model, stored_source(artifacts, model.preset))
    preset = cast(PixelPreset, model.preset)
    if (framing := preset.framing) or any(one.media == "video" for one in artifacts):
        pixels = model.fit_image, model.decoded_size, preset.patch_size
        return read_by(model, RawFrames(artifacts, framing or Framing(), *pixels, cores))
    augmentation = Augmentation(preset.crop_share, preset.flip_share, preset.jitter_share)
    return Patches(artifacts, model.fit_image, model.decoded_size, preset.patch_size, augmentation, cores)
