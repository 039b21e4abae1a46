"""Retrieval's speed with a fusion model, and its memory with a dual encoder.

    python benchmarks/retrieval.py pairs FLICKR8K_FOLDER [--captions 40] [--images 50]
    python benchmarks/retrieval.py memory [--pairs 100000] [--keep FOLDER]

`pairs` scores Flickr8k captions against every image with base LXMERT, from the same random weights and random
region features in the published shapes. Both sides have bf16 weights and the same tuned allocator.
The peer runs no head but the matching one. It is timed twice: with captions padded to 20 tokens as
LXMERT's authors do, and with no padding at all, a caption to a batch.

`memory` runs `vltk eval --task retrieval --gallery all` on distinct made-up pairs with a very small CLIP, and
reports the process's peak. The model's size is beside the point: the matrix alone would be 40 GB.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

REGIONS = 36
PEER_STRIDE = 5
WIDTHS = {"features": 2048, "boxes": 4}
SMALL_CLIP = {"layers": 1, "text_layers": 1, "width": 32, "text_width": 32, "image_size": 16, "patch_size": 8}


def lxmert_contenders(captions, images):
    import torch
    from transformers import LxmertConfig, LxmertModel

    from vltk.batches.streams import Stream
    from vltk.batches.tokenizer import Tokenizer
    from vltk.convert.lxmert import write
    from vltk.nn.layers import initialise, set_precision
    from vltk.nn.packing import fixed_weights
    from vltk.systems.system import DataShape
    from vltk.systems.two_streams.lxmert import PRESETS, Lxmert
    from vltk.tasks.ranker import Ranker

    torch.manual_seed(0)
    preset = PRESETS["base"]
    ours = Lxmert(preset, Tokenizer.load(preset.tokenizer), DataShape(WIDTHS)).eval()
    initialise(ours, 0.02)
    weights = {name: tensor.bfloat16() for name, tensor in write(ours).tensors.items()}
    set_precision(ours, torch.bfloat16)
    with torch.device("meta"):
        theirs = LxmertModel(LxmertConfig()).eval()
    own = {name: weights[f"lxmert.{name}"] for name in theirs.state_dict()}
    theirs.load_state_dict(own, assign=True)
    head = [weights[f"cls.seq_relationship.{name}"].float() for name in ("weight", "bias")]
    regions = {name: torch.rand(images, REGIONS, width).bfloat16() for name, width in WIDTHS.items()}
    regions["features"] *= torch.rand(images, 1, WIDTHS["features"]) > 0.8  # so that images differ

    class Source:
        def load(self, numbers, device):
            return {
                name: Stream.pack(list(values[numbers].float().numpy())) for name, values in regions.items()
            }

    @fixed_weights()
    def vltk(captions):
        return Ranker.of(ours, Source()).matrix(captions, np.arange(images))

    @torch.inference_mode()
    def peer(captions, padded):
        scores = []
        for caption in captions:
            ids = ours.tokenizer.encode([caption], preset.max_tokens).values
            ids = torch.nn.functional.pad(ids, (0, (preset.max_tokens - len(ids)) * padded)).expand(
                images, -1
            )
            pooled = theirs(ids, regions["features"], regions["boxes"], attention_mask=ids > 0).pooled_output
            scores.append(torch.nn.functional.linear(pooled.float(), *head).diff()[:, 0])
        return torch.stack(scores).numpy()

    tokens = ours.tokenizer.encode(captions, preset.max_tokens).layout.lengths.mean()
    print(
        f"{len(captions)} captions of {tokens:.1f} tokens, {images} images, {torch.get_num_threads()} threads"
    )
    return {
        "vltk": vltk,
        "transformers, padded to 20": lambda captions: peer(captions, padded=True),
        "transformers, no padding": lambda captions: peer(captions, padded=False),
    }


def pairs(arguments):
    from vltk.allocator import reuse_freed_memory

    reuse_freed_memory()
    lines = (arguments.flickr8k / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines()
    chosen = np.random.default_rng(0).choice(len(lines), arguments.captions, replace=False)
    captions = [lines[number].split("\t")[1] for number in chosen]
    contenders = lxmert_contenders(captions, arguments.images)
    # The peer keeps nothing between captions, so a share of them, of like lengths, gives its rate.
    captions.sort(key=len)
    some = slice(PEER_STRIDE // 2, None, PEER_STRIDE)
    rates, scores = {}, {}
    for name, score in contenders.items():
        own = captions if name == "vltk" else captions[some]
        score(own[-2:])  # which faults its memory in
        started = time.perf_counter()
        scores[name] = score(own)
        rates[name] = scores[name].size / (time.perf_counter() - started)
    ours = scores.pop("vltk")[some]
    print(f"{'vltk':28} {rates['vltk']:7.1f} pairs/s")
    for name, found in scores.items():
        gap, agreement = abs(found - ours).max(), np.corrcoef(found.ravel(), ours.ravel())[0, 1]
        print(f"{name:28} {rates[name]:7.1f} pairs/s  vltk is {rates['vltk'] / rates[name]:.2f}x", end="; ")
        print(f"scores within {gap:.3f}, correlation {agreement:.4f}")
        if agreement < 0.98:
            raise SystemExit("The scores differ by more than rounding.")


def write_pairs(folder, count):
    """WebDataset tars, in which no two pictures or captions are the same."""
    from vltk.media.images import encode_jpeg

    folder.mkdir()
    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(200)]
    for start in range(0, count, 5000):
        with tarfile.open(folder / f"{start // 5000:05d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(start, min(start + 5000, count)):
                caption = " ".join(words[at] for at in rng.integers(len(words), size=8))
                picture = encode_jpeg(rng.integers(0, 256, (16, 16, 3), np.uint8))
                for extension, data in (("jpg", picture), ("txt", caption.encode())):
                    header = tarfile.TarInfo(f"{number:09d}.{extension}")
                    header.size = len(data)
                    tar.addfile(header, io.BytesIO(data))


def measured(*arguments):
    """What the command prints, its seconds of CPU, and its peak in GB."""
    command = [sys.executable, "-m", "vltk", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True) as process:
        printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`vltk {arguments[0]}` failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return printed.strip(), usage.ru_utime + usage.ru_stime, peak


def memory(arguments):
    with TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        os.environ["VLTK_HOME"], tars = str(folder / "workspace"), folder / f"tars-{arguments.pairs}"
        if not tars.exists():
            write_pairs(Path(scratch, "written"), arguments.pairs)
            shutil.move(Path(scratch, "written"), tars)
        settings = [f"--set={name}={value}" for name, value in SMALL_CLIP.items()]
        model, *_ = measured("pretrain", tars, "--arch=clip", "--size=tiny", "--steps=2", *settings)
        printed, seconds, peak = measured(
            "eval",
            model,
            "--task=retrieval",
            "--split=train+val",
            "--gallery=all",
            "--json",
            f"-o{scratch}/scores",
        )
        protocol = json.loads(printed)["protocol"]
        ranked = f"{protocol['captions']:,} captions among {protocol['gallery']:,} images and back"
        print(f"eval, {ranked}: peak {peak:.2f} GB, {seconds:.0f} s of CPU", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("pairs")
    speed.add_argument("flickr8k", type=Path)
    speed.add_argument("--captions", type=int, default=40)
    speed.add_argument("--images", type=int, default=50)
    speed.set_defaults(run=pairs)
    size = commands.add_parser("memory")
    size.add_argument("--pairs", type=int, default=100_000)
    size.add_argument("--keep", type=Path, metavar="FOLDER", help="for the data and the model, to reuse them")
    size.set_defaults(run=memory)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
