"""The training loader beside the stock webdataset pipeline, and its start on millions of rows.

    python benchmarks/loader.py speed PHOTO_FOLDER [--images 2000] [--batch-size 256]
    python benchmarks/loader.py scale [--rows 1000000 10000000]

speed: both read the same shards from the page cache, shuffle, tokenise the caption and give batches of
tensors: 36 x 2048 features with their boxes and class scores, or CLIP's 224-pixel squares. Each side has the
number of workers that suits it best, and no start-up is timed. Features are random, in the real shapes.

scale: the time and peak memory of a new process up to its first batch. The dataset's rows have distinct keys,
hashes and captions, but their pictures are one small file, so that it fits a disk.
"""

import argparse
import io
import os
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import webdataset
from PIL import Image

import vltk
from vltk.allocator import reuse_freed_memory
from vltk.batches.examples import Examples
from vltk.batches.loader import Loader
from vltk.batches.mixture import read_mixture
from vltk.batches.order import Order
from vltk.batches.tokenizer import Tokenizer
from vltk.jobs.local import worker_count
from vltk.stages.model_inputs import visual_source
from vltk.store.members import place_columns
from vltk.store.output import Output
from vltk.store.shards import SUCCESS
from vltk.systems.dual.clip import PRESETS, Clip
from vltk.systems.system import DataShape

WIDTHS = {"features": 2048, "boxes": 4, "classes": 80}
PRESET = PRESETS["base"]
SHARD_ROWS = 10_000
SECONDS = 4  # of each measurement


def vltk_batches(path, batch_size, workers):
    reuse_freed_memory()
    artifact, tokenizer = vltk.Artifact.open(path), Tokenizer.load(PRESET.tokenizer)
    with torch.device("meta"):
        model = Clip(PRESET, tokenizer, DataShape())
    (part,) = read_mixture([artifact], "train", None)
    source = visual_source([artifact], model, worker_count())
    loader = Loader(
        Examples.concat([part.training]),
        source,
        tokenizer,
        20,
        [],
        torch.device("cpu"),
        artifact.kind == "features",
    )
    return loader.training(Order([len(part.training)], [1], ["pairs"], batch_size, 0), 0, workers)


def webdataset_batches(path, batch_size, workers):
    """Pixels stay bytes, as vltk's do, which spares the peer its usual conversion to floats."""
    from torchvision.transforms import v2

    artifact, tokenizer = vltk.Artifact.open(path), Tokenizer.load(PRESET.tokenizer).backend
    tokenizer.enable_truncation(20)
    tokenizer.enable_padding()
    tars = [str(shard.tar_path) for shard in artifact.shards]
    samples = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).shuffle(200, initial=200)
    if artifact.kind == "features":
        samples = samples.decode().to_tuple("txt", *(f"{name}.npy" for name in WIDTHS))
    else:
        resize = v2.Resize(PRESET.image_size, v2.InterpolationMode.BICUBIC)
        square = v2.Compose([resize, v2.CenterCrop(PRESET.image_size), v2.PILToTensor()])
        samples = samples.decode("pil").to_tuple("txt", "jpg").map_tuple(str, square)

    def tensors(batch):
        tokens = torch.tensor([one.ids for one in tokenizer.encode_batch(batch[0])])
        return tokens, *map(torch.as_tensor, batch[1:])

    context = {"multiprocessing_context": "fork"} if workers else {}
    batches = samples.batched(batch_size).map(tensors)
    return iter(webdataset.WebLoader(batches, batch_size=None, num_workers=workers, **context))


def samples_per_second(make_batches, path, batch_size, workers):
    batches = make_batches(path, batch_size, workers)
    list(islice(batches, 2 * workers + 1))
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS or count % max(workers, 1):
        next(batches)
        count += 1
    return count * batch_size / seconds


