"""The regions that vltk stores, beside those of transformers' DETR in fp32 and the annotated objects.

    python benchmarks/regions.py [COCO_FOLDER] [--images N] [--image-size N] [--device D] [--precision P]

The folder, $VLTK_TEST_DATA/coco-mini by default, holds val2017/ and annotations/instances_val2017.json.
`benchmarks/features.py region` measures the speed.
"""

import argparse
import io
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torchvision.ops import box_convert, box_iou, roi_align

from vltk.features.region import DEFAULT_MODEL, DEFAULT_REGIONS
from vltk.progress import show_table
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact


class Regions(NamedTuple):
    """One image's, most confident first."""

    features: torch.Tensor
    boxes: torch.Tensor
    classes: torch.Tensor


@torch.inference_mode()
def by_transformers(arguments, jpegs, class_ids):
    """All the queries."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    size = {"shortest_edge": arguments.image_size, "longest_edge": round(arguments.image_size * 1333 / 800)}
    processor = transformers.AutoImageProcessor.from_pretrained(arguments.model, size=size)
    model = transformers.DetrForObjectDetection.from_pretrained(arguments.model).to(arguments.device)
    maps, found = [], []
    model.model.backbone.register_forward_hook(lambda _, __, output: maps.append(output[-1][0]))
    for jpeg in jpegs:
        inputs = processor(Image.open(jpeg).convert("RGB"), return_tensors="pt").to(arguments.device)
        output = model(**inputs)
        classes = output.logits[0].softmax(-1)[:, class_ids]
        order = classes.amax(1).argsort(descending=True)
        boxes = box_convert(output.pred_boxes[0, order], "cxcywh", "xyxy").clamp(0, 1)
        in_pixels = boxes * boxes.new_tensor(inputs["pixel_values"].shape[:1:-1] * 2)
        features = roi_align(maps.pop(), [in_pixels], 7, spatial_scale=1 / 32, aligned=True).mean((2, 3))
        found.append(Regions(features.cpu(), boxes.cpu(), classes[order].cpu()))
    return found


def by_vltk(arguments, paths):
    """With the JPEGs that the dataset stores, whose colours are converted to sRGB."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLTK_HOME"] = scratch
        (folder := Path(scratch, "photos")).mkdir()
        for path in paths:
            shutil.copy(path, folder)
        dataset = Artifact.open(fetch(folder, image_size=800))
        options = {name: getattr(arguments, name) for name in ("model", "image_size", "device", "precision")}
        features = Artifact.open(extract(dataset.path, **options))
        keys = dataset.stored(["url", "key"]).sort_by("url")["key"].to_pylist()

        def files(artifact, extension):
            by_key = {row["key"]: data for shard in artifact.shards for row, data in shard.members(extension)}
            return [io.BytesIO(by_key[key]) for key in keys]

        members = [
            [torch.tensor(np.load(file)).float() for file in files(features, f"{name}.npy")]
            for name in Regions._fields
        ]
        return list(map(Regions, *members)), files(dataset, "jpg")


def annotated(coco, path, class_ids):
    """The boxes, in 0..1, and the classes of an image's objects."""
    [image] = (each for each in coco["images"] if each["file_name"] == path.name)
    objects = [
        each for each in coco["annotations"] if each["image_id"] == image["id"] and not each["iscrowd"]
    ]
    boxes = box_convert(torch.tensor([each["bbox"] for each in objects]).view(-1, 4), "xywh", "xyxy")
    classes = torch.tensor([class_ids.index(each["category_id"]) for each in objects])
    return boxes / torch.tensor([image["width"], image["height"]] * 2), classes


def recall(found, truth):
    """The shares of objects that a region covers at an IoU of 0.5, 0.75, and 0.5 with the right class."""
    hits = []
    for regions, (boxes, classes) in zip(found, truth, strict=True):
        overlaps = box_iou(boxes, regions.boxes[:DEFAULT_REGIONS])
        same_class = classes[:, None] == regions.classes[:DEFAULT_REGIONS].argmax(1)
        hits.append(
            torch.stack([overlaps >= 0.5, overlaps >= 0.75, (overlaps >= 0.5) & same_class], 1).any(2)
        )
    return [f"{share:.1%}" for share in torch.cat(hits).float().mean(0)]


def pair_up(boxes, reference_boxes):
    """For each box, a different one of `reference_boxes`: the closest pairs, by their corners, go first."""
    distances = torch.cdist(boxes, reference_boxes, p=1)
    partners = torch.empty(len(boxes), dtype=torch.long)
    for _ in boxes:
        box, partner = divmod(int(distances.argmin()), len(reference_boxes))
        partners[box] = partner
        distances[box] = distances[:, partner] = torch.inf
    return partners


def agreement(found, reference):
    rows = []
    for ours, theirs in zip(found, reference, strict=True):
        pairings = pair_up(ours.boxes, theirs.boxes), pair_up(ours.boxes, theirs.boxes[:DEFAULT_REGIONS])
        cosines = [
            torch.cosine_similarity(ours.features, theirs.features[pairs]).mean() for pairs in pairings
        ]
        rows.append([*cosines, (pairings[0] >= DEFAULT_REGIONS).float().mean()])
    same_box, chosen, differing = np.mean(rows, 0)
    return (
        f"Mean cosine, with regions paired by their boxes: {same_box:.4f} among all of fp32's queries, "
        f"and {chosen:.4f} among its chosen {DEFAULT_REGIONS}, from which {differing:.1%} of vltk's differ."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("coco", nargs="?", type=Path)
    parser.add_argument("--images", type=int, help="use only the first N photos")
    parser.add_argument("--image-size", type=int, default=800)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    if not arguments.coco and "VLTK_TEST_DATA" not in os.environ:
        parser.error("name a COCO folder, or set VLTK_TEST_DATA")
    folder = arguments.coco or Path(os.environ["VLTK_TEST_DATA"], "coco-mini")
    coco = json.loads((folder / "annotations/instances_val2017.json").read_bytes())
    class_ids = sorted(each["id"] for each in coco["categories"])
    paths = sorted((folder / "val2017").glob("*.jpg"))[: arguments.images]

    ours, jpegs = by_vltk(arguments, paths)
    theirs = by_transformers(arguments, jpegs, class_ids)

    truth = [annotated(coco, path, class_ids) for path in paths]
    print(
        f"{sum(len(boxes) for boxes, _ in truth)} objects in {len(paths)} photos, {arguments.image_size} px"
    )
    rows = [["transformers, fp32", *recall(theirs, truth)], ["vltk", *recall(ours, truth)]]
    show_table(["Objects found", "IoU 0.5", "IoU 0.75", "IoU 0.5 and class"], rows, stdout=True)
    print(agreement(ours, theirs))


if __name__ == "__main__":
    main()
