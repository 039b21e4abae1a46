"""A base LXMERT pretraining step: vltk beside transformers with bf16 autocast and fused AdamW.

    python benchmarks/pretrain_step.py FLICKR8K_FOLDER [--batch-size 256] [--steps 3] [--warm-up 2]

Both sides get the same Flickr8k captions, masks and negatives, all six published objectives, dropout 0.1
and gradient clipping. Region features and labels are random, in the published shapes. The peer's batches
are padded only to their longest caption and are corrupted before its clock starts; vltk corrupts its own.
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
from torch.nn.utils.rnn import pad_sequence
from transformers import LxmertConfig, LxmertForPreTraining

from vltk.allocator import reuse_freed_memory, use_huge_pages
from vltk.batches.draws import Draws
from vltk.batches.loader import Batch
from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.devices import choose_device
from vltk.nn.encoders import set_execution
from vltk.nn.layers import initialise
from vltk.stages.hardware import Hardware, forward_flops
from vltk.systems.system import DataShape
from vltk.systems.two_streams.lxmert import PRESETS, Lxmert
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

PRESET = PRESETS["base"]
DATA = DataShape({"features": 2048, "boxes": 4, "classes": 1600, "attributes": 400}, 9500 * ["answer"])
REGIONS = 36
IGNORED = -100
DISTINCT_BATCHES = 5  # and then again


def make_batch(captions, tokenizer, size, step, device):
    rng, places = np.random.default_rng(step), np.arange(size)

    def images(count):
        arrays = {
            name: rng.random((count, REGIONS, width), np.float32) for name, width in DATA.widths.items()
        }
        return {
            name: Stream.pack(list(array.astype(np.float16))).to(device) for name, array in arrays.items()
        }

    text = tokenizer.encode([captions[i] for i in rng.choice(len(captions), size)], PRESET.max_tokens)
    answers = rng.integers(len(DATA.answers), size=size)
    return Batch(
        Draws(0, step), text.to(device), text.values.numpy(), places, answers, places, images(size), images(2)
    )


def peer_inputs(model, batch):
    """The very corruptions that vltk will draw for this batch, as transformers takes them."""
    corrupted = model.train().corrupt(batch)
    words, regions, pairs = corrupted.words, corrupted.regions, corrupted.pairs
    size, device = len(batch.places), batch.text.values.device

    def tensor(array):
        return torch.from_numpy(array).to(device)

    def padded(values, fill):
        stream = words.stream.with_values(values).select(pairs.texts)
        return pad_sequence(stream.values.split(stream.layout.lengths.tolist()), True, fill)

    def by_image(values):
        return values.float().view(size, -1, values.shape[1])

    labels = {"feat": (by_image(regions.original), tensor(regions.chosen).float())}
    for key, name in {"obj": "classes", "attr": "attributes"}.items():
        if name in batch.visual:
            confidence, label = by_image(batch.visual[name].values).max(2)
            labels[key] = label, confidence
    return {
        "input_ids": padded(words.stream.values, 0),
        "attention_mask": padded(torch.ones_like(words.original), 0),
        "visual_feats": by_image(regions.stream.values),
        "visual_pos": by_image(batch.visual["boxes"].values),
        "labels": padded(torch.where(tensor(words.chosen), words.original, IGNORED), IGNORED),
        "obj_labels": labels,
        "matched_label": tensor(pairs.matched).long(),
        "ans": tensor(np.where(pairs.matched, batch.answers, IGNORED)),
    }


def vltk_step(tokenizer, device, compiled=False):
    model = Lxmert(PRESET, tokenizer, DATA)
    initialise(model, 0.02)
    set_execution(model, recompute=False, compiled=compiled)
    trainer = Trainer(model, Optimiser(model.to(device), torch.bfloat16), ALONE, micro_batch=10**6)
    return lambda batch: batch, lambda batch: trainer.update(batch, PRESET.learning_rate)["loss"]


def peer_step(tokenizer, device, compiled=False):
    corrupter = Lxmert(replace(PRESET, width=12), tokenizer, DATA).to(device)
    model = LxmertForPreTraining(LxmertConfig()).to(device).train()
    optimiser = torch.optim.AdamW(model.parameters(), PRESET.learning_rate, fused=True)
    encoder = model.lxmert.encoder
    for layer in [*encoder.layer, *encoder.r_layers, *encoder.x_layers] if compiled else ():
        layer.compile()

    def step(inputs):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), PRESET.clip_norm, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return lambda batch: peer_inputs(corrupter, batch), step


# By name: how to make the step, and how its process's allocator is set.
CONTENDERS = {
    "cpu": {
        "vltk": (vltk_step, [reuse_freed_memory]),
        "transformers": (peer_step, []),
        "transformers, tuned allocator": (peer_step, [reuse_freed_memory, use_huge_pages]),
    },
    "cuda": {
        "vltk": (vltk_step, []),
        "vltk --compile": (partial(vltk_step, compiled=True), []),
        "transformers": (peer_step, []),
        "transformers, compiled": (partial(peer_step, compiled=True), []),
    },
}


def measure(name, arguments):
    """Pairs a second and, for vltk, the share of the measured matrix rate that its products reach."""
    device = choose_device()
    make_step, allocator_settings = CONTENDERS[device.type][name]
    for setting in allocator_settings:
        setting()
    lines = (arguments.flickr8k / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines()
    captions, tokenizer = [line.split("\t")[1] for line in lines], Tokenizer.load(PRESET.tokenizer)
    prepare, step = make_step(tokenizer, device)
    numbers = range(min(arguments.warm_up + arguments.steps, DISTINCT_BATCHES))
    batches = [make_batch(captions, tokenizer, arguments.batch_size, number, device) for number in numbers]
    inputs = cycle(map(prepare, batches))
    for steps in (arguments.warm_up, arguments.steps):
        ready, started = list(islice(inputs, steps)), time.perf_counter()
        if not torch.stack(list(map(step, ready))).isfinite().all():  # which waits for a GPU
            raise SystemExit(f"{name}: a loss is not finite")
    step_seconds = (time.perf_counter() - started) / arguments.steps
    if not name.startswith("vltk"):
        return arguments.batch_size / step_seconds, None
    model = Lxmert(PRESET, tokenizer, DATA).to(device)
    flops = 3 * forward_flops(model, partial(model, batches[0]))
    matrix_rate = Hardware(device, "bf16", 1).matrix_rate()
    return arguments.batch_size / step_seconds, flops / step_seconds / matrix_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flickr8k", type=Path)
    parser.add_argument("--batch-size", type=int, default=PRESET.batch_size)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    arguments = parser.parse_args()

    device, rates = choose_device(), {}
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"batch {arguments.batch_size}, {machine}, torch {torch.__version__}")
    for name in arguments.only or CONTENDERS[device.type]:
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
