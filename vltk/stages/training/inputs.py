"""From the paths that were named to the artifacts that a run reads, and the folder that it writes."""

import os
from collections.abc import Sequence

from vltk.batches.mixture import Ingredient, dataset_of, with_images
from vltk.batches.order import Order
from vltk.errors import UsageError
from vltk.progress import say, show_table
from vltk.stages.adopt import open_data
from vltk.stages.extract import options_like
from vltk.stages.model_inputs import artifact_for, cure_for_differences, extractor_differences, extractor_of
from vltk.stages.training.request import Execution, Request
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.systems import find_system
from vltk.train.ranks import Team
from vltk.train.saved import Config

NO_VALIDATION = "No split is held out, so there is no validation: name one with --val-split."


def as_paths(data: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]


def open_given(paths: Sequence[PathLike], request: Request) -> list[Artifact]:
    """One artifact for each dataset."""
    if not paths:
        raise UsageError("There is nothing to train on: name a dataset or its features.")
    are_one_set = len(paths) > 1 and all(os.fspath(path).endswith(".tar") for path in paths)
    opened = [open_data(one, "features", "dataset") for one in ([paths] if are_one_set else paths)]
    given = _one_for_each_dataset(opened)
    if request.mix and len(request.mix) != len(given):
        raise UsageError(
            f"--mix needs a weight for each of the {len(given)} datasets, not {len(request.mix)}."
        )
    return given


def as_read_by_system(
    given: Sequence[Artifact], request: Request, execution: Execution, dry_run: bool
) -> list[Artifact] | None:
    """Datasets or their features. None if a dry run stopped short of extracting them."""
    hardware = {"workers": execution.workers, "device": execution.device}
    system = find_system(request.arch)
    wanted = Config.read(request.init.path).extractor if request.init else None
    example = next((one for one in given if one.kind == "features"), None)
    alike = options_like(example) if example else wanted["options"] if wanted else {}
    inputs = []
    for one in given:
        if one.kind == "dataset" and system.reads == "features" and alike.get("features") == "imported":
            _refuse_to_extract(one)
        if (found := artifact_for(system, one, dry_run, **alike, **hardware)) is None:
            return None
        inputs.append(found)
    for features in (one for one in inputs if one.kind == "features"):
        wanted = wanted or extractor_of(features)
        if differing := extractor_differences(wanted or {}, extractor_of(features) or {}):
            raise UsageError(
                f"{features.path} differs in {', '.join(differing)} from the features that "
                f"{'the model was trained on' if request.init else 'come first'}: "
                f"{cure_for_differences(wanted or {}, differing)}."
            )
    return inputs


def _refuse_to_extract(dataset: Artifact) -> None:
    if with_images([dataset]):
        raise UsageError(f"Imported features cannot be extracted: `vltk import` those of {dataset.path} too.")


def _one_for_each_dataset(opened: Sequence[Artifact]) -> list[Artifact]:
    """A dataset beside its own features adds nothing."""
    chosen: dict[object, Artifact] = {}
    for artifact in opened:
        other = chosen.setdefault(dataset := dataset_of(artifact).path, artifact)
        if artifact.kind == other.kind == "features" and artifact.path != other.path:
            raise UsageError(
                f"{other.path} and {artifact.path} are of one dataset, and a system reads one kind."
            )
        if artifact.kind == "features":
            chosen[dataset] = artifact
    return list(chosen.values())


def find_output(
    inputs: list[Artifact], request: Request, folder: PathLike | None
) -> tuple[Output, list[Artifact]]:
    """The model's folder, and the inputs at the revisions with which an unfinished run there began."""
    name = f"{'+'.join(map(stem, inputs[:2]))}-{request.name}"
    starts = [request.init] if request.init else []
    out, pinned = Output.continuing("model", name, request.options, inputs + starts, folder)
    for now, then in zip(inputs, pinned, strict=False):
        if then.revision < now.revision:
            say(f"{request.stage}: {now.path} has grown, but this run keeps the revision that it began with.")
    return out, pinned[: len(inputs)]


def order_of(mixture: Sequence[Ingredient], request: Request, team: Team) -> Order:
    sizes, batch_size = [len(part.training) for part in mixture], request.preset.batch_size
    _describe(mixture, request.mix or sizes)
    if sum(sizes) < batch_size:
        say(f"There are only {sum(sizes)} training examples, so that is the batch size.")
        batch_size = sum(sizes)
    if batch_size < team.size:
        raise UsageError(f"A batch of {batch_size} cannot be shared among {team.size} ranks: use fewer.")
    return Order(sizes, request.mix or sizes, [part.modality for part in mixture], batch_size, request.seed)


def _describe(mixture: Sequence[Ingredient], weights: Sequence[float]) -> None:
    if len(mixture) > 1:
        rows = (
            [
                part.artifact.path.name,
                part.modality,
                f"{len(part.training):,}",
                f"{weight / sum(weights):.1%}",
            ]
            for part, weight in zip(mixture, weights, strict=True)
        )
        show_table(["input", "holds", "examples", "share"], rows)
    for part in mixture:
        of = f" of {part.artifact.path.name}" * (len(mixture) > 1)
        if part.left_out:
            say(
                f"Leaving out {part.left_out:,} training examples{of} whose images are also in another split."
            )
        for split in set(part.val_splits) & set(part.train_splits):
            say(f"The split {split}{of} is trained on, so its scores will not show generalisation.")
