"""The processor time and peak memory of `vltk report`, for datasets of more and more rows.

    python benchmarks/report.py

Sixteen shapes are repeated under new keys and captions, in shards of 2,000. A fifth of the rows are made to
have failed, on 5,000 hosts.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import vltk
from vltk.store.shards import CHECKSUMS_KEY, Shard

SHARD_ROWS = 2000


def repeated(seed: vltk.Artifact, rows: int, folder: Path) -> Path:
    first, random = seed.shards[0], np.random.default_rng(0)
    index = first.index()
    index = index.take(np.arange(SHARD_ROWS) % len(index))
    (folder / "tables" / "captions").mkdir(parents=True)
    is_lost = np.arange(SHARD_ROWS) % 5 == 0
    for number in range(rows // SHARD_ROWS):
        shard = Shard(folder, number)
        keys = pc.utf8_lpad(pa.array(np.arange(SHARD_ROWS) + number * SHARD_ROWS).cast(pa.string()), 9, "0")
        hosts = pa.array(random.zipf(1.3, SHARD_ROWS) % 5000).cast(pa.string())
        changes = {
            "key": keys,
            "url": pc.binary_join_element_wise("https://host", hosts, ".test/photos/", keys, ".jpg", ""),
            "status": pc.if_else(is_lost, "failed_to_download", "success"),
            "failure": pc.if_else(is_lost, "http_404", pa.scalar(None, pa.string())),
        }
        own = pa.table({name: changes.get(name, index[name]) for name in index.column_names})
        files = f'{{"tables/captions/{shard.index_path.name}": ""}}'
        pq.write_table(own.replace_schema_metadata({CHECKSUMS_KEY: files}), shard.index_path)
        media = pa.ListArray.from_arrays(np.arange(SHARD_ROWS + 1, dtype=np.int32), keys)
        captions = pc.binary_join_element_wise(index["caption"], keys, " ")
        table = pa.table({"id": keys, "media": media, "split": index["split"], "caption": captions})
        pq.write_table(table.filter(~is_lost), shard.table_path("captions"))
        shard.tar_path.symlink_to(first.tar_path)
    counts = {"rows": rows, "success": rows * 4 // 5, "tables": {"captions": rows * 4 // 5}}
    replace(seed.manifest, revisions=[rows // SHARD_ROWS], counts=counts).write(folder)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLTK_HOME"] = scratch
        seed = vltk.Artifact.open(vltk.fetch("shapes", limit=16, workers=1))
        for rows in (10_000, 1_000_000, 4_000_000):
            command = [sys.executable, "-m", "vltk", "report", repeated(seed, rows, Path(scratch, str(rows)))]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            page, usage = Path(process.stdout.read().strip()), os.wait4(process.pid, 0)[2]
            print(
                f"{rows:>9,} rows: {usage.ru_utime + usage.ru_stime:.1f} s, "
                f"{usage.ru_maxrss / 1000:,.0f} MB, a page of {page.stat().st_size / 1000:,.0f} kB"
            )
