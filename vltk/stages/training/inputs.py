"""From the paths that were named to the artifacts that a run reads, and the folder that it writes."""

import os
from collections.abc import Sequence
from typing import Any

from vltk.batches.joined import apart, joined
from vltk.batches.mixture import Ingredient, dataset_of, with_images
from vltk.batches.order import Order
from vltk.errors import UsageError
from vltk.progress import say, show_table
from vltk.stages.adopt import open_data
from vltk.stages.extract import options_like
from vltk.stages.joining import one_for_each_dataset, wanted_streams, with_streams
from vltk.stages.model_inputs import artifact_for, cure_for_differences, extractor_differences, extractor_of
from vltk.stages.own_data import own_input, with_own_codebook
from vltk.stages.training.request import Execution, Request
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.systems import find_system
from vltk.train.ranks import Team
from vltk.train.saved import Config

NO_VALIDATION = "No split is held out, so there is no validation: name one with --val-split."


def open_given(paths: Sequence[PathLike], request: Request) -> list[Artifact]:
    """One artifact for each dataset."""
    if not paths:
        raise UsageError("There is nothing to train on: name a dataset or its features.")
    are_one_set = len(paths) > 1 and all(os.fspath(path).endswith(".tar") for path in paths)
    opened = [open_data(one, "features", "dataset") for one in ([paths] if are_one_set else paths)]
    given = one_for_each_dataset(opened, find_system(request.arch), _earlier_extractor(request))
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
    system, wanted = find_system(request.arch), _earlier_extractor(request)
    own = [one for one in [request.init and own_input(request.init)] if one]
    videos_first = sorted(range(len(given)), key=lambda at: dataset_of(given[at]).media != "video")
    inputs = list(given)
    for at in videos_first:
        # What is extracted is like the features so far, and so shares any codebook.
        examples = [*(inputs[number] for number in videos_first), *own]
        example = next((one for one in examples if one.kind == "features"), None)
        earlier = with_own_codebook(request.init, wanted["options"]) if wanted else {}
        alike = options_like(example) if example else earlier
        if (one := given[at]).kind == "dataset" and system.reads == "features":
            _refuse_to_extract(one, alike)
        found = artifact_for(system, one, dry_run, **alike, **hardware)
        streams = wanted_streams(system, wanted, examples)
        if not (found := found and with_streams(found, streams, [one, *own], dry_run, **hardware)):
            return None
        inputs[at] = found
    for features in (inputs[at] for at in videos_first):
        if not (extractor := extractor_of(features)):
            continue
        wanted = wanted or extractor
        if differing := extractor_differences(wanted, extractor):
            raise UsageError(
                f"{features.path} differs in {', '.join(differing)} from the features that "
                f"{'the model was trained on' if request.init else 'come first'}: "
                f"{cure_for_differences(wanted, differing)}."
            )
    return inputs


def _earlier_extractor(request: Request) -> dict[str, Any] | None:
    return Config.read(request.init.path).extractor if request.init else None


def _refuse_to_extract(dataset: Artifact, options: dict[str, Any]) -> None:
    if options.get("features") == "imported" and with_images([dataset]):
        raise UsageError(f"Imported features cannot be extracted: `vltk import` those of {dataset.path} too.")


def find_output(
    inputs: list[Artifact], request: Request, folder: PathLike | None
) -> tuple[Output, list[Artifact]]:
    """The model's folder, and the inputs at the revisions with which an unfinished run there began."""
    name = f"{'+'.join(map(stem, inputs[:2]))}-{request.name}"
    starts = [request.init] if request.init else []
    flat, places = apart(inputs)
    out, pinned = Output.continuing("model", name, request.options, flat + starts, folder)
    for now, then in zip(flat, pinned, strict=False):
        if then.revision < now.revision:
            say(f"{request.stage}: {now.path} has grown, but this run keeps the revision that it began with.")
    beside = ({name: pinned[at] for name, at in own.items()} for own in places)
    return out, list(map(joined, pinned, beside))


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
