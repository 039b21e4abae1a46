"""Every command and its function, on ten photos and on ten times the demo's 2,000, beside a floor.

    python benchmarks/width.py DATA [--photos 10 20000] [--seed S] [--only NAME...] [--home DIR]

The photos are random crops of those in DATA, with two captions each. A command is a process of its own. The
functions share one, which has already imported torch, as in a notebook. A floor is work that no program
could avoid, timed in the same run: decoding each JPEG once, hashing or parsing each byte, or the layers'
products at the rate of a large matrix product. A command's floor also has the import of torch, or else of
pyarrow.

With --only and the --home of an earlier run, the other stages' results are reused.
"""

import argparse
import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import cache
from io import StringIO
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

import vltk

SYSTEM = {"arch": "lightningdot", "size": "tiny"}
BACKBONE, BACKBONE_FLOPS = "timm/resnet18.a1_in1k", 3.6e9 * (64 / 224) ** 2  # at 64 pixels
GRID, BATCH, REGIONS, REGION_WIDTH, WORDS = 2, 64, 10, 128, 12
COMMANDS = {
    "cache_weights": "cache",
    "filter_dataset": "filter",
    "evaluate": "eval",
    "import_features": "import",
}


@dataclass
class Call:
    name: str
    function: str
    arguments: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    floor: object = lambda: 0.0
    loads: str = "torch"
    writes: bool = True

    def words(self):
        words = [COMMANDS.get(self.function, self.function), *self.arguments]
        for key, value in self.options.items():
            if key == "settings":
                words += [word for pair in value.items() for word in ("--set", "{}={}".format(*pair))]
            else:
                flag = "--" + key.replace("_", "-")
                each = value if isinstance(value, list) else [value]
                words += [flag] if value is True else [word for one in each for word in (flag, one)]
        return [sys.executable, "-m", "vltk", *map(str, words)]


