"""Opening an artifact and reading shuffled samples, from SeaweedFS on loopback with a delay on each request.

    python -m benchmarks.store [--shards 1000] [--samples 2048] [--latency-ms 20]

The server and the relay that delays and counts requests run on the same cores as the reader.
open: what `pretrain` does with a dataset's indexes before its first batch, in a new process.
read: one epoch in the training order, of samples as large as 36 x 2048 half-precision features.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from tests.object_store import BUCKET, client, object_store
from vltk.batches.order import batch_examples
from vltk.store.artifact import Artifact
from vltk.store.output import Output
from vltk.store.samples import Samples

INDEX = pa.schema(dict.fromkeys(("key", "status", "split", "sha256"), pa.string()))
SAMPLE_BYTES, BATCH = 36 * 2048 * 2, 64


def write(folder, shards, rows, size):
    out, rng = Output("dataset", "made-up", {}, folder=folder), np.random.default_rng(0)
    with out.writing():
        for number in range(shards):
            keys = [f"{number * rows + row:09d}" for row in range(rows)]
            with out.shard(number).writer(INDEX, ["jpg"]) as writer:
                for key in keys:
                    row = {"key": key, "status": "success", "split": "train", "sha256": rng.bytes(32).hex()}
                    writer.add(row, {"jpg": rng.bytes(size)})
                media, splits = [[key] for key in keys], ["train"] * rows
                writer.tables["captions"] = pa.table(
                    {"id": keys, "media": media, "split": splits, "caption": keys}
                )
        out.finish({}, shards=shards)
    client().put(f"{folder}/", f"{BUCKET}/{folder.name}/", recursive=True, batch_size=16)
    return folder, f"{BUCKET}/{folder.name}"


def open_for_training(path):
    from vltk.batches.mixture import read_mixture

    started = time.perf_counter()
    dataset = Artifact.open(path)
    Output("model", "made-up", {}, [dataset])
    read_mixture([dataset], "train", None)
    Samples(dataset, ["jpg"])
    return f"{time.perf_counter() - started:.1f} s"


def read_epoch(path, room_gb=""):
    os.environ["VLTK_READ_AHEAD_GB"] = room_gb
    samples, started = Samples(Artifact.open(path), ["jpg"]), time.perf_counter()
    for step in range(len(samples) // BATCH):
        samples.read(batch_examples(len(samples), BATCH, 0, step))
    rate = len(samples) / (time.perf_counter() - started)
    return f"{rate:,.0f} samples/s, {psutil.Process().memory_info().rss / 1e6:.0f} MB resident"


def read_one_by_one(path):
    store, started = client(), time.perf_counter()
    for number in range(BATCH):
        store.cat_file(f"{path}/00000.tar", start=number * SAMPLE_BYTES, end=(number + 1) * SAMPLE_BYTES)
    return f"{BATCH / (time.perf_counter() - started):,.0f} samples/s"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shards", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--latency-ms", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, object_store(Path(scratch)) as relay:
        os.environ["VLTK_HOME"] = f"{scratch}/home"
        many_near, many_far = write(Path(scratch, "many"), options.shards, 10, 100)
        _, large = write(Path(scratch, "large"), 4, options.samples // 4, SAMPLE_BYTES)
        for name, *call in [
            ("open, disk", open_for_training, many_near),
            ("open, store", open_for_training, many_far),
            ("read, store", read_epoch, large),
            ("read, store, no room to read ahead", read_epoch, large, "0"),
            ("read, store, s3fs one at a time", read_one_by_one, large),
        ]:
            relay.reset()
            relay.latency = options.latency_ms / 1000
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                result = pool.submit(*call).result()
            print(
                f"{name:36} {result}, {len(relay.requests):,} requests, {relay.tar_bytes / 1e6:.0f} MB read"
            )


if __name__ == "__main__":
    main()
