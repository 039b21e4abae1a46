"""Turning one shard of a dataset into one shard of features."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vltk.features.given_boxes import GivenBoxes
from vltk.features.interface import Arrays, BadSample, Extractor, Plan, Row, Sample, member_types
from vltk.features.threads import map_on_cores
from vltk.jobs.local import report_progress
from vltk.store.members import place_columns
from vltk.store.shards import BORROWED, MEMBERS, SUCCESS, Shard

FAILED = "failed_to_extract"
INDEX = pa.schema(
    [
        ("key", pa.string()),
        ("sha256", pa.string()),
        ("status", pa.string()),
        ("error_message", pa.string()),
        ("rows", pa.int32()),
        ("tags", pa.list_(pa.string())),
        (BORROWED, pa.string()),
    ]
)

Entry = tuple[Row, dict[str, bytes]]  # a row of the features' index, and its members

HALF_OVERFLOW = 65_520  # the least that rounds to infinity
# torch converts several times faster than NumPy, but every call of its waits for the other threads.
FEW_VALUES = 4096


@dataclass(frozen=True)
class ShardJob:
    source: Shard
    target: Shard
    plan: Plan
    details: dict[str, Any]
    recipe: str  # all that decides a sample's arrays
    given: GivenBoxes | None
    borrowed: pa.Table  # the index rows of the samples whose features lie in another artifact
    replaced: set[str]  # the keys of the samples that are left out, since an update has replaced them
    device: torch.device
    dtype: torch.dtype
    cores: int


@lru_cache(maxsize=1)
def load_extractor(plan: Plan, device: torch.device, dtype: torch.dtype) -> Extractor:
    """Once for each process, and on a core of its own like the work that follows."""
    [extractor] = map_on_cores(partial(plan.load, dtype=dtype), [device], cores=1)
    return extractor


def samples_in(shard: Shard, rows: Iterable[Row], media: str) -> Iterator[Sample]:
    offset, size = place_columns(MEMBERS[media])
    for row in rows:
        if row["status"] == SUCCESS:
            yield Sample(row, shard.tar_of(row.get(BORROWED)), row[offset], row[size])


def extract_shard(job: ShardJob) -> None:
    extensions = [f"{member}.npy" for member in job.details["widths"]]
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),  # or CUDA's fp32 keeps only 10 bits
        job.target.writer(INDEX, extensions, job.source) as writer,
    ):
        # The shard is then the same input to a model whether it borrows its features or holds them.
        writer.recipe = hashlib.sha256((job.recipe + job.source.digest()).encode()).hexdigest()
        for row in job.borrowed.to_pylist():
            writer.add(row)
        report_progress(len(job.borrowed))
        skipped = job.replaced.union(job.borrowed["key"].to_pylist())
        rows = (row for row in job.source.index().to_pylist() if row["key"] not in skipped)
        for row, members in entries(job, samples_in(job.source, rows, job.plan.media)):
            writer.add(row, members)
            report_progress()


def entries(job: ShardJob, samples: Iterable[Sample]) -> Iterator[Entry]:
    box_rows = job.given.rows_by_image() if job.given else {}
    annotations: dict[str, Arrays] = {}
    usable = []
    for sample in samples:
        key = sample.row["key"]
        try:
            annotations[key] = job.given.arrays(box_rows.get(key, [])) if job.given else {}
        except BadSample as error:
            yield failed(sample.row, error)
        else:
            usable.append(sample._replace(boxes=annotations[key].get("boxes")))
    if not usable:
        return

    def entry(sample: Sample, found: Arrays | BadSample) -> Entry:
        if isinstance(found, BadSample):
            return failed(sample.row, found)
        return stored(sample.row, found | annotations[sample.row["key"]], job.details)

    yield from load_extractor(job.plan, job.device, job.dtype).run(usable, job.cores, entry)


def stored(row: Row, arrays: Arrays, details: dict[str, Any]) -> Entry:
    members = {}
    for member, dtype in member_types(details).items():
        if not len(array := arrays[member]):
            return failed(row, BadSample("the model gave no rows"))
        if dtype == np.float16:
            if not -HALF_OVERFLOW < float(array.min()) <= float(array.max()) < HALF_OVERFLOW:
                return failed(row, BadSample(f"the model gave {member} that half precision cannot hold"))
            if array.size > FEW_VALUES:
                array = torch.from_numpy(array).half().numpy()
        file = io.BytesIO()
        np.save(file, np.ascontiguousarray(array, dtype))
        members[f"{member}.npy"] = file.getvalue()
    entry = {"key": row["key"], "sha256": row.get("sha256"), "status": SUCCESS, "rows": len(array)}
    if "classes" in details["widths"]:
        names, classes = details["classes"], arrays["classes"]
        entry["tags"] = [names[scores.argmax()] if scores.any() else "" for scores in classes]
    return entry, members


def failed(row: Row, error: BadSample) -> Entry:
    identity = {"key": row["key"], "sha256": row.get("sha256")}
    return identity | {"status": FAILED, "error_message": str(error), "rows": 0}, {}
