"""The share of VIOLET's training step that is spent waiting for frames.

    python benchmarks/raw_frames.py [--size SIZE...] [--steps N] [--batch-size B] [--ways N...]

It pretrains on the clips in $VLTK_TEST_DATA/videos/msrvtt, with a caption each so that no batch shares any
decoding. So few clips would all stay in memory after one epoch: that is turned off, but for one run.
Decoders that work ahead take cores from the step, which shows as its time over that with frames in memory.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np

import vltk
from vltk.allocator import reuse_freed_memory
from vltk.batches import raw_frames
from vltk.progress import show_table
from vltk.train.logs import Log

# The bytes of frames that are kept, and the loader's workers.
WAYS = {"decoded in the step": (0, 0), "decoded ahead": (0, 2), "in memory": (1 << 30, 2)}


class Enough(Exception):
    """It ends a run, whose model nobody wants."""


def fetch_clips(folder):
    clips = Path(os.environ["VLTK_TEST_DATA"], "videos/msrvtt")
    (copies := folder / "clips").mkdir()
    for sentence in json.loads((clips / "captions.json").read_text())["sentences"]:
        shutil.copy(clips / f"{sentence['video_id']}.mp4", copies)
        (copies / f"{sentence['video_id']}.txt").write_text(sentence["caption"])
    return vltk.fetch(copies, output=folder / "dataset"), len(list(copies.glob("*.mp4")))


def measure(dataset, kept, workers, warming, steps, **options):
    """The seconds of a step, and those of them spent waiting."""
    waits = []

    @contextmanager
    def waiting(_):
        started = time.perf_counter()
        yield
        waits.append((started, time.perf_counter() - started))
        if len(waits) > warming + steps:
            raise Enough

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(raw_frames, "KEPT_BYTES", kept),
        patch.object(Log, "waiting_for_data", waiting),
        redirect_stderr(StringIO()),
        suppress(Enough),
    ):
        options |= {"steps": warming + steps + 1, "loader_workers": workers, "output": Path(folder, "model")}
        vltk.pretrain(dataset, arch="violet", **options)
    starts, seconds = np.array(waits[warming:]).T
    return (starts[-1] - starts[0]) / steps, seconds[:-1].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", nargs="+", default=["tiny", "small"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument(
        "--ways", type=int, nargs="+", default=range(len(WAYS)), help="by their numbers, from 0"
    )
    arguments, rows = parser.parse_args(), []
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        dataset, clips = fetch_clips(Path(folder))
        for size in arguments.size:
            for way, (kept, workers) in (list(WAYS.items())[number] for number in arguments.ways):
                # Past the batches in hand.
                warming = clips // arguments.batch_size + 1 if kept else workers + 1
                options = {"size": size, "batch_size": arguments.batch_size}
                step, wait = measure(dataset, kept, workers, warming, arguments.steps, **options)
                rows.append([size, way, f"{1000 * step:,.0f}", f"{wait / step:.1%}"])
    show_table(["size", "frames", "ms a step", "waiting"], rows)


if __name__ == "__main__":
    main()
