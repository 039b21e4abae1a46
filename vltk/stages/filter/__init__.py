"""The filter stage: a dataset becomes one that holds only what passes some rules, shard for shard."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from vltk.errors import UsageError, VltkError
from vltk.jobs.local import run_jobs, worker_count
from vltk.progress import ProgressBar, say
from vltk.stages.adopt import Names, open_data
from vltk.stages.adopt.drafts import MEDIA_MEMBER
from vltk.stages.budget import announce
from vltk.stages.filter.copies import Excluded, own_hashings
from vltk.stages.filter.judge import judge
from vltk.stages.filter.notes import Notes
from vltk.stages.filter.rules import CAPTIONS, DEFAULT_DISTANCE, Rules, Screen, Verdicts
from vltk.stages.filter.shards import FILTERED, Writing, hash_shard, write_shard
from vltk.stages.import_model import open_model
from vltk.stages.tally import Tally
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.store.shards import Shard, place_columns

Job = TypeVar("Job")

SAMPLE_OVERHEAD_BYTES = 3500  # three headers, the text and the JSON
HASHES_A_SECOND, BYTES_A_SECOND = 1200, 150e6  # on one core, for estimates
SECONDS_WORTH_A_PROCESS = 0.7


def filter_dataset(
    dataset: Names,
    *,
    where: str | Sequence[str] = (),
    min_image_size: int | None = None,
    max_aspect_ratio: float | None = None,
    min_caption_length: int | None = None,
    max_caption_length: int | None = None,
    min_words: int | None = None,
    max_words: int | None = None,
    duplicates: str | None = None,
    distance: int | None = None,
    model: PathLike | None = None,
    min_score: float | None = None,
    keep_share: float | None = None,
    exclude: Names = (),
    exclude_split: str | None = None,
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
) -> Path:
    """Filter a dataset, and return the folder of the result. The keywords are the options of `vltk filter`.

    Calling it again finishes an interrupted run, and filters only the shards that the dataset has gained.
    """
    rules = Rules(
        (where,) if isinstance(where, str) else tuple(where),
        *(min_image_size, max_aspect_ratio, min_caption_length, max_caption_length, min_words, max_words),
        *(duplicates, distance, min_score, keep_share),
    )
    exclude = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    rules.check(model is not None, bool(exclude), exclude_split)
    cores = worker_count(workers)
    source = open_data(dataset, "dataset", workers=workers)
    others = [open_data(other, "dataset", workers=workers) for other in exclude]
    trained = None if model is None else open_model(model)
    media = _media_of(source, others, rules, trained)
    looks = media == "image" and (duplicates == "near" or bool(others))
    if looks and distance is None:
        rules = replace(rules, distance=DEFAULT_DISTANCE)

    options = rules.given()
    if others:
        options |= {"exclude": [other.fingerprint for other in others], "exclude_split": exclude_split}
    if trained:
        options |= {"model": trained.fingerprint, "precision": precision}
    out = Output("dataset", f"{stem(source)}-filtered", options, [source], output)
    if out.is_complete:
        say(f"filter: {out.path} is already complete.")
        return out.path if dry_run else out.reuse()

    notes, screen = Notes(out.path), Screen(rules, source)
    excluded = [Excluded(other, exclude_split, f"excluded-{n}") for n, other in enumerate(others)]
    verdicts = {shard: screen(shard) for shard in source.shards[out.manifest.details.get("judged", 0) :]}
    waiting = out.waiting(source.shards)
    hashings = list(own_hashings(source, verdicts, notes)) if looks else []
    hashings += [job for other in excluded for job in other.hashings(notes)]
    hashings = [job for job in hashings if looks and verdicts and not job.target.exists()]
    images = sum(len(job.keys) for job in hashings)
    samples, size = _most_to_write(source, waiting, verdicts, MEDIA_MEMBER[media])
    seconds = images / HASHES_A_SECOND, size / BYTES_A_SECOND
    scorer = None
    if trained and verdicts:
        from vltk.stages.filter.scores import Scorer

        scorer = Scorer.prepare(trained, source, dry_run, device, precision, workers)
    scoring = scorer.seconds(verdicts) if scorer else 0
    announce(
        f"filter: {samples:,} samples at most",
        out.path,
        disk_bytes=size * (keep_share or 1),
        seconds=sum(seconds) / cores + scoring,
    )
    if dry_run:
        return out.path

    with out.writing():
        out.manifest.details["media"] = media
        _run(hash_shard, hashings, ProgressBar("hashing", images, "images"), cores, seconds[0])
        if verdicts:
            judge(out, source, verdicts, rules, excluded, scorer)
        jobs = [
            Writing(shard, out.shard(shard.number), MEDIA_MEMBER[media], bool(trained)) for shard in waiting
        ]
        kept = sum(int(notes.were_kept(shard, shard.stored(["key"])["key"]).sum()) for shard in waiting)
        _run(write_shard, jobs, ProgressBar("filter", kept, "samples"), cores, seconds[1])

        tally = Tally(out.with_shards(len(source.shards)), FILTERED)
        if not tally.stored:
            raise VltkError(f"No sample passes the filter ({tally.commonest}): loosen that rule.")
        tally.summarise("Kept", "Dropped for")
        return out.finish(tally.counts, shards=len(source.shards))


def _media_of(source: Artifact, others: list[Artifact], rules: Rules, trained: Artifact | None) -> str:
    media = source.manifest.details.get("media", "image")
    if media not in MEDIA_MEMBER:
        raise UsageError(f"{source.path} holds {media}: give `vltk filter` a dataset of images or videos.")
    for other in others:
        if other.manifest.details.get("media", "image") != media:
            raise UsageError(
                f"{other.path} holds no {media}s, as {source.path} does: leave out that --exclude."
            )
    if media == "video" and rules.duplicates == "near":
        raise UsageError("Only images have a perceptual hash: use `--duplicates exact` for videos.")
    if (rules.caption_limits or trained) and CAPTIONS not in source.table_names():
        raise UsageError(f"{source.path} has no captions: leave out the rules on their length and score.")
    return media


def _most_to_write(
    source: Artifact, waiting: list[Shard], verdicts: dict[Shard, Verdicts], member: str
) -> tuple[int, int]:
    """The samples and bytes that the rules applied so far have left."""
    samples = size = 0
    for shard in waiting:
        sizes = source.stored_in(shard, place_columns(member)[1:])[0].to_numpy()
        sizes = sizes[verdicts[shard].is_kept] if shard in verdicts else sizes
        samples, size = samples + len(sizes), size + int(sizes.sum())
    return samples, size + samples * SAMPLE_OVERHEAD_BYTES


def _run(
    function: Callable[[Job], Any], jobs: list[Job], bar: ProgressBar, cores: int, seconds: float
) -> None:
    if jobs:
        with bar:
            list(
                run_jobs(
                    function, jobs, min(cores, len(jobs), int(seconds / SECONDS_WORTH_A_PROCESS)), bar.advance
                )
            )