def timed(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def run(words):
    result = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        sys.exit(result.stderr)


@cache
def import_seconds(module):
    return min(timed(run, [sys.executable, "-c", f"import os, {module}; os._exit(0)"]) for _ in range(2))


@cache
def matrix_rate():
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    square = torch.randn(2048, 2048, dtype=dtype)
    return 2 * 2048**3 / min(timed(torch.mm, square, square) for _ in range(4))


def on_every_core(work, items):
    items, cores = list(items), len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:
        return timed(lambda: list(pool.map(lambda core: list(map(work, items[core::cores])), range(cores))))


def make_inputs(data, folder, count, seed):
    rng, coco = np.random.default_rng(seed), data / "coco-mini"
    originals = [Image.open(path).convert("RGB") for path in sorted((coco / "val2017").iterdir())]
    annotations = json.loads((coco / "annotations" / "captions_val2017.json").read_text())["annotations"]
    words = [word for one in annotations for word in one["caption"].split()]
    (folder / "photos").mkdir(parents=True)
    references, predictions = [], []
    with (folder / "regions.tsv").open("w") as regions:
        for number in range(count):
            original = originals[rng.integers(len(originals))]
            size = np.minimum(rng.integers(160, 400, 2), original.size)
            corner = rng.integers(np.array(original.size) - size + 1)
            original.crop((*corner, *corner + size)).save(folder / "photos" / f"{number}.jpg", quality=90)
            *captions, guess = (
                " ".join(words[start : start + WORDS - 2])
                for start in rng.integers(len(words) - WORDS, size=3)
            )
            (folder / "photos" / f"{number}.txt").write_text("\n".join(captions))
            references += [{"image_id": number, "caption": caption} for caption in captions]
            predictions.append({"image_id": number, "caption": guess})
            arrays = (
                np.tile(np.float32([1, 1, 99, 99]), REGIONS),
                rng.random(REGIONS * REGION_WIDTH, np.float32),
            )
            print(
                number,
                *size,
                REGIONS,
                *(base64.b64encode(one).decode() for one in arrays),
                sep="\t",
                file=regions,
            )
    (folder / "references.json").write_text(json.dumps({"annotations": references}))
    (folder / "predictions.json").write_text(json.dumps(predictions))


def calls(given, out, count):
    """In an order in which each finds its inputs in `out`, under the names of those that made them."""
    photos = [given / "photos" / f"{number}.jpg" for number in range(count)]
    steps, asked, pictures = max(count // 100, 2), photos[: max(count // 100, 1)], max(count // 250, 1)
    dataset, features, model = out / "fetch", out / "extract", out / "pretrain"
    training, held_out = {"steps": steps, "batch_size": min(BATCH, count // 2)}, count // 10
    student = {"size": "tiny", "settings": {"width": 64}}

    def decoding(files=photos):
        return on_every_core(lambda path: simplejpeg.decode_jpeg(path.read_bytes()).shape, files)

    def extracting(files=photos):
        return decoding(files) + len(files) * BACKBONE_FLOPS / matrix_rate()

    def products(pairs, model=model, tokens=(WORDS + GRID**2) / 2):
        """Of the layers alone. A dual encoder's two stacks are alike, and a token meets one of them."""
        layers = [one for one in vltk.load_model(model).modules() if isinstance(one, torch.nn.Linear)]
        return 2 * pairs * tokens * sum(one.weight.numel() for one in layers) / matrix_rate()

    def learning(model=model):
        return 3 * products(steps * training["batch_size"], model)

    def parsing(*names):
        return timed(lambda: [json.loads((given / name).read_bytes()) for name in names])

    def unpacking():
        with (given / "regions.tsv").open() as lines:
            return timed(lambda: [base64.b64decode(line.rpartition("\t")[2]) for line in lines])

    def hashing():
        return on_every_core(lambda path: hashlib.sha256(path.read_bytes()), dataset.glob("*.tar"))

    yield Call("fetch", "fetch", [given / "photos"], {}, decoding, "pyarrow")
    yield Call("filter", "filter_dataset", [dataset], {"duplicates": "near"}, decoding, "pyarrow")
    yield Call("verify", "verify", [dataset], {}, hashing, "pyarrow", writes=False)
    yield Call("inspect", "inspect", [dataset], loads="pyarrow", writes=False)
    yield Call("report", "report", [dataset], loads="pyarrow")
    yield Call("import", "import_features", [given / "regions.tsv"], {"data": dataset}, unpacking, "pyarrow")
    files = {name: given / f"{name}.json" for name in ("predictions", "references")}
    scoring = {"task": "captioning", **files}
    yield Call("score", "score", [], scoring, lambda: parsing(*files.values()), "pyarrow", writes=False)
    grid = {"features": "grid", "model": BACKBONE, "image_size": 32 * GRID}
    yield Call(
        "cache", "cache_weights", [], {"features": "grid", "model": BACKBONE}, loads="pyarrow", writes=False
    )
    yield Call("extract", "extract", [dataset], grid, extracting)
    yield Call("pretrain", "pretrain", [features], SYSTEM | training, learning)
    yield Call("finetune", "finetune", [model], {"task": "retrieval", **training}, learning)
    yield Call(
        "distil", "distil", [model], student | training, lambda: learning() / 3 + learning(out / "distil")
    )
    yield Call("eval", "evaluate", [model], {}, lambda: products(2 * held_out))
    yield Call("export --int8", "export", [model], {"int8": True}, lambda: products(4 * min(held_out, 1000)))
    comparing = {"arch": "lightningdot,cookie", "size": "tiny", "seeds": 1, **training}
    yield Call("compare", "compare", [features], comparing, lambda: 2 * (learning() + products(2 * held_out)))
    embedding = {"features": "embedding", "model": model}
    yield Call(
        "extract, embedding", "extract", [features], embedding, lambda: products(count, tokens=GRID**2 / 2)
    )
    yield Call("search", "search", [out / "extract, embedding"], {"text": "a dog on grass"}, writes=False)
    yield Call(
        "predict", "predict", [model, *asked], {"text": "a dog"}, lambda: extracting(asked), writes=False
    )
    painter, texts = given / "painter", [f"a room with {number} chairs" for number in range(pictures)]
    painting = {"text": texts, "count": 8}
    yield Call("generate", "generate", [painter], painting, lambda: products(16 * pictures, painter, 64))


def make_painter(given):
    dataset = vltk.fetch(given / "photos", limit=10)
    codes = vltk.extract(dataset, features="codes", image_size=64, steps=2)
    vltk.pretrain(codes, arch="dall-e", size="tiny", steps=1, batch_size=2, output=given / "painter")


def function_seconds(call):
    if not hasattr(vltk, call.function):
        return None
    function, arguments = getattr(vltk, call.function), call.arguments
    if call.function == "predict":
        arguments = [arguments[0], arguments[1:]]
    with redirect_stderr(StringIO()):
        return timed(function, *arguments, **call.options)


def measure(call, out):
    """The function goes first, so that the command's result is the one that is kept."""
    seconds = []
    for way in (function_seconds, lambda call: timed(run, call.words())):
        with tempfile.TemporaryDirectory(dir=out) as os.environ["VLTK_HOME"]:  # nothing is found finished
            if call.writes:
                call.options["output"] = out / call.name
                shutil.rmtree(out / call.name, ignore_errors=True)
                (out / call.name).unlink(missing_ok=True)
            seconds.append(way(call))
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--photos", type=int, nargs="+", default=[10, 20_000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--home", type=Path, default=Path("vltk-out/width"))
    arguments = parser.parse_args()
    print(f"| Photos | Command | Seconds | Its floor | The function | Its floor |\n{'|---' * 6}|")
    for count in arguments.photos:
        home = arguments.home.resolve() / f"{count}-{arguments.seed}"
        given, out, os.environ["VLTK_HOME"] = home / "given", home / "out", str(home)
        if not out.exists():
            shutil.rmtree(given, ignore_errors=True)
            make_inputs(arguments.data, given, count, arguments.seed)
            with redirect_stderr(StringIO()):
                make_painter(given)
            out.mkdir()
        for call in calls(given, out, count):
            if call.name in (arguments.only or [call.name]):
                (function, command), floor = measure(call, out), call.floor()
                beside = "|" if function is None else f"{function:.2f} | {floor:.2f}"
                figures = f"{command:.2f} | {floor + import_seconds(call.loads):.2f} | {beside}"
                print(f"| {count:,} | `{call.name}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
