"""`fetch`: from a named dataset, a URL list or a folder to a dataset artifact."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vltk.download.cache import obtain
from vltk.download.policy import Policy
from vltk.errors import UsageError, VltkError
from vltk.jobs.local import worker_count
from vltk.media.recipe import Recipe
from vltk.progress import say
from vltk.sources import find_source
from vltk.sources.source import TRAIN, Request, Source
from vltk.stages.fetch.destination import destination
from vltk.stages.fetch.estimate import announce_fetch, local_cost, web_cost
from vltk.stages.fetch.options import check_positive, column_names, identity_of, make_recipe, make_recorder
from vltk.stages.fetch.places import Places
from vltk.stages.fetch.plan import Plan, ordered_rows
from vltk.stages.fetch.records import Recorder
from vltk.stages.fetch.run import Run
from vltk.store.artifact import PathLike
from vltk.store.output import Output
from vltk.store.splits import resolve_splits


def fetch(
    source: PathLike | Sequence[PathLike] = "shapes",
    *,
    from_: PathLike | None = None,
    captions: PathLike | None = None,
    boxes: PathLike | None = None,
    split: str | None = None,
    limit: int | None = None,
    image_size: int = 512,
    resize_mode: str = Recipe.resize_mode,
    enlarge: bool | None = None,
    encode_quality: int = Recipe.encode_quality,
    skip_reencode: bool | None = None,
    min_image_size: int = Recipe.min_image_size,
    max_image_area: float = Recipe.max_image_area,
    max_aspect_ratio: float = Recipe.max_aspect_ratio,
    seed: int | None = None,
    encoding: str | None = None,
    url_column: str | None = None,
    caption_column: str | None = None,
    id_column: str | None = None,
    group_by: str | None = None,
    blur_column: str | None = None,
    save_additional_columns: str | Sequence[str] = (),
    compute_hash: str = "sha256",
    verify_hash: str | None = None,
    keep_mismatches: bool = False,
    allow_private: bool = False,
    timeout: float = Policy.timeout,
    per_host: int = Policy.per_host,
    max_redirects: int = Policy.max_redirects,
    retries: int = Policy.retries,
    ignore_ssl_certificate: bool = False,
    update: bool = False,
    output: PathLike | None = None,
    workers: int | None = None,
    dry_run: bool = False,
) -> Path:
    """Fetch `source` and return the dataset's folder. The options are those of `vltk fetch`.

    Calling it again finishes an interrupted run, follows a raised `limit` and retries temporary failures.
    """
    check_positive(
        limit=limit, image_size=image_size, timeout=timeout, per_host=per_host, max_image_area=max_image_area
    )
    recipe = make_recipe(
        enlarge,
        skip_reencode,
        image_size=image_size,
        resize_mode=resize_mode,
        encode_quality=encode_quality,
        min_image_size=min_image_size,
        max_image_area=max_image_area,
        max_aspect_ratio=max_aspect_ratio,
    )
    recorder = make_recorder(recipe, compute_hash, keep_mismatches, verify_hash)
    extra_columns = column_names(save_additional_columns)
    recorder.check_extra_names(extra_columns)
    request = Request(
        split=split,
        from_=_path(from_),
        captions=_path(captions),
        boxes=_path(boxes),
        seed=seed,
        encoding=encoding,
        url_column=url_column,
        caption_column=caption_column,
        id_column=id_column,
        group_by=group_by,
        blur_column=blur_column,
        verify_hash=verify_hash,
        save_additional_columns=extra_columns or None,
    )
    found = find_source(_names(source), request)
    limit = limit or found.default_limit
    options = found.identity | identity_of(recorder)
    out = destination(found.name, options, limit, output, update)
    policy = Policy(allow_private, timeout, per_host, max_redirects, retries, not ignore_ssl_certificate)
    workers = worker_count(workers)

    return _fetch(found, out, options, split, limit, recorder, policy, workers, dry_run)


def _fetch(
    source: Source,
    out: Output,
    options: dict[str, Any],
    split: str | None,
    limit: int | None,
    recorder: Recorder,
    policy: Policy,
    workers: int,
    dry_run: bool,
) -> Path:
    plan, recipe = Plan.of(out), recorder.recipe
    is_outdated = out.manifest.options != options
    failed = sum(out.manifest.counts.get("failures", {}).get(name, 0) for name in policy.worth_retrying)
    if out.is_complete and (plan.is_whole_source or plan.rows == limit) and not (failed or is_outdated):
        say(f"{out.path} is already complete.")
        return out.path if dry_run else out.reuse()

    # The estimate comes before any download, so a dataset that needs one is judged by its published size.
    if source.published_counts:
        _, rows = _select(source.published_counts, split, limit)
        announce_fetch(source, out, rows, failed, web_cost(recipe), workers)
        if dry_run:
            return out.path

    has_moved = is_outdated or plan.was_updated  # the dataset's rows may then be anywhere in the source
    listing = source.open(None if has_moved else limit, obtain)
    splits, rows = _select(listing.counts, split, limit, listing.names_splits)
    recorder = replace(recorder, extra_types=listing.extra_types)
    for note in listing.notes:
        say(note)
    images, places = listing.images(splits), None
    if has_moved:
        shards = [shard for shard in map(out.shard, range(plan.shards)) if shard.is_finished()]
        places = Places(shards, ordered_rows(listing, splits), listing.read)
        if is_outdated and shards:
            recorder.refuse_other_types(shards[0])
            places.refuse_losses(out.path)
        images = rows = min(places.count, limit or places.count)
    if not source.published_counts:
        first_rows = ordered_rows(listing, splits)
        cost = local_cost(first_rows, listing.read, recipe) if listing.read else web_cost(recipe)
        announce_fetch(source, out, min(rows, images), failed, cost, workers)
    if dry_run:
        return out.path

    with out.writing():
        out.manifest.options = options  # saved with the plan, which then says that it was updated
        run = Run(out, listing, splits, recorder, policy, "group_by" in options, places)
        return run.complete(rows, is_whole_source=limit is None or rows < limit, workers=workers)


def _names(source: PathLike | Sequence[PathLike]) -> list[str]:
    """A `Path` is never a dataset's name."""
    sources = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    return [name if isinstance(name, str) else str(Path(name).absolute()) for name in sources]


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _select(
    counts: Mapping[str, int], wanted: str | None, limit: int | None, names_splits: bool = True
) -> tuple[dict[str, str], int]:
    """The source's splits to fetch, each with its name in the dataset, and the number of rows."""
    if not wanted:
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
    return splits, min(available, limit or available)
