"""Indexing foreign tars, filtering and importing features, each beside the script that people write for it.

    VLTK_TEST_DATA=../shared/data python benchmarks/filter_import.py --images 7000 --regions-of 2000

vltk's times are those of the whole command. The scripts are timed after their imports, and do less: the first
two write no index, and the last writes nothing.
"""

import argparse
import base64
import csv
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import webdataset
from PIL import Image

from vltk.media.perceptual import near_pairs

SHARD_SIZE, REGIONS, WIDTH = 875, 36, 2048


def write_tars(photos: list[Path], folder: Path) -> list[str]:
    folder.mkdir()
    for start in range(0, len(photos), SHARD_SIZE):
        with (folder / f"{start:06d}.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
            for number, photo in enumerate(photos[start : start + SHARD_SIZE], start):
                fields = {"image_id": number, "caption": "a dog runs", "similarity": number % 100 / 100}
                tar.write(
                    {
                        "__key__": f"{number:09d}",
                        "jpg": photo.read_bytes(),
                        "txt": "a dog runs",
                        "json": fields,
                    }
                )
    return sorted(map(str, folder.iterdir()))


def write_tsv(photos: list[Path], count: int, path: Path) -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 400, REGIONS), rng.random(REGIONS, np.float32)] * 2
    arrays += [np.tile(np.float32([1, 1, 50, 50]), (REGIONS, 1)), rng.random((REGIONS, WIDTH), np.float32)]
    *labels, boxes, features = (base64.b64encode(array.tobytes()).decode() for array in arrays)
    with path.open("w") as file:
        for number in rng.permutation(len(photos))[:count]:
            width, height = Image.open(photos[number]).size
            print(number, height, width, *labels, REGIONS, boxes, features, sep="\t", file=file)


def read_through(tars: list[str]) -> None:
    for sample in webdataset.WebDataset(tars, shardshuffle=False):
        Image.open(io.BytesIO(sample["jpg"])).load()


def drop_equal_hashes(tars: list[str], target: Path) -> None:
    seen = set()
    with target.open("wb") as file, webdataset.TarWriter(file) as tar:
        for sample in webdataset.WebDataset(tars, shardshuffle=False):
            grey = (
                Image.open(io.BytesIO(sample["jpg"])).convert("L").resize((32, 32), Image.Resampling.LANCZOS)
            )
            low = cv2.dct(np.asarray(grey, np.float32))[:8, :8]
            if (bits := (low > np.median(low)).tobytes()) not in seen:
                seen.add(bits)
                tar.write({name: sample[name] for name in ("__key__", "jpg", "txt", "json")})


def decode_tsv(path: Path) -> None:
    csv.field_size_limit(sys.maxsize)
    with path.open() as file:
        for cells in csv.reader(file, delimiter="\t"):
            for cell in (*cells[3:7], *cells[8:]):
                np.frombuffer(base64.b64decode(cell), np.float32)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=7000)
    parser.add_argument("--regions-of", type=int, default=2000, help="how many images have a line in the TSV")
    parser.add_argument("--hashes", type=int, default=3_000_000, help="random ones, to search for near pairs")
    options = parser.parse_args()
    photos = sorted(Path(os.environ["VLTK_TEST_DATA"], "flickr8k").rglob("*.jpg"))[: options.images]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def vltk(*arguments: object) -> None:
            command = [sys.executable, "-m", "vltk", *map(str, arguments)]
            subprocess.run(
                command, check=True, capture_output=True, env=os.environ | {"VLTK_HOME": f"{name}/out"}
            )

        data, tsv = folder / "tars", folder / "features.tsv"
        tars = write_tars(photos, data)
        write_tsv(photos, options.regions_of, tsv)
        times = {
            "index": (seconds(vltk, "fetch", data), seconds(read_through, tars)),
            "filter --duplicates near": (
                seconds(vltk, "filter", data, "--duplicates", "near"),
                seconds(drop_equal_hashes, tars, folder / "kept.tar"),
            ),
            "import": (seconds(vltk, "import", tsv, "--data", data), seconds(decode_tsv, tsv)),
        }
    print(f"{len(photos):,} images, {min(options.regions_of, len(photos)):,} of them with regions")
    for work, (ours, script) in times.items():
        print(f"{work:26} vltk {ours:6.2f} s   script {script:6.2f} s   {script / ours:4.1f}x")
    hashes = np.random.default_rng(0).integers(0, 2**64, options.hashes, dtype=np.uint64)
    print(f"near pairs among {options.hashes:,} hashes: {seconds(near_pairs, hashes, 4):.2f} s")


if __name__ == "__main__":
    main()
