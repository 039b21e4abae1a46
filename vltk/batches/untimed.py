"""Times for subtitles that were stored without any, as VIOLIN's are."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.durations import durations_of
from vltk.batches.streams import Layout
from vltk.store.artifact import Artifact
from vltk.store.shards import Shard


def timed_lines(dataset: Artifact, shard: Shard, columns: list[str]) -> pa.Table:
    """A video's untimed lines share its length equally, in their order, so that each has its own frames."""
    lines = dataset.table_in(shard, "subtitles", columns)
    if not lines["start"].null_count:
        return lines
    owners = pc.list_element(lines["media"], 0).combine_chunks().dictionary_encode().indices.to_numpy()
    videos = Layout(np.bincount(owners))
    places, counts = videos.positions[owners.argsort(kind="stable").argsort()], videos.lengths[owners]
    return _filled(lines, dataset, shard, places / counts, (places + 1) / counts)


def throughout(lines: pa.Table, dataset: Artifact, shard: Shard) -> pa.Table:
    """Each untimed line of a shard lasts as long as its video."""
    return _filled(lines, dataset, shard, 0, 1) if lines["start"].null_count else lines


def _filled(lines: pa.Table, dataset: Artifact, shard: Shard, *shares: np.ndarray | float) -> pa.Table:
    """`shares` of their videos' lengths are the starts, and then the ends."""
    durations = durations_of(lines, dataset.stored_in(shard, ["key", "duration"]))
    for name, share in zip(("start", "end"), shares, strict=True):
        times = pc.coalesce(lines[name], pa.array(share * durations, from_pandas=True))
        lines = lines.set_column(lines.column_names.index(name), name, times)
    return lines
