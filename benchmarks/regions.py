"""Region extraction beside transformers' DETR, on the same photos at the same resolution.

    python benchmarks/regions.py [PHOTO_FOLDER] [--images N] [--image-size N]

The folder defaults to $VLTK_TEST_DATA/coco-mini/val2017. Every contender decodes the JPEGs, detects and
pools 36 regions, on the CPU with all its cores. vltk's time is the whole stage, from loading the weights to
writing the shards; a peer's clock starts once its model is loaded and warm, and it writes nothing.
"""

import argparse
import io
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torchvision.ops import box_convert, roi_align

from vltk.allocator import reuse_freed_memory, use_huge_pages
from vltk.features.region import DEFAULT_MODEL, DEFAULT_REGIONS, plan
from vltk.jobs.local import worker_count
from vltk.progress import show_table
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact


@dataclass
class Run:
    seconds: float
    features: list[np.ndarray]  # for each image, most confident first
    boxes: list[np.ndarray]
    pooling_seconds: float = 0


@torch.inference_mode()
def run_transformers(dataset, image_size, dtype=torch.float32, tuned=False):
    """The model card's loop, with RoIAlign added."""
    if tuned:
        reuse_freed_memory()
        use_huge_pages()
    layout = torch.channels_last if tuned else torch.contiguous_format
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    size = {"shortest_edge": image_size, "longest_edge": round(image_size * 1333 / 800)}
    processor = transformers.AutoImageProcessor.from_pretrained(DEFAULT_MODEL, size=size)
    model = transformers.DetrForObjectDetection.from_pretrained(DEFAULT_MODEL, dtype=dtype)
    model.to(memory_format=layout)
    maps = []
    model.model.backbone.register_forward_hook(lambda _, __, output: maps.append(output[-1][0].float()))
    kept_classes = [output for output, _ in plan().classes]

    def detect(jpeg):
        inputs = processor(Image.open(io.BytesIO(jpeg)).convert("RGB"), return_tensors="pt")
        pixels = inputs["pixel_values"].to(dtype, memory_format=layout)
        output = model(pixel_values=pixels, pixel_mask=inputs["pixel_mask"])
        order = output.logits[0].float().softmax(-1)[:, kept_classes].amax(1).argsort(descending=True)
        boxes = box_convert(output.pred_boxes[0, order].float(), "cxcywh", "xyxy").clamp(0, 1)
        height, width = pixels.shape[2:]
        return maps.pop(), boxes, boxes * torch.tensor([width, height, width, height])

    def pool(last_map, boxes):
        return roi_align(last_map, [boxes], 7, spatial_scale=1 / 32, aligned=True).mean((2, 3))

    jpegs, run = stored(Artifact.open(dataset), "jpg"), Run(0, [], [])
    detect(jpegs[0])
    for jpeg in jpegs:
        start = time.perf_counter()
        last_map, boxes, in_pixels = detect(jpeg)
        detected = time.perf_counter()
        features = pool(last_map, in_pixels[:DEFAULT_REGIONS])
        run.seconds += time.perf_counter() - start
        run.pooling_seconds += time.perf_counter() - detected
        if dtype == torch.float32:  # the reference, for which `agreement` needs the other queries too
            features = torch.cat([features, pool(last_map, in_pixels[DEFAULT_REGIONS:])])
        run.features.append(features.numpy())
        run.boxes.append(boxes.numpy())
    return run


def run_vltk(dataset, image_size, precision=None):
    start = time.perf_counter()
    features = Artifact.open(extract(dataset, image_size=image_size, device="cpu", precision=precision))
    seconds = time.perf_counter() - start
    members = (stored(features, f"{name}.npy") for name in ("features", "boxes"))
    return Run(
        seconds, *([np.load(io.BytesIO(data)).astype(np.float32) for data in each] for each in members)
    )


