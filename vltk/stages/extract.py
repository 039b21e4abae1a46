"""The extract stage: a dataset's images or videos become features, shard for shard."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.features import make_plan
from vltk.features.codebook import CODEBOOK, Codebook
from vltk.features.codes import CodesPlan
from vltk.features.given_boxes import GivenBoxes
from vltk.features.interface import Extent, Plan, member_types
from vltk.features.sharing import Lenders, meaning_of, siblings
from vltk.jobs.local import worker_count
from vltk.jobs.runner import Runner, open_runner
from vltk.progress import ProgressBar, say
from vltk.stages.adopt import Names, open_data
from vltk.stages.budget import announce, flop_rate
from vltk.store.artifact import Artifact, PathLike
from vltk.store.output import Output, stem
from vltk.store.parts import Part
from vltk.store.shards import SUCCESS, Shard, survey_loans

START_SECONDS = 1
DECODING_SECONDS_PER_PIXEL = 12e-9  # on one core, with the resize
MEMBER_OVERHEAD_BYTES = 900  # the tar's header and padding, and the array's header
KINDS_FOR = {"image": "region, grid, patch or codes", "video": "frame, audio or codes"}


def extract(
    dataset: Names,
    *,
    features: str = "region",
    output: PathLike | None = None,
    workers: int | None = None,
    part: str | None = None,
    runner: str = "local",
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Path:
    """Extract features from a dataset, and return the folder that holds them.

    The keywords are the options of `vltk extract`; `settings` are those of the kind of features. Calling it
    again finishes an interrupted run, and computes only the shards that the dataset has gained.
    """
    share = Part.parse(part)
    with open_runner(runner, workers) as opened:
        source = open_data(dataset, "dataset", workers=workers)
        return _extract(source, features, settings, output, opened, share, device, precision, dry_run)


def _extract(
    source: Artifact,
    features: str,
    settings: dict[str, Any],
    output: PathLike | None,
    runner: Runner,
    part: Part | None,
    device: str | None,
    precision: str | None,
    dry_run: bool,
) -> Path:
    plan = plan_for(source, features, settings)
    given = GivenBoxes.read(source, settings.get("regions")) if settings.get("boxes") else None
    details = json.loads(json.dumps(given.describe(plan.details) if given else plan.details))
    options = json.loads(json.dumps({"features": features, **plan.options, "precision": precision}))
    out = Output("features", f"{stem(source)}-{features}", options, [source], output)
    if isinstance(plan, CodesPlan) and not plan.is_given:
        plan = replace(plan, codebook=Codebook(out.path / CODEBOOK))
    files = [CODEBOOK] if isinstance(plan, CodesPlan) else []

    waiting = out.waiting(source.shards)
    finished = set(source.shards) - set(waiting)
    if finished:
        refuse_to_mix(out, details | {"weights": plan.weights_hash()})
    if finished or (files and out.manifest.details):
        precision = out.manifest.details["precision"]
    if out.is_complete:
        say(f"extract: {out.path} is already complete.")
        return out.path if dry_run else out.reuse(*files)

    from vltk.devices import PRECISIONS, choose_device
    from vltk.features.shard import ShardJob, extract_shard, load_extractor
    from vltk.stages.codebooks import Fitting, keep_codebook
    from vltk.stages.placement import Placement

    place = Placement.choose(runner, device, precision)
    details["precision"] = precision = place.precision
    own = [shard for shard in source.shards if not part or part.owns(shard.number)]
    all_left, waiting = len(waiting), [shard for shard in own if shard not in finished]
    staff = place.staff(runner, plan.media, len(waiting))
    fitting = Fitting(plan, source) if isinstance(plan, CodesPlan) and not plan.book.file.is_file() else None
    alike = [] if given or fitting else list(siblings(source, out.path, options))
    if alike:
        details["weights"] = plan.weights_hash()
    lenders = Lenders([each for each in alike if each.manifest.details == details], plan.media)
    borrowed = {shard: lenders.rows_for(shard, out.shard(shard.number)) for shard in waiting}
    if shared := sum(map(len, borrowed.values())):
        say(f"extract: {shared:,} {plan.media}s are shared with another dataset, whose features they borrow.")

    extents = extents_left(borrowed)
    done = sum(len(shard.stored(["key"])) for shard in finished.intersection(own))
    disk_bytes, flops, pixels = needs(plan, details, given, extents)
    flops += fitting.flops() if fitting else 0
    announce(
        f"extract: {features} features of {extents.total():,} {plan.media}s ({place})",
        out.path,
        disk_bytes=disk_bytes * all_left / max(len(waiting), 1),  # all the parts fill one disk
        seconds=START_SECONDS
        + flops
        / flop_rate(place.device.type, precision, runner.cores)
        / (staff.workers if staff.has_gpu else 1)
        + pixels * DECODING_SECONDS_PER_PIXEL / runner.cores,
        rows=None if part else extents.total(),
        rows_done=done + shared,
    )
    if dry_run:
        return out.path

    details["weights"] = details.get("weights") or plan.weights_hash()
    with out.writing(part):
        if part:  # others may have fitted the codebook since, or begun on other hardware
            left = out.waiting(source.shards)
            waiting = [shard for shard in left if shard in borrowed]
            if fitting and fitting.plan.book.file.is_file():
                fitting, details["weights"] = None, plan.weights_hash()
            if not out.is_alone or len(left) < len(source.shards):
                details["precision"] = precision = out.manifest.details["precision"]
                refuse_to_mix(out, details)
        out.manifest.details = details
        out.save()
        try:
            if fitting:
                cores = min(staff.workers * staff.cores_each, max(worker_count(), staff.cores_each))
                fitting.run(choose_device(device), PRECISIONS[precision], cores)
                details["weights"] = plan.weights_hash()
                out.save()
            if isinstance(plan, CodesPlan):
                keep_codebook(plan, out.path / CODEBOOK)
            jobs = (
                ShardJob(
                    shard,
                    out.shard(shard.number),
                    plan,
                    details,
                    json.dumps([meaning_of(options), details], sort_keys=True),
                    given and given.only(shard.index(["key"])["key"]),
                    borrowed[shard],
                    place.device,
                    PRECISIONS[precision],
                    staff.cores_each,
                )
                for shard in waiting
            )
            bar = ProgressBar("extract", done + shared + extents.total(), f"{plan.media}s", done)
            with out.side_by_side(), bar:
                runner.each(extract_shard, jobs, staff, bar.advance, out.path)
        finally:
            load_extractor.cache_clear()
        if part and out.leaves_to_others(len(out.waiting(source.shards))):
            return out.path
        counts = count_rows(out.with_shards(len(source.shards)), plan.media)
        return out.finish(counts, shards=len(source.shards), files=files)


def options_like(features: Artifact) -> dict[str, Any]:
    """The keywords of `extract` that give another dataset features that mean the same as these."""
    has_codebook = CODEBOOK in features.manifest.files
    return features.manifest.options | ({"codebook": str(features.path)} if has_codebook else {})


def plan_for(source: Artifact, features: str, settings: dict[str, Any]) -> Plan:
    media = source.media
    if media not in KINDS_FOR:
        raise UsageError(
            f"{source.path} holds {media}, which needs no extraction: give it to `vltk pretrain`."
        )
    if (features, media) == ("codes", "video") and not (settings.get("over") or settings.get("codebook")):
        settings = settings | {"over": "frame"}
    plan = make_plan(features, **settings)
    if plan.media != media:
        raise UsageError(
            f"These {features} features are made from {plan.media}s, but {source.path} holds {media}s: "
            f"choose --features {KINDS_FOR[media]}."
        )
    return plan


def refuse_to_mix(out: Output, details: dict[str, Any]) -> None:
    """Equal options are not enough: a model's folder can change, and new rows can bring new labels."""
    earlier = out.manifest.details
    if changed := [name for name in details if name != "widths" and details[name] != earlier.get(name)]:
        raise UsageError(
            f"{out.path} was made with other {' and '.join(changed)} than this run has: "
            "delete it, or choose another -o."
        )


