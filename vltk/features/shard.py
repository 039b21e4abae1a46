"""Turning one shard of a dataset into one shard of features."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from vltk.features.given_boxes import BadBoxes, GivenBoxes
from vltk.features.interface import Arrays, Extractor, Plan, Size
from vltk.features.threads import map_on_cores
from vltk.jobs.local import report_progress
from vltk.media.images import BadImage, decode_image
from vltk.store.shards import SUCCESS, Shard

FAILED = "failed_to_extract"
INDEX = pa.schema(
    [
        ("key", pa.string()),
        ("sha256", pa.string()),
        ("status", pa.string()),
        ("error_message", pa.string()),
        ("rows", pa.int32()),
    ]
)

Row = dict[str, Any]


class Sample(NamedTuple):
    row: Row  # in the dataset's index
    jpeg: bytes
    box_rows: list[Row]  # in its boxes table


@dataclass(frozen=True)
class ShardJob:
    source: Shard
    target: Shard
    plan: Plan
    members: tuple[str, ...]
    given: GivenBoxes | None
    device: torch.device
    dtype: torch.dtype
    cores: int


@lru_cache(maxsize=1)
def load_extractor(plan: Plan, device: torch.device, dtype: torch.dtype) -> Extractor:
    """Once for each process, and on a core of its own like the work that follows."""
    [extractor] = map_on_cores(partial(plan.load, dtype=dtype), [device], cores=1)
    return extractor


def extract_shard(job: ShardJob) -> None:
    extractor = load_extractor(job.plan, job.device, job.dtype)
    work = partial(extract_batch, extractor, job.given)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),  # or CUDA's fp32 keeps only 10 bits
        job.target.writer(INDEX, [f"{member}.npy" for member in job.members], job.source) as writer,
    ):
        for results in map_on_cores(work, batches_of_one_size(job, extractor), job.cores):
            for row, members in results:
                writer.add(row, members)
            report_progress(len(results))


def batches_of_one_size(job: ShardJob, extractor: Extractor) -> Iterator[list[Sample]]:
    box_rows = job.given.rows_by_image() if job.given else {}
    waiting: dict[Size, list[Sample]] = defaultdict(list)
    for row, jpeg in job.source.members("jpg"):
        size = job.plan.input_size((row["height"], row["width"]))
        waiting[size].append(Sample(row, jpeg, box_rows.get(row["key"], [])))
        if len(waiting[size]) == extractor.batch_size(size):
            yield waiting.pop(size)
    yield from waiting.values()


def extract_batch(
    extractor: Extractor, given: GivenBoxes | None, samples: list[Sample]
) -> list[tuple[Row, dict[str, bytes]]]:
    """Each sample's index row and members."""
    results: list[tuple[Row, dict[str, bytes]]] = []
    rows, images, annotations = [], [], []
    for row, jpeg, box_rows in samples:
        try:
            annotation, image = given.arrays(box_rows) if given else {}, decode_image(jpeg)
        except (BadBoxes, BadImage) as error:
            results.append(failed(row, str(error)))
        else:
            rows.append(row)
            images.append(image)
            annotations.append(annotation)
    computed = extractor(images, [annotation["boxes"] for annotation in annotations if annotation])
    for row, arrays, annotation in zip(rows, computed, annotations, strict=True):
        results.append(stored(row, arrays | annotation))
    return results


def stored(row: Row, arrays: Arrays) -> tuple[Row, dict[str, bytes]]:
    members = {}
    for member, array in arrays.items():
        if not np.abs(array).max() <= np.finfo(np.float16).max:  # false for NaN as well
            return failed(row, f"the model gave {member} that half precision cannot hold")
        file = io.BytesIO()
        np.save(file, torch.from_numpy(array).half().numpy())  # torch converts several times faster
        members[f"{member}.npy"] = file.getvalue()
    rows = len(arrays["features"])
    return {"key": row["key"], "sha256": row["sha256"], "status": SUCCESS, "rows": rows}, members


def failed(row: Row, message: str) -> tuple[Row, dict[str, bytes]]:
    return {
        "key": row["key"],
        "sha256": row["sha256"],
        "status": FAILED,
        "error_message": message,
        "rows": 0,
    }, {}
