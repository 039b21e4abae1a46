"""`fetch`: from a named dataset, a URL list or a folder to a dataset artifact."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

from vltk.download.cache import obtain
from vltk.errors import UsageError, VltkError
from vltk.jobs.runner import Runner, open_runner
from vltk.progress import say
from vltk.sources import DATASETS, find_source, task_rows
from vltk.sources.locations import SITE
from vltk.sources.source import TRAIN, Listing, Source
from vltk.sources.tars import names_shards
from vltk.stages.fetch.copies import Lenders
from vltk.stages.fetch.destination import destination
from vltk.stages.fetch.engines import check_sites, is_downloaded, shared_among, workers_for
from vltk.stages.fetch.estimate import announce_fetch, measured_cost, published_cost
from vltk.stages.fetch.options import Options, request_of
from vltk.stages.fetch.places import Places
from vltk.stages.fetch.plan import Plan, ordered_rows
from vltk.stages.fetch.records import Recorder, TextRecorder
from vltk.stages.fetch.run import ROWS_TO_JUDGE_BY, Run
from vltk.store.artifact import PathLike
from vltk.store.output import Output
from vltk.store.parts import Part
from vltk.store.paths import listed
from vltk.store.shards import finished
from vltk.store.splits import resolve_splits
from vltk.tasks import task_columns


def fetch(
    source: PathLike | Sequence[PathLike] = "shapes",
    *,
    task: str | None = None,
    update: bool = False,
    output: PathLike | None = None,
    workers: int | None = None,
    part: str | None = None,
    runner: str = "local",
    dry_run: bool = False,
    **keywords: Any,
) -> Path:
    """Fetch `source` and return the dataset's folder.

    The keywords are the options of `vltk fetch`: `limit=1000`, `image_size=256`, `from_="downloads"`.
    Calling it again finishes an interrupted run, follows a raised `limit` and retries temporary failures.
    """
    names, share = _names(source), Part.parse(part)
    if _are_tars(names):
        from vltk.stages.adopt import adopt  # it builds on this package

        if Options.of(keywords) != Options.of({}) or task or share or runner != "local":
            raise UsageError(
                "Tars are indexed as they are, with no options but -o and --workers: leave the others out, "
                "and choose among the samples with `vltk filter`."
            )
        return adopt(names, output=output, workers=workers, dry_run=dry_run)
    request = request_of(keywords)
    found = task_rows.source(names, request, task_columns(task)) if task else find_source(names, request)
    if task:  # its other columns go into its table, where no name of the index's is in their way
        keywords.pop("save_additional_columns", None)
    options = Options.of(keywords, found)
    options = replace(options, limit=options.limit or found.default_limit)
    out = destination(found.name, found.identity | options.identity(), options.limit, output, update)
    with open_runner(runner, workers) as opened:
        return _fetch(found, options, out, opened, share, dry_run)


def _fetch(
    source: Source, options: Options, out: Output, runner: Runner, part: Part | None, dry_run: bool
) -> Path:
    workers = runner.cores
    plan, limit, identity = Plan.of(out), options.limit, source.identity | options.identity()
    is_outdated = out.manifest.options != identity
    again = sum(out.manifest.counts.get("failures", {}).get(name, 0) for name in options.worth_retrying)
    has_moved = is_outdated or plan.was_updated  # the dataset's rows may then be anywhere in the source
    hint = f" Without --part, this tries {again:,} failed rows again." if part and again else ""
    again = 0 if part else again  # one process must number the shards of second tries
    if out.is_complete and (plan.is_whole_source or plan.rows == limit) and not (again or is_outdated):
        say(f"{out.path} is already complete.{hint}")
        return out.path if dry_run else out.reuse()

    if part and has_moved:
        raise UsageError(
            "The keys of a dataset that follows --update depend on all its shards at once: leave --part out."
        )
    _check_programs(source.has_clips, source.is_on_sites)
    is_published = options.request.from_ is None
    lenders = Lenders(out.path, source, options.recorder, is_published, options.self_contained)
    # The estimate comes before any download, so a dataset that needs one is judged by its published size.
    if source.published_counts:
        _, rows = _select(source.published_counts, options)
        cost = published_cost(source, options, rows, lenders.could_spare())
        announce_fetch(source.name, out, rows, again, cost, workers)
        if dry_run:
            return out.path

    listing = source.open(None if has_moved else limit, obtain)
    if listing.divides_videos and not (plan.splits_by_clip or has_moved):
        raise VltkError(
            f"{out.path} gave all of a video's clips one split, and its list gives them several: "
            "delete it, and fetch it again."
        )
    splits, rows = _select(listing.counts, options, listing.names_splits)
    if listing.media == "video":
        first = islice(
            ordered_rows(listing, splits), min(rows, ROWS_TO_JUDGE_BY) if is_downloaded(listing) else 0
        )
        _check_programs(listing.has_clips, any(SITE.match(row.location) for row in first))
    options = replace(options, recorder=_recorder_for(listing, options.recorder))
    if is_downloaded(listing):
        machines = runner.machines * (part.of if part else 1)
        options = replace(options, policy=shared_among(machines, options.policy))
    workers = workers_for(options.engine, listing, options.policy.per_host * runner.machines, workers)
    for note in listing.notes:
        say(note)
    images, places = listing.images(splits), None
    if has_moved:
        shards = finished(map(out.shard, range(plan.shards)))
        if is_outdated and shards:
            options.recorder.refuse_other_types(shards[0])
        places = Places(shards, ordered_rows(listing, splits), listing.read)
        images = rows = min(places.count, limit or places.count)
        again += len(places.changes)
    if not source.published_counts:
        cost = measured_cost(ordered_rows(listing, splits), listing, options.recorder, lenders)
        announce_fetch(source.name, out, min(rows, images), again, cost, workers)
    if dry_run:
        return out.path

    with out.writing(part):
        out.manifest.options = identity  # saved with the plan, which then says that it was updated
        run = Run(out, listing, splits, options, lenders, places, runner)
        return run.complete(rows, is_whole_source=limit is None or rows < limit, workers=workers)


def _check_programs(has_clips: bool, is_on_sites: bool) -> None:
    if is_on_sites:
        check_sites()
    if has_clips:
        from vltk.media.cutting import find_ffmpeg  # PyAV is slow to import

        find_ffmpeg()


def _recorder_for(listing: Listing, recorder: Recorder) -> Recorder:
    if listing.media == "text":
        recorder = TextRecorder()
    elif listing.has_clips:
        from vltk.stages.fetch.videos import ClipRecorder

        recorder = ClipRecorder(**{field.name: getattr(recorder, field.name) for field in fields(recorder)})
    return replace(recorder, extra_types=listing.extra_types)


def _names(source: PathLike | Sequence[PathLike]) -> list[str]:
    """A `Path` is never a dataset's name."""
    return [name if isinstance(name, str) else str(Path(name).absolute()) for name in listed(source)]


def _are_tars(names: list[str]) -> bool:
    return bool(names) and all(name not in DATASETS and names_shards(name) for name in names)


def _select(
    counts: Mapping[str, int], options: Options, names_splits: bool = True
) -> tuple[dict[str, str], int]:
    """The source's splits to fetch, each with its name in the dataset, and the number of rows."""
    if not (wanted := options.request.split):
        splits = {name: name for name in counts}
    elif names_splits:
        splits = {name: name for name in resolve_splits(wanted, counts)}
    elif "+" in wanted:
        raise UsageError("This source has no splits to choose from: give --split one name for all its rows.")
    else:
        splits = {TRAIN: wanted}
    available = sum(counts.get(name, 0) for name in splits)
    if not available:
        raise VltkError("This source has no rows to fetch: check that it is the one you meant.")
    return splits, min(available, options.limit or available)
