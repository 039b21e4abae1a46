"""What `fetch` tells the user: the estimate before, and what was stored or failed after."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow.parquet as pq

from vltk.download.policy import PRIVATE_ADDRESS, TEMPORARY
from vltk.errors import VltkError
from vltk.media.images import BadImage, prepare_jpeg
from vltk.progress import say, show_table
from vltk.sources.source import Row, Unreadable
from vltk.stages.fetch_plan import Ledger
from vltk.stages.fetch_shards import TABLES
from vltk.store.shards import Shard

TRIAL_ROWS = 6
OVERHEAD_BYTES, OVERHEAD_SECONDS = 3500, 0.0005  # a sample's tar headers, text and index row
# Before anything is downloaded these can only be typical figures.
WEB_BYTES_PER_SQUARE_PIXEL, WEB_SHORT_SIDE, WEB_SECONDS = 0.4, 800, 0.01


@dataclass(frozen=True)
class Cost:
    """Of one image, on one core."""

    disk_bytes: float
    seconds: float


def web_cost(image_size: int) -> Cost:
    return Cost(
        WEB_BYTES_PER_SQUARE_PIXEL * min(image_size, WEB_SHORT_SIDE) ** 2 + OVERHEAD_BYTES, WEB_SECONDS
    )


def local_cost(rows: Iterable[Row], read: Callable[[str], bytes], image_size: int) -> Cost:
    """Measured on the first few images."""
    sizes, times = [], []
    for row in islice((row for row in islice(rows, 1000) if not row.problem), TRIAL_ROWS):
        with suppress(BadImage, Unreadable):
            started = time.perf_counter()
            sizes.append(len(prepare_jpeg(read(row.location), image_size)[0]))
            times.append(time.perf_counter() - started)
    if not sizes:
        return web_cost(image_size)
    typical = sorted(times)[(len(times) - 1) // 2]  # not the mean: the first pays for imports
    return Cost(sum(sizes) / len(sizes) + OVERHEAD_BYTES, typical + OVERHEAD_SECONDS)


def counts(ledger: Ledger, shards: list[Shard]) -> dict[str, Any]:
    """For the manifest."""
    failures = ledger.failures
    examples = {
        name: sum(
            pq.read_metadata(path).num_rows for shard in shards if (path := shard.table_path(name)).exists()
        )
        for name in TABLES
    }
    return {
        "rows": ledger.stored + sum(failures.values()),
        "images": ledger.stored,
        "splits": dict(ledger.splits.most_common()),
        "tables": {name: count for name, count in examples.items() if count},
        "failures": failures,
    }


def summarise(totals: dict[str, Any], ledger: Ledger) -> None:
    splits = ", ".join(f"{name} {count:,}" for name, count in totals["splits"].items())
    tables = ", ".join(f"{name} {count:,}" for name, count in totals["tables"].items()) or "none"
    say(f"Stored {totals['images']:,} of {totals['rows']:,} images ({splits}). Tables: {tables}.")
    failures = totals["failures"]
    if failures:
        rows = [(name, f"{count:,}", _printable(ledger.examples[name])) for name, count in failures.items()]
        show_table(("Failure", "Rows", "Example"), rows)
    if temporary := sum(count for name, count in failures.items() if name in TEMPORARY):
        say(f"{temporary:,} of these may pass: run the same command again to retry them.")
    if PRIVATE_ADDRESS in failures:
        say("If you trust the list, --allow-private fetches from private addresses too.")


def too_many_failures(ledger: Ledger, *, stopped_early: bool) -> VltkError:
    failures = ledger.failures
    commonest, count = next(iter(failures.items()))
    tried = ledger.stored + sum(failures.values())
    if commonest == PRIVATE_ADDRESS:
        cure = "pass --allow-private if you trust the list"
    elif stopped_early:
        cure = "put that right, or run the same command again to go on regardless"
    elif commonest in TEMPORARY:
        cure = "check the network and run the same command again"
    else:
        cure = "check that the source is the one you meant"
    outcome = (
        f"Stopped, with {ledger.stored:,} usable images" if stopped_early else "There is no usable image"
    )
    example = _printable(ledger.examples[commonest])
    return VltkError(
        f"{outcome} in {tried:,} rows, of which {count:,} failed as {commonest} ({example}): {cure}."
    )


def _printable(text: str) -> str:
    """A stranger's URL must not send escape codes to the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
