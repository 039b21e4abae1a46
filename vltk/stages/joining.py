"""Giving an input the other features of its dataset that a system reads beside it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vltk.batches.joined import JOINED, joined, others_of, stream_name
from vltk.batches.mixture import dataset_of
from vltk.errors import UsageError
from vltk.features import options_for
from vltk.progress import say
from vltk.stages.extract import extract, options_like
from vltk.store.artifact import Artifact
from vltk.systems import Entry

# Of several kinds of features, the first of these is the main one, whose rows are the frames.
PRECEDENCE = ("frame", "window", "grid", "patch", "region", "imported", "codes")
Options = Mapping[str, Any]  # of `extract`


def one_for_each_dataset(
    opened: Sequence[Artifact], system: Entry, extractor: Mapping[str, Any] | None
) -> list[Artifact]:
    """Features of one dataset are joined, and the dataset itself adds nothing to them.

    `extractor` is that of the model which the run starts from.
    """
    groups: dict[object, list[Artifact]] = {}
    for artifact in opened:
        groups.setdefault(dataset_of(artifact).path, []).append(artifact)
    own = stream_name(extractor["options"] if extractor else system.extraction)
    beside = {*system.joins, *(extractor or {}).get(JOINED, ())} - {own}
    # What a system can read beside other features is the main kind only where there are none.
    precedence = [own] * (bool(extractor) or own not in system.joins) + [*PRECEDENCE]
    return [_join(group, system, precedence, beside) for group in groups.values()]


def _join(group: list[Artifact], system: Entry, precedence: list[str], beside: set[str]) -> Artifact:
    streams: dict[str, Artifact] = {}
    for one in (one for one in group if one.kind == "features"):
        if (other := streams.setdefault(name := stream_name(one.manifest.options), one)).path != one.path:
            raise UsageError(
                f"{other.path} and {one.path} are {name} features of one dataset: give only one."
            )
    mains = [name for name in [*precedence, *streams] if name in streams and name not in beside]
    main = streams.pop(mains[0]) if mains else dataset_of(group[0])
    for name in () if system.video else sorted(streams.keys() - beside):
        raise UsageError(
            f"{main.path} and {streams[name].path} are of one dataset, and this system reads one kind of "
            "features: give only one, or choose a video system."
        )
    return joined(main, streams)


def wanted_streams(
    system: Entry, extractor: Mapping[str, Any] | None, examples: Iterable[Artifact]
) -> dict[str, Options]:
    """How to extract each: like those of `examples`, or else as the model's were, or as the system says."""
    wanted = {name: one["options"] for name, one in (extractor or {}).get(JOINED, {}).items()}
    for example in reversed(list(examples)):
        wanted |= {name: options_like(one) for name, one in others_of(example).items()}
    return {**system.joins, **wanted}


def with_streams(
    main: Artifact, wanted: Mapping[str, Options], at_hand: Iterable[Artifact], dry_run: bool, **hardware: Any
) -> Artifact | None:
    """`main` with all the wanted streams that its media can have. None if a dry run did not extract one.

    `at_hand` are inputs whose streams are used if they are of the same dataset, the earlier first.
    """
    dataset, others = dataset_of(main), dict[str, Artifact]()
    for one in at_hand:
        if others_of(one) and dataset_of(one).fingerprint == dataset.fingerprint:
            others = {**others_of(one), **others}
    own = main.manifest.options if main.kind == "features" else {}
    for name in sorted(wanted.keys() - others.keys() - {stream_name(own)}):
        if not (usual := wanted[name]):  # it is read only if it is given
            continue
        if usual == {"features": "codes"} and own:  # they stand for the main features
            usual = {**own, **usual, "over": own["features"]}
        if dataset.media == "text" or not (options := options_for(dataset.media, usual)):
            continue
        if options["features"] == "imported":
            raise UsageError(f"Imported features cannot be extracted: `vltk import` those of {dataset.path}.")
        say(f"This model also reads {name} features, so they are extracted from {dataset.path}.")
        path = extract(dataset.path, dry_run=dry_run, **options, **hardware)
        if dry_run:
            return None
        others[name] = Artifact.open(path, "features")
    return joined(main, others)