def extents_left(borrowed: dict[Shard, pa.Table]) -> Counter[Extent]:
    """Of the samples in these shards that borrow no features."""
    found: Counter[Extent] = Counter()
    survey_loans(list(borrowed))
    for shard, lent in borrowed.items():
        shard.require_loans()
        stored = shard.stored(["key", *Extent._fields]).filter(
            ~pc.field("key").isin(lent["key"].combine_chunks())
        )
        found.update(map(Extent.of, stored.to_pylist()))
    return found


def needs(
    plan: Plan, details: dict[str, Any], given: GivenBoxes | None, extents: Counter[Extent]
) -> tuple[float, float, float]:
    """The bytes to write, the FLOPs to compute, and the pixels to decode."""
    costs = [(count, plan.cost(extent)) for extent, count in extents.items()]
    rows = extents.total() * given.mean_count() if given else sum(count * cost.rows for count, cost in costs)
    row_bytes = sum(details["widths"][name] * dtype.itemsize for name, dtype in member_types(details).items())
    return (
        rows * row_bytes + extents.total() * len(details["widths"]) * MEMBER_OVERHEAD_BYTES,
        sum(count * cost.flops for count, cost in costs),
        sum(count * extent.height * extent.width for extent, count in extents.items()),
    )


def count_rows(features: Artifact, media: str) -> dict[str, int]:
    """The manifest's counts. Failures are reported, and are an error if nothing else is left."""
    tally = features.index(["error_message"])["error_message"].value_counts().to_pylist()
    messages = Counter({each["values"]: each["counts"] for each in tally})
    successes, failures = messages.pop(None, 0), messages.total()
    cause = messages.most_common(1)[0][0] if failures else "the dataset holds none"
    if not successes:
        raise VltkError(f"No {media} gave features ({cause}): check the dataset with `vltk inspect`.")
    if failures:
        say(f"extract: {failures:,} of {successes + failures:,} {media}s failed, most often with: {cause}.")
    return {"rows": successes + failures, SUCCESS: successes, "failed": failures}
