"""Smaller models: int8 beside the original, and students beside the same size trained alone.

    python benchmarks/smaller.py int8 [--cores N] [--only WORK ...]
    python benchmarks/smaller.py bert DATASET
    python benchmarks/smaller.py distil FEATURES [--only CASE ...] [--seeds 0 1] [--set KEY=VALUE ...]

`int8` runs `base` models with random weights. Both sides are in the machine's usual precision: bf16 where
it is native, and otherwise fp32. The sides take turns, and each keeps its best time.
`distil` continues where it was stopped.
"""

import argparse
import json
import time
from copy import deepcopy
from functools import partial

import numpy as np
import torch

import vltk
from vltk.batches.mixture import dataset_of
from vltk.batches.streams import Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.devices import PRECISIONS
from vltk.metrics.retrieval import blocks
from vltk.metrics.scoring import main_measure
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.int8 import int8_state, load_int8_state
from vltk.nn.layers import initialise, set_precision
from vltk.nn.packing import fixed_weights
from vltk.stages.evaluate import beside
from vltk.stages.hardware import Hardware
from vltk.systems import find_system
from vltk.systems.presets import BERT_TOKENIZER
from vltk.systems.system import DataShape
from vltk.train.saved import Config

WIDTHS, REGIONS, TOKENS, TURNS = {"features": 2048, "boxes": 4}, 36, 20, 3
# By name: the system, its task or None, the teacher's steps and the students', and the images to score.
CASES = {
    "dual": ("cookie", None, 900, 200, 1000),
    "fusion": ("vd-bert", None, 400, 400, 100),
    "generator": ("m6", "captioning", 1000, 250, 500),
}
NARROW = {"width": 64, "text_width": 64}  # a student is `tiny` at half the width


def regions(count):
    return {
        name: Stream.pack(list(np.random.rand(count, REGIONS, width).astype("f")))
        for name, width in WIDTHS.items()
    }


def pairs(count):
    text, visual = Stream.pack(list(np.random.randint(1000, 9000, (count, TOKENS)))), regions(count)
    return lambda model: model.pair_scores(model.encode_text(text), model.encode_images(visual))


def pictures(count):
    cells = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, 7, dtype="f")]), -1).reshape(49, 2)
    patches = np.random.randint(0, 256, (count, 49, 3 * 32 * 32), np.uint8)
    visual = {"patches": Stream.pack(list(patches)), "cells": Stream.pack(count * [cells])}
    return lambda model: model.image_vectors(model.encode_images(visual))


def captions(count):
    """There is no end token, so that both sides write as much."""
    visual = regions(count)
    return lambda model: search(
        model.writer().generator(model.encode_images(visual)), TOKENS - 1, None, Strategy()
    )


# By system: what it does, and for how many examples at once.
WORK = {"lxmert": (pairs, (1, 32)), "clip": (pictures, (1, 32)), "unified-vlp": (captions, (1, 16))}


def int8(options):
    precision = Hardware.claim("cpu", None, options.cores).precision
    tokenizer = Tokenizer.load(BERT_TOKENIZER)
    print(
        f"| System | Work | At once | {precision}, a second | int8 | Ratio | MB in fp32 | In int8 |\n"
        + "|---" * 8
        + "|"
    )
    for arch in options.only or WORK:
        system, (work, counts) = find_system(arch), WORK[arch]
        build = partial(system.load().SYSTEM, system.preset("base"), tokenizer, DataShape(WIDTHS))
        initialise(wide := build().eval(), 0.02)
        load_int8_state(small := build().eval(), state := int8_state(wide))
        sizes = [sum(one.nbytes for one in own.values()) / 1e6 for own in (wide.state_dict(), state)]
        for model in (wide, small):
            set_precision(model, PRECISIONS[precision])
        with fixed_weights():
            for count in counts:
                run = work(count)
                turns = [
                    [seconds(run, one, options.clock) for one in (wide, small)]
                    for _ in range(TURNS + (count == 1) * TURNS)
                ]
                before, after = count / np.min(turns, 0)
                print(
                    f"| `{arch}` | {work.__name__} | {count} | {before:.1f} | {after:.1f} "
                    f"| {after / before:.2f}x | {sizes[0]:,.0f} | {sizes[1]:,.0f} |",
                    flush=True,
                )


