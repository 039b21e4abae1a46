"""The extract stage: a dataset's images become features, shard for shard."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.features import make_plan
from vltk.features.given_boxes import GivenBoxes
from vltk.features.interface import Extent, Plan, member_types
from vltk.jobs.local import run_jobs, worker_count
from vltk.progress import ProgressBar, say
from vltk.stages.budget import announce, flop_rate
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.store.shards import SUCCESS, Shard

CORES_PER_PROCESS = 8  # threads share one copy of the weights, but more than this queue for the interpreter
# Enough to keep a GPU fed, each with a batch in its memory. MPS is not safe to call from several threads.
ACCELERATOR_THREADS = {"cuda": 4, "mps": 1}
START_SECONDS = 1
MEMBER_OVERHEAD_BYTES = 900  # the tar's header and padding, and the array's header


def extract(
    dataset: PathLike,
    *,
    features: str = "region",
    output: PathLike | None = None,
    workers: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Path:
    """Extract features from a dataset's images, and return the folder that holds them.

    The keywords are the options of `vltk extract`. Calling it again finishes an interrupted run, and
    computes only the shards that the dataset has gained.
    """
    cores = worker_count(workers)
    source = Artifact.open(dataset, "dataset")
    plan = make_plan(features, **settings)
    check_media(source, features, plan)
    given = GivenBoxes.read(source, settings.get("regions")) if settings.get("boxes") else None
    details = json.loads(json.dumps(given.describe(plan.details) if given else plan.details))
    options = {"features": features, **plan.options, "precision": precision}
    out = Output("features", f"{stem(source)}-{features}", options, [source], output)

    waiting = [shard for shard in source.shards if not out.shard(shard.number).is_finished()]
    finished = set(source.shards) - set(waiting)
    if finished:
        refuse_to_mix(out, details | {"weights": plan.weights_hash()})
        precision = out.manifest.details["precision"]
    if out.is_complete:
        say(f"extract: {out.path} is already complete.")
        return out.path if dry_run else out.reuse()

    from vltk.devices import PRECISIONS, choose_device, choose_precision
    from vltk.features.shard import ShardJob, extract_shard, load_extractor

    hardware = choose_device(device)
    precision = choose_precision(precision, hardware)
    sizes = extents(waiting)
    images, images_done = sizes.total(), extents(finished).total()
    costs = [(count, plan.cost(size)) for size, count in sizes.items()]
    rows = images * given.mean_count() if given else sum(count * cost.rows for count, cost in costs)
    row_bytes = sum(details["widths"][name] * dtype.itemsize for name, dtype in member_types(details).items())
    flops = sum(count * cost.flops for count, cost in costs)
    announce(
        f"extract: {features} features of {images:,} {plan.media}s ({hardware}, {precision})",
        out.path,
        disk_bytes=rows * row_bytes + images * len(details["widths"]) * MEMBER_OVERHEAD_BYTES,
        seconds=START_SECONDS + flops / flop_rate(hardware.type, precision, cores),
        rows=images,
        rows_done=images_done,
    )
    if dry_run:
        return out.path

    details |= {"weights": plan.weights_hash(), "precision": precision}
    with out.writing():
        out.manifest.details = details
        out.save()
        processes, threads = share_cores(cores, hardware.type, len(waiting))
        jobs = (
            ShardJob(
                shard,
                out.shard(shard.number),
                plan,
                details,
                given and given.only(shard.index(["key"])["key"]),
                hardware,
                PRECISIONS[precision],
                threads,
            )
            for shard in waiting
        )
        try:
            with ProgressBar("extract", images_done + images, f"{plan.media}s", images_done) as bar:
                list(run_jobs(extract_shard, jobs, processes, bar.advance))
        finally:
            load_extractor.cache_clear()
        return out.finish(count_rows(out, len(source.shards)), shards=len(source.shards))


def refuse_to_mix(out: Output, details: dict[str, Any]) -> None:
    """Equal options are not enough: a model's folder can change, and new rows can bring new labels."""
    earlier = out.manifest.details
    if changed := [name for name in details if name != "widths" and details[name] != earlier.get(name)]:
        raise UsageError(
            f"{out.path} was made with other {' and '.join(changed)} than this run has: "
            "delete it, or choose another -o."
        )


def extents(shards: Iterable[Shard]) -> Counter[Extent]:
    found: Counter[Extent] = Counter()
    for shard in shards:
        found.update(map(Extent.of, shard.stored(Extent._fields).to_pylist()))
    return found


def check_media(source: Artifact, features: str, plan: Plan) -> None:
    media = source.manifest.details.get("media", "image")
    if media != plan.media:
        cure = {"image": "region, grid, patch or codes", "video": "frame, audio or codes"}.get(media)
        raise UsageError(
            f"{features} features are made from {plan.media}s, but {source.path} holds "
            + (f"{media}s: choose --features {cure}." if cure else f"{media}, which needs no extraction.")
        )


def share_cores(cores: int, device_type: str, shards: int) -> tuple[int, int]:
    """How many processes to run, and how many threads in each."""
    if device_type != "cpu":
        return 1, min(cores, ACCELERATOR_THREADS[device_type])
    processes = max(min(cores // CORES_PER_PROCESS, shards), 1)
    return processes, cores // processes


def count_rows(out: Output, shards: int) -> dict[str, int]:
    """The manifest's counts. Failures are reported, and are an error if nothing else is left."""
    messages: Counter[str | None] = Counter()
    for number in range(shards):
        messages.update(out.shard(number).index(["error_message"])["error_message"].to_pylist())
    successes, failures = messages.pop(None, 0), messages.total()
    cause = messages.most_common(1)[0][0] if failures else "the dataset holds none"
    if not successes:
        raise VltkError(f"No image gave features ({cause}): check the dataset with `vltk inspect`.")
    if failures:
        say(f"extract: {failures:,} of {successes + failures:,} images failed, most often with: {cause}.")
    return {"rows": successes + failures, SUCCESS: successes, "failed": failures}
