"""Reading one member of all a shard's samples as a single array, for a scan over an artifact."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from vltk.store.artifact import Artifact
from vltk.store.members import open_tar, place_columns, read_range
from vltk.store.shards import BORROWED, Shard


def read_rows(
    features: Artifact, shard: Shard, member: str, dtype: np.dtype, columns: Sequence[str]
) -> tuple[pa.Table, np.ndarray]:
    """The samples' `columns`, each repeated for every row of its member, and those [rows, width].

    Each tar is read in one piece, so this suits small members.
    """
    offset, size = place_columns(member)
    index = features.stored_in(shard, list(dict.fromkeys([*columns, "rows", BORROWED, offset, size])))
    shard.require_loans()
    row_bytes = features.manifest.details["widths"][member] * dtype.itemsize
    counts = index["rows"].to_numpy()
    owners = np.repeat(np.arange(len(index)), counts)
    ends = (index[offset].to_numpy() + index[size].to_numpy())[owners]  # the rows end a member
    starts = ends - (counts.cumsum()[owners] - np.arange(len(owners))) * row_bytes
    tars = index[BORROWED].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    rows = np.empty((len(owners), row_bytes), np.uint8)
    for number, name in enumerate(tars.dictionary.to_pylist()):
        its = tars.indices.to_numpy()[owners] == number
        first, last = int(starts[its].min()), int(ends[its].max())
        with open_tar(shard.tar_of(name)) as tar:
            data = np.frombuffer(read_range(tar, first, last - first), np.uint8)
        rows[its] = np.lib.stride_tricks.sliding_window_view(data, row_bytes)[starts[its] - first]
    return index.select(columns).take(owners), rows.view(dtype)
