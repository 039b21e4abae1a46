"""The extract stage beside the usual script: the library's preprocessing, a DataLoader, a file an image.

    python benchmarks/features.py grid|patch|region [PHOTO_FOLDER] [--images N] [--device D] [--model M]

The folder defaults to $VLTK_TEST_DATA/coco-mini/val2017, and its photos are repeated to make up the number.
Each contender has a process of its own, and its clock runs from loading the model to the last half-precision
file; importing the libraries and starting the device come before. A script is run with each number of
--loader-workers, and its best time counts. `benchmarks/regions.py` compares the regions that are found.
"""

import argparse
import io
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from vltk.allocator import reuse_freed_memory, use_huge_pages
from vltk.jobs.local import worker_count
from vltk.progress import show_table
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

MODELS = {
    "grid": "timm/resnet50.a1_in1k",
    "patch": "google/vit-base-patch16-224",
    "region": "facebook/detr-resnet-50",
}
IMAGES = {"grid": 480, "patch": 96, "region": 24}  # on a CPU; an accelerator gets 40 times as many
COMPARED = 16  # the first images, whose features are compared with the fp32 script's


def read_photos(transform, paths):
    return transform([Image.open(path).convert("RGB") for path in paths])


def stacked(transform, images):
    return {"pixel_values": torch.stack([transform(image) for image in images])}


def processed(processor, images):
    return dict(processor(images, return_tensors="pt"))


def grid_script(name):
    import timm

    model = timm.create_model(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))

    def run(pixel_values):
        return {"features": model.forward_features(pixel_values).flatten(2).mT}

    return model, partial(stacked, transform), run


def patch_script(name):
    from transformers import AutoImageProcessor, AutoModel

    model = AutoModel.from_pretrained(name)

    def run(pixel_values):
        return {"features": model(pixel_values).last_hidden_state}

    return model, partial(processed, AutoImageProcessor.from_pretrained(name)), run


def region_script(name):
    from torchvision.ops import box_convert, roi_align
    from transformers import AutoImageProcessor, DetrForObjectDetection

    model, maps = DetrForObjectDetection.from_pretrained(name), []
    model.model.backbone.register_forward_hook(lambda _, __, output: maps.append(output[-1][0].float()))

    def run(pixel_values, pixel_mask):
        output = model(pixel_values=pixel_values, pixel_mask=pixel_mask)
        classes = output.logits.float().softmax(-1)[..., :-1]
        best = classes.amax(-1, keepdim=True).topk(36, 1).indices
        boxes = box_convert(output.pred_boxes.float().take_along_dim(best, 1), "cxcywh", "xyxy").clamp(0, 1)
        sizes = torch.stack([pixel_mask[:, 0].sum(1), pixel_mask[:, :, 0].sum(1)] * 2, 1)
        pooled = roi_align(maps.pop(), list(boxes * sizes[:, None]), 7, spatial_scale=1 / 32, aligned=True)
        features = pooled.mean((2, 3)).unflatten(0, (-1, 36))
        return {"features": features, "boxes": boxes, "classes": classes.take_along_dim(best, 1)}

    return model, partial(processed, AutoImageProcessor.from_pretrained(name)), run


SCRIPTS = {"grid": grid_script, "patch": patch_script, "region": region_script}


@torch.inference_mode()
def run_script(arguments, photos, output, dtype, tuned, loader_workers):
    if tuned:
        reuse_freed_memory()
        use_huge_pages()
    import timm  # noqa: F401
    import transformers
    from transformers import AutoImageProcessor, DetrForObjectDetection, ViTModel  # noqa: F401

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, paths = torch.device(arguments.device), sorted(photos.glob("*.jpg"))
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.zeros(1, device=device)

    start = time.perf_counter()
    model, transform, run = SCRIPTS[arguments.kind](arguments.model)
    model.eval().to(device, dtype, memory_format=layout)
    loader = DataLoader(
        paths,
        arguments.batch_size,
        num_workers=loader_workers,
        collate_fn=partial(read_photos, transform),
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if loader_workers else None,
    )
    output.mkdir()
    names = (path.stem for path in paths)
    for batch in loader:
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(dtype, memory_format=layout)
        members = {name: tensor.half().contiguous().cpu().numpy() for name, tensor in run(**inputs).items()}
        for arrays in zip(*members.values(), strict=True):
            np.savez(output / next(names), **dict(zip(members, arrays, strict=True)))
    seconds = time.perf_counter() - start
    return seconds, [np.load(output / f"{path.stem}.npz")["features"] for path in paths[:COMPARED]]