def random_features(dataset):
    """With each caption in the tar too, since webdataset cannot join a table."""
    out, rng = Output("features", "random", {}, [dataset]), np.random.default_rng(0)
    index = pa.schema({"key": pa.string(), "status": pa.string(), "rows": pa.int32()})
    with out.writing():
        for shard in dataset.shards:
            with out.shard(shard.number).writer(
                index, ["txt", *(f"{n}.npy" for n in WIDTHS)], shard
            ) as writer:
                for row in shard.stored(["key", "caption"]).to_pylist():
                    members = {"txt": row["caption"].encode()}
                    for name, width in WIDTHS.items():
                        np.save(file := io.BytesIO(), rng.random((36, width), np.float32).astype(np.float16))
                        members[f"{name}.npy"] = file.getvalue()
                    writer.add({"key": row["key"], "status": SUCCESS, "rows": 36}, members)
        out.manifest.details["widths"] = WIDTHS
        return out.finish({}, shards=len(dataset.shards))


def speed(arguments, scratch):
    photos, folder = sorted(arguments.photos.glob("*.jpg")), scratch / "photos"
    folder.mkdir()
    for number in range(arguments.images):
        copy = Path(shutil.copy(photos[number % len(photos)], folder / f"{number}.jpg"))
        copy.with_suffix(".txt").write_text(f"A dog and a child run across the grass for time {number}.")
    dataset = vltk.Artifact.open(vltk.fetch(folder))
    sizes = dataset.stored(["width", "height"])
    print(
        f"photos of {pc.mean(sizes['width']).as_py():.0f} x {pc.mean(sizes['height']).as_py():.0f} on average"
    )
    for kind, path in {"features": random_features(dataset), "pixels": dataset.path}.items():
        ours, theirs = (
            max(
                (alone(samples_per_second, make_batches, path, arguments.batch_size, workers), workers)
                for workers in (0, worker_count())
            )
            for make_batches in (vltk_batches, webdataset_batches)
        )
        print(
            f"{kind:9} vltk {ours[0]:7,.0f} samples/s ({ours[1]} workers)   "
            f"webdataset {theirs[0]:7,.0f} ({theirs[1]} workers)   {ours[0] / theirs[0]:.2f}x"
        )


def many_rows(rows):
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    out, rng = Output("dataset", "many", {"rows": rows}), np.random.default_rng(0)
    names = ("key", "status", "sha256", "split")
    with out.writing():
        for number in range(rows // SHARD_ROWS):
            keys = [f"{number * SHARD_ROWS + at:09d}" for at in range(SHARD_ROWS)]
            splits, digits = ["val"] * 5 + ["train"] * (SHARD_ROWS - 5), rng.bytes(32 * SHARD_ROWS).hex()
            with out.shard(number).writer(pa.schema(dict.fromkeys(names, pa.string())), ["jpg"]) as writer:
                writer.add({"key": "", "status": SUCCESS}, {"jpg": file.getvalue()})
                picture = writer.rows.pop()
                place = {name: picture[name] for name in place_columns("jpg")}
                for at, (key, split) in enumerate(zip(keys, splits, strict=True)):
                    writer.add(
                        dict(zip(names, (key, SUCCESS, digits[64 * at : 64 * at + 64], split), strict=True))
                        | place
                    )
                writer.tables["captions"] = pa.table(
                    {
                        "id": [f"{key}-0" for key in keys],
                        "media": [[key] for key in keys],
                        "split": splits,
                        "caption": [f"a dog and a child run across the grass in park {key}" for key in keys],
                    }
                )
        return out.finish({}, shards=rows // SHARD_ROWS)


def first_batch(path):
    started = time.perf_counter()
    next(vltk_batches(path, 256, 0))
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def scale(arguments, scratch):
    for rows in arguments.rows:
        seconds, peak = alone(first_batch, alone(many_rows, rows))
        print(f"{rows:>11,} rows: first batch after {seconds:5.1f} s, peak memory {peak / 1e9:.2f} GB")


def alone(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for function in (speed, scale):
        parts.add_parser(function.__name__).set_defaults(function=function)
    parts.choices["speed"].add_argument("photos", type=Path)
    parts.choices["speed"].add_argument("--images", type=int, default=2000)
    parts.choices["speed"].add_argument("--batch-size", type=int, default=256)
    parts.choices["scale"].add_argument("--rows", type=int, nargs="+", default=[10**4, 10**6, 10**7])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLTK_HOME"] = scratch
        arguments.function(arguments, Path(scratch))


if __name__ == "__main__":
    main()
