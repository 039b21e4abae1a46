"""A base pretraining step: vltk beside transformers, or open_clip, with bf16 autocast and fused AdamW.

    python benchmarks/pretrain_step.py FLICKR8K_FOLDER [--arch lxmert|visualbert|vilt|clip] [--batch-size 256]

Both sides get the same Flickr8k captions, masks and negatives, the same objectives and dropout, and gradient
clipping. Pixels, region features and labels are random, in the published shapes. The peer's batches are
corrupted before its clock starts; vltk corrupts its own.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from step_peers import PEERS

from vltk.allocator import reuse_freed_memory, use_huge_pages
from vltk.batches.draws import Draws
from vltk.batches.loader import Batch
from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.devices import choose_device
from vltk.nn.encoders import set_execution
from vltk.nn.layers import initialise
from vltk.stages.hardware import Hardware, forward_flops
from vltk.systems import SYSTEMS
from vltk.systems.presets import PixelPreset
from vltk.systems.system import DataShape
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

DATA = DataShape({"features": 2048, "boxes": 4, "classes": 1600, "attributes": 400}, 9500 * ["answer"])
REGIONS = 36
DISTINCT_BATCHES = 5  # and then again


def build(arch, tokenizer, **changes):
    system = SYSTEMS[arch].load()
    return system.SYSTEM(replace(system.PRESETS["base"], **changes), tokenizer, DATA)


def make_batch(captions, tokenizer, preset, size, step, device):
    rng, places = np.random.default_rng(step), np.arange(size)

    def images(count):
        if isinstance(preset, PixelPreset):
            cells = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, preset.grid, dtype=np.float32)]), -1)
            arrays = {
                "patches": rng.integers(
                    256, size=(count, preset.grid**2, 3 * preset.patch_size**2), dtype="u1"
                ),
                "cells": count * [cells.reshape(-1, 2)],
            }
        else:
            shapes = {name: (count, REGIONS, width) for name, width in DATA.widths.items()}
            arrays = {
                name: rng.random(shape, np.float32).astype(np.float16) for name, shape in shapes.items()
            }
        return {name: Stream.pack(list(array)).to(device) for name, array in arrays.items()}

    text = tokenizer.encode([captions[i] for i in rng.choice(len(captions), size)], preset.max_tokens)
    answers = rng.integers(len(DATA.answers), size=size)
    return Batch(
        Draws(0, step), text.to(device), text.values.numpy(), places, answers, places, images(size), images(2)
    )


def vltk_step(arch, tokenizer, device, compiled=False):
    initialise(model := build(arch, tokenizer), 0.02)
    set_execution(model, recompute=False, compiled=compiled)
    trainer = Trainer(model, Optimiser(model.to(device), torch.bfloat16), ALONE, micro_batch=10**6)
    return lambda batch: batch, lambda batch: trainer.update(batch, model.preset.learning_rate)["loss"]


def peer_step(arch, tokenizer, device, compiled=False, **options):
    corrupter = build(arch, tokenizer, width=12).to(device)
    model, prepare, loss_of = PEERS[arch](corrupter, **options)
    optimiser = torch.optim.AdamW(
        model.to(device).train().parameters(), corrupter.preset.learning_rate, fused=True
    )
    stacks = [one for one in model.modules() if isinstance(one, torch.nn.ModuleList)]
    for layer in (layer for stack in stacks for layer in stack if compiled):
        layer.compile()

    def step(inputs):
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(inputs)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), corrupter.preset.clip_norm, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return prepare, step


# By name: how to make the step, and how its process's allocator is set.
CONTENDERS = {
    "cpu": {
        "vltk": (vltk_step, [reuse_freed_memory]),
        "peer": (peer_step, []),
        "peer, tuned allocator": (peer_step, [reuse_freed_memory, use_huge_pages]),
    },
    "cuda": {
        "vltk": (vltk_step, []),
        "vltk --compile": (partial(vltk_step, compiled=True), []),
        "peer": (peer_step, []),
        "peer, compiled": (partial(peer_step, compiled=True), []),
    },
}


# Few of the captions are longer, but open_clip's own models and tokenizer use 77.
FOR_CLIP = {"peer, 32 tokens": (partial(peer_step, context=32), [])}


def contenders(arch, device):
    return CONTENDERS[device.type] | (FOR_CLIP if arch == "clip" else {})


def measure(name, arguments):
    """Pairs a second and, for vltk, the share of the measured matrix rate that its products reach."""
    device = choose_device()
    make_step, allocator_settings = contenders(arguments.arch, device)[name]
    for setting in allocator_settings:
        setting()
    lines = (arguments.flickr8k / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines()
    preset = SYSTEMS[arguments.arch].load().PRESETS["base"]
    captions, tokenizer = [line.split("\t")[1] for line in lines], Tokenizer.load(preset.tokenizer)
    prepare, step = make_step(arguments.arch, tokenizer, device)
    numbers = range(min(arguments.warm_up + arguments.steps, DISTINCT_BATCHES))
    batches = [
        make_batch(captions, tokenizer, preset, arguments.batch_size, number, device) for number in numbers
    ]
    inputs = cycle(map(prepare, batches))
    for steps in (arguments.warm_up, arguments.steps):
        ready, started = list(islice(inputs, steps)), time.perf_counter()
        if not torch.stack(list(map(step, ready))).isfinite().all():  # which waits for a GPU
            raise SystemExit(f"{name}: a loss is not finite")
    step_seconds = (time.perf_counter() - started) / arguments.steps
    if not name.startswith("vltk"):
        return arguments.batch_size / step_seconds, None
    model = build(arguments.arch, tokenizer).to(device)
    flops = 3 * forward_flops(model, partial(model, batches[0]))
    matrix_rate = Hardware(device, "bf16", 1).matrix_rate()
    return arguments.batch_size / step_seconds, flops / step_seconds / matrix_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flickr8k", type=Path)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--arch", choices=PEERS, default="lxmert")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    arguments = parser.parse_args()

    device, rates = choose_device(), {}
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{arguments.arch}, batch {arguments.batch_size}, {machine}, torch {torch.__version__}")
    for name in arguments.only or contenders(arguments.arch, device):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # allocator settings cannot be undone
            rate, share = process.submit(measure, name, arguments).result()
        ratios = ", ".join(f"{ours} is {own / rate:.2f}x" for ours, own in rates.items())
        print(
            f"{name:32} {rate:9,.1f} pairs/s  ",
            f"{share:.0%} of the matrix rate" if share else ratios,
            flush=True,
        )
        rates |= {name: rate} if share else {}


if __name__ == "__main__":
    main()
