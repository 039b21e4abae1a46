"""Accounts of an extraction's rows: which are left, what they will need, and how they came out."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.features.given_boxes import GivenBoxes
from vltk.features.interface import Extent, Plan, member_types
from vltk.progress import say
from vltk.store.artifact import Artifact
from vltk.store.shards import SUCCESS, Shard, replaced_by, survey_loans

MEMBER_OVERHEAD_BYTES = 900  # the tar's header and padding, and the array's header


def replaced_rows(source: Artifact, shards: list[Shard], revisions: list[int]) -> dict[Shard, set[str]]:
    """Each shard's keys that an update has replaced, and that no revision of the features will show.

    A shard that is made again belongs to an earlier revision, whose models still read the rows it had then.
    """
    found: dict[Shard, set[str]] = {}
    for start, count in pairwise([0, *revisions, len(source.shards)]):
        own = [shard for shard in shards if start <= shard.number < count]
        later = replaced_by(source.shards[:count]) if own else {}
        for shard in own:
            keys = shard.index(["key"])["key"].to_pylist() if later else ()
            found[shard] = {key for key in keys if later.get(key, 0) > shard.number}
    return found


def without(rows: pa.Table, keys: Iterable[str]) -> pa.Table:
    return rows.filter(~pc.field("key").isin(pa.array(keys, pa.string())))


def extents_left(borrowed: dict[Shard, pa.Table], replaced: dict[Shard, set[str]]) -> Counter[Extent]:
    """Of the samples in these shards whose features must be computed."""
    found: Counter[Extent] = Counter()
    survey_loans(list(borrowed))
    for shard, lent in borrowed.items():
        shard.require_loans()
        stored = without(shard.stored(["key", *Extent._fields]), [*lent["key"].to_pylist(), *replaced[shard]])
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
