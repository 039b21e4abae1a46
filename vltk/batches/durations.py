"""How long the video of each example is."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def durations_of(rows: pa.Table, index: pa.Table) -> np.ndarray:
    """[rows] seconds, from an index's `key` and `duration`. NaN for a row that has no video."""
    media, durations = rows["media"].combine_chunks(), np.full(len(rows), np.nan)
    known = index["duration"].cast(pa.float64()).take(pc.index_in(media.flatten(), index["key"]))
    durations[pc.list_parent_indices(media).to_numpy()] = known.to_numpy()
    return durations
