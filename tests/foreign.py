"""Tars as other tools write them."""

import io
import json
import tarfile

import numpy as np
import webdataset
from PIL import Image


def photo(seed, size=(96, 64), format="JPEG", **options):
    """A picture with enough detail to have a perceptual hash of its own."""
    colours = np.random.default_rng(seed).integers(0, 230, (8, 10, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(file, format, **options)
    return file.getvalue()


def write_samples(path, samples):
    """Through the webdataset library. `samples` maps each key to its members by extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, webdataset.TarWriter(file) as writer:
        for key, members in samples.items():
            writer.write({"__key__": key, **members})
    return path


def write_photos(path, seeds):
    return write_samples(path, {f"{n:04d}": {"jpg": photo(n), "txt": f"photo number {n}"} for n in seeds})


def write_members(path, members):
    """Pairs of a name and bytes, text or JSON, in any order."""
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        for name, value in members:
            text = json.dumps(value) if isinstance(value, dict) else value
            data = text.encode() if isinstance(text, str) else text
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def captions_by(column, dataset):
    """The captions of each stored sample, by a column of its index."""
    names = {row["key"]: row[column] for row in dataset.stored(list({"key", column})).to_pylist()}
    found = {name: [] for name in names.values()}
    for example in dataset.table("captions").to_pylist():
        found[names[example["media"][0]]].append(example["caption"])
    return found
