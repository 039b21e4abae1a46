"""The disk and time that a fetch will need."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from vltk.sources.source import Listing, Row, Source, Unreadable
from vltk.stages.budget import announce
from vltk.stages.fetch.copies import Lenders
from vltk.stages.fetch.engines import body_of
from vltk.stages.fetch.ledger import stores_any
from vltk.stages.fetch.options import Options
from vltk.stages.fetch.plan import Plan
from vltk.stages.fetch.records import Recorder
from vltk.store.output import Output
from vltk.store.shards import finished

TRIAL_ROWS = 6
TEXT_BYTES, TAR_BYTES, OVERHEAD_SECONDS = 400, 3100, 0.0005  # a sample's index row and text; its tar headers


@dataclass(frozen=True)
class Cost:
    """Of one sample, on one core."""

    noun: str
    disk_bytes: float
    seconds: float
    download_bytes: float = 0  # of archives, once for all samples


def published_cost(source: Source, options: Options, rows: int, borrowed: int) -> Cost:
    """Before anything is downloaded there can only be typical figures."""
    cost, share = _typical_cost(options.recorder), max(1 - borrowed / rows, 0)
    cost = replace(cost, disk_bytes=source.typical_bytes or cost.disk_bytes)
    archives = 0 if options.limit and source.partial_downloads else source.download_bytes
    return replace(cost, disk_bytes=max(cost.disk_bytes * share, TEXT_BYTES), download_bytes=archives * share)


def measured_cost(rows: Iterable[Row], listing: Listing, recorder: Recorder, lenders: Lenders) -> Cost:
    """Of the first few files, if they are at hand."""
    if not listing.read or listing.before_reading:
        return _typical_cost(recorder)
    sizes, times = [], []
    for row in islice((row for row in islice(rows, 1000) if not row.problem), TRIAL_ROWS):
        with suppress(Unreadable):
            started = time.perf_counter()
            received = body_of(listing.read(row.location))
            reading = time.perf_counter() - started
            if measured := recorder.measure(row, received):
                times.append(reading + measured[1])
                copy = lenders.find(row)
                sizes.append(0 if copy and copy.is_borrowed else measured[0] + TAR_BYTES)
    if not sizes:
        return _typical_cost(recorder)
    typical = sorted(times)[(len(times) - 1) // 2]  # not the mean: the first pays for imports
    return Cost(recorder.noun, sum(sizes) / len(sizes) + TEXT_BYTES, typical + OVERHEAD_SECONDS)


def _typical_cost(recorder: Recorder) -> Cost:
    return Cost(
        recorder.noun,
        recorder.typical_bytes() + TAR_BYTES * bool(recorder.members) + TEXT_BYTES,
        recorder.typical_seconds,
    )


def announce_fetch(name: str, out: Output, rows: int, retries: int, cost: Cost, workers: int) -> None:
    """Print the estimate for those of `rows` that are not yet done, and refuse what cannot fit."""
    plan = Plan.of(out)
    shards = plan.first_tries()
    kept = [shard.number for shard in finished(map(out.shard, shards))]
    if not out.manifest.revisions:  # a run that has only failed starts afresh
        kept = [number for number in kept if stores_any(out.shard(number))]
    done = sum(len(shards[number]) for number in kept)
    left = max(rows - done, 0) + retries
    announce(
        f"Fetching {left:,} {cost.noun} of {name}",
        out.path,
        disk_bytes=left * cost.disk_bytes + (0 if shards else cost.download_bytes),
        seconds=left * cost.seconds / workers,
        rows=None if done < plan.rows else left,  # a run that has begun cannot be given a lower limit
        rows_done=done,
    )
