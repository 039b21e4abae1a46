"""The disk and time that a fetch will need."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from vltk.media.images import BadImage, prepare_jpeg
from vltk.media.recipe import Recipe
from vltk.sources.source import Row, Source, Unreadable
from vltk.stages.budget import announce
from vltk.stages.fetch.ledger import stores_any
from vltk.stages.fetch.plan import Plan
from vltk.store.output import Output

TRIAL_ROWS = 6
OVERHEAD_BYTES, OVERHEAD_SECONDS = 3500, 0.0005  # a sample's tar headers, text and index row
# Before anything is downloaded these can only be typical figures.
WEB_BYTES_PER_PIXEL, WEB_SIZE, WEB_SECONDS = 0.3, (1067, 800), 0.01


@dataclass(frozen=True)
class Cost:
    """Of one image, on one core."""

    disk_bytes: float
    seconds: float


def web_cost(recipe: Recipe) -> Cost:
    size = recipe.scaled(WEB_SIZE)
    pixels = min(size) ** 2 if recipe.resize_mode == "center_crop" else math.prod(size)
    return Cost(WEB_BYTES_PER_PIXEL * pixels + OVERHEAD_BYTES, WEB_SECONDS)


def local_cost(rows: Iterable[Row], read: Callable[[str], bytes], recipe: Recipe) -> Cost:
    """Measured on the first few images."""
    sizes, times = [], []
    for row in islice((row for row in islice(rows, 1000) if not row.problem), TRIAL_ROWS):
        with suppress(BadImage, Unreadable):
            started = time.perf_counter()
            sizes.append(len(prepare_jpeg(read(row.location), recipe)[0]))
            times.append(time.perf_counter() - started)
    if not sizes:
        return web_cost(recipe)
    typical = sorted(times)[(len(times) - 1) // 2]  # not the mean: the first pays for imports
    return Cost(sum(sizes) / len(sizes) + OVERHEAD_BYTES, typical + OVERHEAD_SECONDS)


def announce_fetch(source: Source, out: Output, rows: int, retries: int, cost: Cost, workers: int) -> None:
    """Print the estimate for those of `rows` that are not yet done, and refuse what cannot fit."""
    plan = Plan.of(out)
    shards = plan.first_tries()
    kept = [number for number in shards if out.shard(number).is_finished()]
    if not out.manifest.revisions:  # a run that has only failed starts afresh
        kept = [number for number in kept if stores_any(out.shard(number))]
    done = sum(len(shards[number]) for number in kept)
    left = max(rows - done, 0) + retries
    announce(
        f"Fetching {left:,} images of {source.name}",
        out.path,
        disk_bytes=left * cost.disk_bytes + (0 if shards else source.download_bytes),
        seconds=left * cost.seconds / workers,
        rows=None if done < plan.rows else left,  # a run that has begun cannot be given a lower limit
        rows_done=done,
    )
