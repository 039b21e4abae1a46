"""Examples whose times lie outside their videos, as milliseconds and frame numbers do."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.durations import durations_of
from vltk.batches.examples import Examples
from vltk.batches.mixture import dataset_of
from vltk.errors import VltkError
from vltk.metrics.steps import latest_end
from vltk.progress import say
from vltk.sources.tables import SPAN, columns_of
from vltk.store.artifact import Artifact


def require_times_inside(data: Artifact, table: str) -> None:
    """Of a user's own rows. If some are in another unit, so are those that happen to fit."""
    dataset = dataset_of(data)
    times = _time_columns(dataset, table)
    if times and any(one.manifest.options.get("source") == "rows" for one in dataset.lineage()):
        rows = dataset.table(table, ["id", "media", *times])
        if fault := _outside(dataset, rows, times)[1]:
            raise VltkError(
                f"{fault}: write times as seconds or clock times from the video's start, and fetch it again."
            )


def inside_videos(examples: Examples, data: Artifact, table: str) -> Examples:
    """Those that can be trained on. A published dataset has a few others, which a user cannot correct."""
    if not (times := _time_columns(dataset := dataset_of(data), table)):
        return examples
    is_outside, fault = _outside(dataset, examples.table, times)
    if fault:
        say(f"{fault}. They are left out.")
    return examples.where(~is_outside)


def _time_columns(dataset: Artifact, table: str) -> list[str]:
    if dataset.media != "video":
        return []
    return ["starts", "ends"] if table == "steps" else ["start", "end"] * (SPAN[0] in columns_of(table))


def _outside(dataset: Artifact, rows: pa.Table, times: list[str]) -> tuple[np.ndarray, str]:
    """Whether each row has such a time, and words about those that have."""
    durations = durations_of(rows, dataset.stored(["key", "duration"]))
    starts, ends = (_latest(rows[name].combine_chunks()) for name in times)
    is_outside = (starts >= durations) | (ends > latest_end(durations))
    if not is_outside.any():
        return is_outside, ""
    at = int(is_outside.argmax())
    return is_outside, (
        f"The times of {is_outside.sum():,} of {len(rows):,} examples lie outside their videos, as "
        f"{starts[at]:g} to {ends[at]:g} s does in {rows['id'][at].as_py()!r}, "
        f"whose video lasts {durations[at]:g} s"
    )


def _latest(times: pa.Array) -> np.ndarray:
    """[rows], or NaN."""
    if not pa.types.is_list(times.type):
        return times.to_numpy(zero_copy_only=False)
    latest = np.full(len(times), np.nan)
    np.fmax.at(
        latest, pc.list_parent_indices(times).to_numpy(), times.flatten().to_numpy(zero_copy_only=False)
    )
    return latest
