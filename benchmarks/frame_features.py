"""`extract --features frame` beside the usual script: decord, timm's model and transform, a file a clip.

    python benchmarks/frame_features.py [VIDEO...] [--clips N] [--device D] [--model M]

The videos are repeated to make up the number. They default to the two of $VLTK_TEST_DATA/videos/msvd, at 30
frames a second, encoded again as x264 does by default: decord takes the wrong frames from their AVI files.
Every contender keeps the frame at the middle of each second. Each has a process of its own, and its clock
runs from loading the model to the last half-precision file. A script is run with each number of
--loader-workers, and its best time counts.
"""

import argparse
import io
import os
import shutil
import subprocess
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
from vltk.features.spans import row_spans
from vltk.jobs.local import worker_count
from vltk.media.cutting import find_ffmpeg
from vltk.progress import show_table
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact


def read_clip(transform, path):
    import decord

    reader = decord.VideoReader(str(path), num_threads=1)
    rate = reader.get_avg_fps()
    numbers = (row_spans(len(reader) / rate, 1).mean(1) * rate + 1e-6).astype(int)
    return torch.stack([transform(Image.fromarray(frame)) for frame in reader.get_batch(numbers).asnumpy()])


@torch.inference_mode()
def run_script(arguments, clips, output, is_tuned, loader_workers):
    if is_tuned:
        reuse_freed_memory()
        use_huge_pages()
    import decord  # noqa: F401
    import timm

    device, dtype = torch.device(arguments.device), torch.bfloat16 if is_tuned else torch.float32
    layout = torch.channels_last if is_tuned else torch.contiguous_format
    torch.zeros(1, device=device)

    start = time.perf_counter()
    model = timm.create_model(f"hf-hub:{arguments.model}", pretrained=True, num_classes=0)
    model.eval().to(device, dtype, memory_format=layout)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    loader = DataLoader(
        clips,
        batch_size=None,
        num_workers=loader_workers,
        collate_fn=partial(read_clip, transform),
        multiprocessing_context="fork" if loader_workers else None,
    )
    output.mkdir()
    for path, frames in zip(clips, loader, strict=True):
        batches = frames.to(device, dtype, memory_format=layout).split(arguments.batch_size)
        np.save(output / path.stem, torch.cat(list(map(model, batches))).half().cpu().numpy())
    seconds = time.perf_counter() - start
    return seconds, [np.load(output / f"{path.stem}.npy") for path in clips]


def run_vltk(arguments, dataset, output):
    use_huge_pages()
    torch.zeros(1, device=arguments.device)
    start = time.perf_counter()
    extract(dataset, features="frame", model=arguments.model, device=arguments.device, output=output)
    seconds = time.perf_counter() - start
    names = dict(zip(*Artifact.open(dataset).stored(["key", "url"]).to_pydict().values(), strict=True))
    members = (pair for shard in Artifact.open(output).shards for pair in shard.members("features.npy"))
    found = {names[row["key"]]: np.load(io.BytesIO(data)) for row, data in members}
    return seconds, [found[name] for name in sorted(found)]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument("--clips", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="timm/resnet50.a1_in1k")
    parser.add_argument("--batch-size", type=int, default=8, help="of the scripts")
    parser.add_argument("--loader-workers", type=int, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    if not arguments.videos and "VLTK_TEST_DATA" not in os.environ:
        parser.error("name some videos, or set VLTK_TEST_DATA")
    return arguments


def usual_videos(scratch):
    for path in sorted(Path(os.environ["VLTK_TEST_DATA"], "videos/msvd").glob("*.avi")):
        copy = Path(scratch, f"{path.stem}.mp4")
        subprocess.run([find_ffmpeg(), "-v", "error", "-i", path, "-an", "-c:v", "libx264", copy], check=True)
        yield copy


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        os.environ["VLTK_HOME"] = scratch
        folder, output = Path(scratch, "clips"), Path(scratch, "output")
        folder.mkdir()
        videos = enumerate(islice(cycle(arguments.videos or usual_videos(scratch)), arguments.clips))
        clips = [shutil.copy(path, folder / f"{number:05d}{path.suffix}") for number, path in videos]

        def timed(contender, data, *settings):
            try:
                return pool.submit(contender, arguments, data, output, *settings).result()
            finally:
                shutil.rmtree(output, ignore_errors=True)

        def best(is_tuned):
            runs = (timed(run_script, clips, is_tuned, count) for count in arguments.loader_workers)
            return min(runs, key=lambda run: run[0])

        runs = {
            "vltk": timed(run_vltk, fetch(folder)),
            "script, fp32": best(False),
            "script, bf16, channels last, vltk's allocator": best(True),
        }

    reference, rows = torch.tensor(np.concatenate(runs["script, fp32"][1])).float(), []
    for name, (seconds, features) in runs.items():
        cosine = torch.cosine_similarity(torch.tensor(np.concatenate(features)).float(), reference).mean()
        ratio = seconds / runs["vltk"][0]
        rows.append([name, f"{len(reference) / seconds:.1f}", f"{ratio:.2f}x", f"{cosine:.4f}"])
    print(f"{arguments.model}, {len(reference)} s in {len(clips)} clips, {worker_count()} cores")
    show_table(["", "seconds of video a second", "vltk is", "cosine to fp32"], rows, stdout=True)


if __name__ == "__main__":
    main()
