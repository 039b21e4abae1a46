"""The data that a trained model is given to score, which must be like what it was trained on."""

from typing import Any

from vltk.errors import UsageError
from vltk.stages.adopt import open_data
from vltk.stages.extract import options_like
from vltk.stages.import_model import check_features, is_imported
from vltk.stages.model_inputs import (
    artifact_for,
    cure_for_differences,
    extractor_differences,
    extractor_of,
)
from vltk.store.artifact import Artifact, PathLike
from vltk.systems import find_system
from vltk.train.saved import Config


def source_for(
    trained: Artifact, config: Config, data: PathLike | None, dry_run: bool, **hardware: Any
) -> Artifact | None:
    """`data` as the model reads it, or else its own. None if a dry run stopped short of extracting it."""

    def own_data() -> Artifact:
        return trained.input(trained.manifest.inputs[trained.manifest.details.get("scored_input", 0)])

    if data is None and is_imported(trained):
        raise UsageError("An imported model has no data of its own: name what to score it on with --data.")
    if data is None:
        return own_data()
    own, given = config.extractor or {"options": {}}, open_data(data, "features", "dataset")
    check_features(config, given)
    kind = own["options"].get("features") if given.kind == "dataset" else None
    if kind == "imported":
        raise UsageError("This model reads imported features: give --data those that `vltk import` makes.")
    if kind == "codes" and is_imported(trained):
        raise UsageError("An imported model does not have its codebook: give --data the codes themselves.")
    alike = options_like(own_data()) if kind == "codes" else own["options"]  # which names their codebook
    source = artifact_for(find_system(config.arch), given, dry_run, **alike, **hardware)
    other = source and config.extractor and extractor_of(source)
    if source and other and (differing := extractor_differences(own, other)):
        raise UsageError(
            f"{source.path} differs from the model's own features in {', '.join(differing)}, "
            f"so its scores would be wrong: {cure_for_differences(own, differing)}."
        )
    return source