CONTENDERS = {
    "transformers, default": run_transformers,
    "transformers, bf16": partial(run_transformers, dtype=torch.bfloat16),
    "transformers, bf16, tuned": partial(run_transformers, dtype=torch.bfloat16, tuned=True),
    "vltk, default": run_vltk,
    "vltk, fp32": partial(run_vltk, precision="fp32"),
}


def stored(artifact, extension):
    return [data for shard in artifact.shards for _, data in shard.members(extension)]


def pair_up(boxes, reference_boxes):
    """For each box, a different one of `reference_boxes`: the closest pairs, by their corners, go first."""
    distances = torch.cdist(boxes, reference_boxes, p=1)
    partners = torch.empty(len(boxes), dtype=torch.long)
    for _ in boxes:
        box, partner = divmod(int(distances.argmin()), len(reference_boxes))
        partners[box] = partner
        distances[box] = distances[:, partner] = torch.inf
    return partners


def agreement(run, reference):
    """The table's last four columns, as means over all the regions."""
    rows = []
    for arrays in zip(run.features, run.boxes, reference.features, reference.boxes, strict=True):
        features, boxes = (torch.tensor(array[:DEFAULT_REGIONS]) for array in arrays[:2])
        true_features, true_boxes = map(torch.tensor, arrays[2:])
        among_all, among_chosen = pair_up(boxes, true_boxes), pair_up(boxes, true_boxes[:DEFAULT_REGIONS])
        pairings = (among_all, among_chosen, torch.arange(DEFAULT_REGIONS))
        cosines = [torch.cosine_similarity(features, true_features[pairs]).mean() for pairs in pairings]
        rows.append([*cosines, (among_all >= DEFAULT_REGIONS).float().mean()])
    *cosines, differing = np.mean(rows, 0)
    return [*(f"{cosine:.4f}" for cosine in cosines), f"{differing:.1%}"]


LEGEND = """
Speed: "alone" leaves a peer's RoIAlign out of its time, and the ratios use that higher figure.
"tuned" adds channels-last memory and vltk's allocator settings.
Cosines are to the first row's fp32 features. Regions are paired one to one, closest boxes first:
  same box    with any of fp32's 100 queries, which isolates the error in the arithmetic
  chosen      with fp32's 36 chosen regions, so that choosing another region counts as an error
  same rank   by position alone, so that two all but equally confident regions swapping counts too
"differ" is the share of regions whose partner among the 100 is not one of fp32's chosen 36."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="?", type=Path)
    parser.add_argument("--images", type=int, help="use only the first N photos")
    parser.add_argument("--image-size", type=int, default=800)
    arguments = parser.parse_args()
    if not arguments.photos and "VLTK_TEST_DATA" not in os.environ:
        parser.error("name a folder of JPEG photos, or set VLTK_TEST_DATA")
    photos = arguments.photos or Path(os.environ["VLTK_TEST_DATA"], "coco-mini/val2017")

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLTK_HOME"] = scratch
        folder = Path(scratch, "photos")
        folder.mkdir()
        for path in sorted(photos.glob("*.jpg"))[: arguments.images]:
            shutil.copy(path, folder)
        dataset = fetch(str(folder), image_size=800)
        # A process each, so that none inherits another's kernels or allocator settings.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            runs = {
                name: pool.submit(contender, dataset, arguments.image_size).result()
                for name, contender in CONTENDERS.items()
            }

    reference, ours = runs["transformers, default"], runs["vltk, default"]
    images, rows = len(reference.boxes), []
    for name, run in runs.items():
        detecting = run.seconds - run.pooling_seconds
        rates = (f"{images / seconds:.2f}" for seconds in (run.seconds, detecting))
        rows.append([name, *rates, f"{detecting / ours.seconds:.2f}x", *agreement(run, reference)])
    print(f"{images} photos at a short side of {arguments.image_size}, on {worker_count()} cores")
    header = ["", "images/s", "alone", "vltk's default is", "same box", "chosen", "same rank", "differ"]
    show_table(header, rows, stdout=True)
    print(LEGEND)


if __name__ == "__main__":
    main()
