"""Small random batches and models, for tests that need no artifact."""

import numpy as np
import torch

from vltk.batches.draws import Draws
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.nn.layers import initialise
from vltk.systems import SYSTEMS
from vltk.systems.system import DataShape

WORDS = ["a", "the", "red", "blue", "dog", "dogs", "cat", "runs", "sits", "on", "under", "grass", "water"]
TOKENIZER = Tokenizer.build(2 * WORDS, size=100)
CLASSES = ["dog", "cat", "red dog", "blue cat", "grass", "water", "dogs on grass"]
DATA = DataShape(
    {"features": 24, "boxes": 4, "classes": 7, "attributes": 5},
    ["yes", "no", "two"],
    CLASSES,
    codes=11,
    grid=3,
)


def small_settings(arch):
    """Narrow, with no dropout, for images of 12 pixels."""
    small = {"width": 32, "heads": 4, "dropout": 0, "feature_dropout": 0, "image_size": 12, "patch_size": 4}
    small |= {"noise": 0, "pooling": 1}
    return {
        name: value for name, value in small.items() if hasattr(SYSTEMS[arch].load().PRESETS["tiny"], name)
    }


def model(arch, **settings):
    system, small = SYSTEMS[arch].load(), small_settings(arch)
    torch.manual_seed(0)
    built = system.SYSTEM(system.PRESETS["tiny"].override(small | settings), TOKENIZER, DATA)
    initialise(built, 0.15)
    with torch.no_grad():  # gains of one and biases of zero would hide mistakes
        for parameter in built.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return built


def images(count, rng, equal_sizes=False):
    """Both kinds of visual stream, so that the result suits every system."""
    rows = [6] * count if equal_sizes else rng.integers(2, 7, count)
    streams = {
        name: [rng.random((n, width), np.float32) for n in rows] for name, width in DATA.widths.items()
    }
    cells = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, 3, dtype=np.float32)]), -1).reshape(9, 2)
    streams |= {"patches": list(rng.integers(0, 256, (count, 9, 48), np.uint8)), "cells": count * [cells]}
    streams["codes"] = [np.int32(one[:, :1] % DATA.codes) for one in streams["patches"]]
    return as_videos({name: Stream.pack(arrays) for name, arrays in streams.items()})


def as_videos(visual):
    """Each region is also a second of a video, with a code. Most have a subtitle or two, of two seconds."""
    layout = visual["features"].layout
    codes = (visual["features"].values[:, :1] * DATA.codes).int()
    visual = visual | {"codes.codes": Stream(codes, layout)}
    seconds = np.float32(layout.positions[:, None] + [0, 1])
    timed = {name: visual[name].with_marks(span=seconds) for name in [*DATA.widths, "codes.codes"]}
    lines = Layout(layout.lengths // 3)
    said = TOKENIZER.encode([f"{WORDS[at % 13]} {WORDS[at % 7]} runs" for at in range(len(lines.owners))], 20)
    numbers = lines.positions[said.layout.owners]
    marks = {"line": numbers, "span": np.float32(3 * numbers[:, None] + [0, 2])}
    lengths = np.bincount(lines.owners[said.layout.owners], minlength=len(layout))
    return visual | timed | {"subtitles": Stream(said.values, Layout(lengths, marks=marks))}


def batch(size=8, part=slice(None), seed=0, step=0, captions=None, image_ids=None, equal_sizes=False):
    rng = np.random.default_rng(seed)
    captions = captions or [" ".join(rng.choice(WORDS, rng.integers(3, 14))) for _ in range(size)]
    places = np.arange(len(captions))
    visual = images(len(places), rng, equal_sizes)
    text = TOKENIZER.encode(captions, 20)
    return Batch(
        Draws(seed, step),
        text,
        text.values.numpy(),
        places if image_ids is None else np.array(image_ids),
        rng.integers(-1, len(DATA.answers), len(places)),
        places[part],
        {name: stream.select(places[part]) for name, stream in visual.items()},
        images(2, rng),
    )


def sequences(stream):
    return [one.tolist() for one in stream.values.split(stream.layout.lengths.tolist())]


def padded(stream, fill=0):
    """The stream as [sequences, longest, ...], and a mask of what is not padding."""
    sequences = stream.values.split(stream.layout.lengths.tolist())
    values = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=fill)
    return values, torch.arange(values.shape[1]) < torch.from_numpy(stream.layout.lengths)[:, None]