def seconds(run, model, clock):
    started = clock()
    run(model)
    return clock() - started


def bert(options):
    """Trained weights have outliers, which random ones lack. One word of each caption is masked."""
    from transformers import AutoTokenizer, BertForMaskedLM

    dtype = PRECISIONS[precision := Hardware.claim("cpu", None, options.cores).precision]
    captions = (
        dataset_of(vltk.Artifact.open(options.features)).table("captions")["caption"][:5000:5].to_pylist()
    )
    tokenizer = AutoTokenizer.from_pretrained(BERT_TOKENIZER)
    model, rng = BertForMaskedLM.from_pretrained(BERT_TOKENIZER).eval(), np.random.default_rng(0)
    encoded = sorted(tokenizer(captions)["input_ids"], key=len)
    places = rng.integers(1, [len(one) - 1 for one in encoded])
    load_int8_state(small := deepcopy(model.bert), int8_state(model.bert))
    truths, guesses = np.array([one[at] for one, at in zip(encoded, places, strict=True)]), []
    for encoder in (model.bert.to(dtype), small.to(dtype)):
        states = []
        for block in blocks(len(encoded), 50):
            batch = tokenizer.pad({"input_ids": encoded[block]}, return_tensors="pt")
            masked = np.arange(len(places[block])), places[block]
            batch["input_ids"][masked] = tokenizer.mask_token_id
            with torch.no_grad():
                states.append(encoder(**batch).last_hidden_state[masked])
        guesses.append(model.cls.to(dtype)(torch.cat(states)).argmax(1).numpy())
    before, after = (np.mean(one == truths) for one in guesses)
    alike = np.mean(guesses[0] == guesses[1])
    print(f"Right: {before:.1%} in {precision}, {after:.1%} in int8. Alike: {alike:.1%}")


def distil(options):
    beside.clock = options.clock
    teaching, cores = dict(one.split("=") for one in options.set), {"workers": options.cores}
    print(
        "| System | Seed | Measure | Teacher | In int8 | Alone | Student | Weights | Speed |\n"
        + "|---" * 9
        + "|"
    )
    for case in options.only or CASES:
        arch, task, long, short, images = CASES[case]
        train = partial(vltk.finetune, task=task) if task else vltk.pretrain
        train = partial(train, data=options.features, arch=arch, size="tiny", **cores)
        usual = find_system(arch).preset("tiny")
        narrow = {name: one for name, one in NARROW.items() if hasattr(usual, name)}
        teacher, beside.IMAGES = options.teacher or train(steps=long), (images,)
        details = vltk.Artifact.open(vltk.export(teacher, int8=True, **cores)).manifest.details
        [rounded] = details[beside.BESIDE]["tasks"].values()
        for seed in options.seeds:
            student = vltk.distil(
                teacher, size="tiny", steps=short, seed=seed, settings=narrow | teaching, **cores
            )
            own = Config.read(student).preset.items()
            same = {name: one for name, one in own if one != getattr(usual, name)}
            alone = vltk.evaluate(train(steps=short, seed=seed, settings=same), limit=images, **cores)
            report = json.loads((alone / "scores.json").read_text())
            figures = vltk.Artifact.open(student).manifest.details[beside.BESIDE]
            [found] = figures["tasks"].values()
            sides = found["original"], rounded["smaller"], report | report["protocol"], found["smaller"]
            name = main_measure(report["task"], report["scores"])
            cells = [
                "{:.1f} ({:.1f} to {:.1f})".format(one["scores"][name], *one["intervals"][name])
                for one in sides
            ]
            size = figures["bytes"]["smaller"] / figures["bytes"]["original"]
            speed = found["smaller"]["examples_per_second"] / found["original"]["examples_per_second"]
            print(
                f"| `{arch}` | {seed} | {name} | {' | '.join(cells)} | {size:.2f}x | {speed:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["int8", "bert", "distil"])
    parser.add_argument("features", nargs="?")
    parser.add_argument("--only", nargs="+", choices=[*WORK, *CASES])
    parser.add_argument("--cores", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--teacher", help="One that is trained already, on FEATURES.")
    parser.add_argument("--set", nargs="+", default=[])
    options = parser.parse_args()
    options.clock = time.process_time if options.cores == 1 else time.perf_counter
    {"int8": int8, "bert": bert, "distil": distil}[options.what](options)