def run_vltk(arguments, dataset, output):
    use_huge_pages()
    torch.zeros(1, device=arguments.device)
    start = time.perf_counter()
    extract(dataset, features=arguments.kind, model=arguments.model, device=arguments.device, output=output)
    seconds = time.perf_counter() - start
    keys = sorted(Artifact.open(dataset).stored(["key"])["key"].to_pylist())[:COMPARED]
    members = (pair for shard in Artifact.open(output).shards for pair in shard.members("features.npy"))
    found = {row["key"]: np.load(io.BytesIO(data)) for row, data in members if row["key"] in keys}
    return seconds, [found[key] for key in keys]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("photos", nargs="?", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model")
    parser.add_argument("--batch-size", type=int, help="of the scripts")
    parser.add_argument("--loader-workers", type=int, nargs="+")
    arguments = parser.parse_args()
    if not arguments.photos and "VLTK_TEST_DATA" not in os.environ:
        parser.error("name a folder of JPEG photos, or set VLTK_TEST_DATA")
    on_cpu, is_region = arguments.device == "cpu", arguments.kind == "region"
    arguments.photos = arguments.photos or Path(os.environ["VLTK_TEST_DATA"], "coco-mini/val2017")
    arguments.model = arguments.model or MODELS[arguments.kind]
    arguments.images = arguments.images or IMAGES[arguments.kind] * (1 if on_cpu else 40)
    arguments.batch_size = arguments.batch_size or ((1, 8) if is_region else (8, 64))[not on_cpu]
    arguments.loader_workers = arguments.loader_workers or ([0, 1] if on_cpu else [worker_count()])
    return arguments


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        os.environ["VLTK_HOME"] = scratch
        photos, output = Path(scratch, "photos"), Path(scratch, "output")
        photos.mkdir()
        for number, path in enumerate(
            islice(cycle(sorted(arguments.photos.glob("*.jpg"))), arguments.images)
        ):
            shutil.copy(path, photos / f"{number:07d}.jpg")
        dataset = fetch(photos, image_size=800)
        # The scripts read the very JPEGs that the dataset stores, whose colours are converted to sRGB.
        (photos := Path(scratch, "stored")).mkdir()
        for shard in Artifact.open(dataset).shards:
            for row, jpeg in shard.members("jpg"):
                (photos / f"{row['key']}.jpg").write_bytes(jpeg)

        def timed(contender, data, *settings):
            try:
                return pool.submit(contender, arguments, data, output, *settings).result()
            finally:
                shutil.rmtree(output, ignore_errors=True)

        def best(*settings):
            runs = (timed(run_script, photos, *settings, count) for count in arguments.loader_workers)
            return min(runs, key=lambda run: run[0])

        runs = {
            "vltk": timed(run_vltk, dataset),
            "script, fp32": best(torch.float32, False),
            "script, bf16": best(torch.bfloat16, False),
            "script, bf16, channels last, vltk's allocator": best(torch.bfloat16, True),
        }

    reference, rows = torch.tensor(np.array(runs["script, fp32"][1])).float(), []
    for name, (seconds, features) in runs.items():
        cosine = torch.cosine_similarity(torch.tensor(np.array(features)).float(), reference, dim=-1).mean()
        agreement = "" if arguments.kind == "region" else f"{cosine:.4f}"
        rows.append(
            [name, f"{arguments.images / seconds:.2f}", f"{seconds / runs['vltk'][0]:.2f}x", agreement]
        )
    print(f"{arguments.model}, {arguments.images} photos, {arguments.device}, {worker_count()} cores")
    show_table(["", "images/s", "vltk is", "cosine to fp32"], rows, stdout=True)


if __name__ == "__main__":
    main()
