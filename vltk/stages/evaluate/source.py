"""The data that a trained model is given to score, which must be like what it was trained on."""

from typing import Any

from vltk.batches.joined import JOINED, input_of
from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError
from vltk.features import options_for
from vltk.stages.adopt import open_data
from vltk.stages.extract import options_like
from vltk.stages.import_model import check_features, is_imported
from vltk.stages.joining import wanted_streams, with_streams
from vltk.stages.model_inputs import (
    artifact_for,
    cure_for_differences,
    extractor_differences,
    extractor_of,
)
from vltk.stages.own_data import codebook_of, own_input, with_own_codebook
from vltk.stages.task_data import open_task_data, table_of
from vltk.stages.task_times import require_times_inside
from vltk.store.artifact import Artifact, PathLike
from vltk.systems import find_system
from vltk.tasks import find_task
from vltk.train.saved import Config


def own_choice(trained: Artifact, task: str | None) -> dict[str, Any]:
    """The `scored_input` and `val_split` that its training chose."""
    details = trained.manifest.details
    return details.get("scored", {}).get(task, details)


def source_for(
    trained: Artifact,
    config: Config,
    data: PathLike | None,
    dry_run: bool,
    task: str | None = None,
    split: str | None = None,
    **hardware: Any,
) -> Artifact | None:
    """`data` as the model reads it, or else its own. None if a dry run stopped short of extracting it."""

    def own_data() -> Artifact:
        return input_of(trained, own_choice(trained, task).get("scored_input", 0))

    if data is None and is_imported(trained):
        raise UsageError("An imported model has no data of its own: name what to score it on with --data.")
    if data is None:
        given = own_data()
    elif task:
        given = open_task_data(data, task, hardware.get("workers"), split or "val", model=trained)
    else:
        given = open_data(data, "features", "dataset")
    if task and (table := table_of(task, given, required=bool(find_task(task).inputs))):
        if find_task(task).images == 0:
            return given
        if table != "choices":  # whose span is not read in scoring
            require_times_inside(given, table)
    if data is None and (given.kind == "features" or not config.data.widths):
        return given
    own = config.extractor or {"options": {}}
    _check_media(own["options"], given)
    check_features(config, given)
    kind = own["options"].get("features") if given.kind == "dataset" else None
    if kind == "imported":
        raise UsageError("This model reads imported features: give --data those that `vltk import` makes.")
    if kind == "codes" and is_imported(trained):
        raise UsageError("An imported model does not have its codebook: give --data the codes themselves.")
    alike = with_own_codebook(trained, own["options"])
    if kind == "codes" and not codebook_of([trained]):
        alike = options_like(own_data())  # which names their codebook
    system, at_hand = find_system(config.arch), [one for one in [JOINED in own and own_input(trained)] if one]
    source = artifact_for(system, given, dry_run, **alike, **hardware)
    streams = wanted_streams(system, own, at_hand)
    source = source and with_streams(source, streams, at_hand, dry_run, **hardware)
    other = source and config.extractor and extractor_of(source)
    if source and other and (differing := extractor_differences(own, other)):
        raise UsageError(
            f"{source.path} differs from the model's own features in {', '.join(differing)}, "
            f"so its scores would be wrong: {cure_for_differences(own, differing)}."
        )
    return source


def _check_media(options: dict[str, Any], given: Artifact) -> None:
    """Before `extract` would, in terms of an option that the user has not given."""
    media = dataset_of(given).media
    if media == "text":
        raise UsageError(f"{given.path} holds text alone: give --data a dataset with images or videos.")
    if given.kind == "dataset" and options_for(media, options) is None:
        features = options.get("over") or options["features"]
        other = {"image": "video", "video": "image"}[media]
        raise UsageError(
            f"This model reads the {features} features of {other}s, and {given.path} holds {media}s: "
            f"give --data a dataset of {other}s."
        )
