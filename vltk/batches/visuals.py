"""Where a system's visual streams come from: stored features, or a dataset's pixels cut into patches."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vltk.batches.augment import Augmentation
from vltk.batches.streams import Layout, Stream
from vltk.errors import VltkError
from vltk.features.interface import member_types
from vltk.media.images import BadImage, decode_image
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples

Visual = dict[str, Stream]  # by name; those of one artifact have one layout
SCALE_VALUES = 40_000_000
CPU = torch.device("cpu")


class VisualSource(Protocol):
    @property
    def samples(self) -> Samples: ...

    def load(self, numbers: np.ndarray, device: torch.device = CPU, lots: np.ndarray | None = None) -> Visual:
        """`lots` are each image's random numbers, where it may be augmented."""


def _staging(rows: int, width: int, dtype: np.dtype, device: torch.device) -> Tensor:
    """A batch's memory on the host, from which a GPU can copy while it computes."""
    return torch.empty(rows, width, dtype=getattr(torch, dtype.name), pin_memory=device.type == "cuda")


class StoredFeatures:
    """Streams `features` and `boxes`, and those of `classes`, `attributes` and `times` that are stored."""

    def __init__(self, artifacts: Sequence[Artifact]) -> None:
        details = artifacts[0].manifest.details
        self._types, self._stored_widths = member_types(details), dict(details["widths"])
        # These are stored as a label and a confidence, not as a score for every class.
        self._classes = {name: self._stored_widths[name] for name in details.get("labelled", ())}
        self._stored_widths |= dict.fromkeys(self._classes, 2)
        self.widths: dict[str, int] = dict(details["widths"])
        self.code_vectors = None
        if "codes" in self.widths:
            from vltk.features.codebook import Codebook

            self.code_vectors = torch.as_tensor(Codebook.of(artifacts[0]).vectors).half()
            self.widths["features"] = self.code_vectors.shape[1]
        self.samples = Samples(artifacts, [f"{name}.npy" for name in self._stored_widths], ["rows"])
        self._rows = self.samples.columns["rows"].to_numpy()

    def load(self, numbers: np.ndarray, device: torch.device = CPU, lots: np.ndarray | None = None) -> Visual:
        layout = Layout(self._rows[numbers])
        staged = self._staged(layout, device)
        self.samples.read_into(numbers, [values.numpy() for values in staged.values()], layout.lengths)
        return self._streams(staged, layout, device)

    def load_pieces(self, numbers: np.ndarray, pieces: Sequence[np.ndarray | None]) -> Visual:
        """Of each sample, [pieces, 2] first rows and counts, or else all its rows."""
        each = [
            np.array([[0, rows]]) if own is None else own[own[:, 1] > 0]
            for rows, own in zip(self._rows[numbers], pieces, strict=True)
        ]
        layout, (firsts, counts) = Layout([own[:, 1].sum() for own in each]), np.concatenate(each).T
        samples, staged = numbers.repeat(list(map(len, each))), self._staged(layout, CPU)
        for name, values in staged.items():
            self.samples.read_rows(
                samples, f"{name}.npy", values.numpy(), counts, self._rows[samples] - firsts
            )
        return self._streams(staged, layout, CPU)

    def times(self, number: int) -> np.ndarray:
        """[rows, 2] seconds."""
        rows = self._rows[[number]].astype(np.int64)
        times = np.empty((rows[0], 2), self._types["times"])
        self.samples.read_rows(np.array([number]), "times.npy", times, rows, rows)
        return times

    def _staged(self, layout: Layout, device: torch.device) -> dict[str, Tensor]:
        return {
            name: _staging(int(layout.offsets[-1]), width, self._types[name], device)
            for name, width in self._stored_widths.items()
        }

    def _streams(self, staged: dict[str, Tensor], layout: Layout, device: torch.device) -> Visual:
        if self.code_vectors is not None:
            staged["features"] = self.code_vectors[staged["codes"][:, 0].long()]
        visual = {name: Stream(values, layout).to(device) for name, values in staged.items()}
        for name, classes in self._classes.items():
            label, confidence = visual[name].values.split(1, 1)
            scores = confidence.new_zeros(len(label), classes).scatter_(1, label.long(), confidence)
            visual[name] = Stream(scores, layout)
        return visual

    def some_rows(self, numbers: np.ndarray) -> Tensor:
        """Features of these samples to judge their scale by: all, or else evenly spaced rows."""
        values = int(self._rows[numbers].sum()) * self.widths["features"]
        stride = math.ceil(values / SCALE_VALUES)
        parts = np.array_split(numbers, min(stride, len(numbers)))
        return torch.cat([self.load(part)["features"].values[::stride].clone() for part in parts])


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Pillow's bicubic filter, in torch's vectorised form."""
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, (height, width), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


class Patches:
    """Streams `patches` (bytes, as row, column, channel) and `cells` (x and y, from 0 to 1 across the grid).

    `fit` is the system's own preprocessing. It must return sides that are multiples of `patch_size`.
    """

    def __init__(
        self,
        datasets: Sequence[Artifact],
        fit: Callable[[np.ndarray], np.ndarray],
        image_size: int,
        patch_size: int,
        augmentation: Augmentation,
        workers: int,
    ) -> None:
        self.samples = Samples(datasets, ["jpg"])
        self._fit, self._image_size, self._side = fit, image_size, patch_size
        self._augmentation = augmentation
        # Decoding and resizing release the interpreter.
        self._pool = ThreadPoolExecutor(workers)

    def load(self, numbers: np.ndarray, device: torch.device = CPU, lots: np.ndarray | None = None) -> Visual:
        each_lots = lots if lots is not None and self._augmentation else [None] * len(numbers)
        try:
            images = list(self._pool.map(self._pixels, self.samples.read(numbers), each_lots))
        except BadImage as error:  # it was sound when it was fetched
            raise VltkError(f"A stored image is damaged ({error}): `vltk verify` the dataset.") from error
        return cut_into_patches(images, self._side, device)

    def _pixels(self, members: dict[str, bytes], lots: np.ndarray | None) -> np.ndarray:
        if lots is None:
            return self._fit(decode_image(members["jpg"], self._image_size))
        # A crop is enlarged, so more detail is decoded for it.
        size = round(self._image_size / max(1 - self._augmentation.crop * lots[0], 0.01) ** 0.5)
        framed = self._augmentation.frame(decode_image(members["jpg"], size), lots)
        return self._augmentation.colour(self._fit(framed), lots)


def cut_into_patches(images: Sequence[np.ndarray], side: int, device: torch.device) -> Visual:
    grids = [(image.shape[0] // side, image.shape[1] // side) for image in images]
    layout = Layout([rows * columns for rows, columns in grids])
    patches = _staging(int(layout.offsets[-1]), 3 * side**2, np.dtype(np.uint8), device)
    for image, (rows, columns), target in zip(images, grids, layout.split(patches.numpy()), strict=True):
        cut = image.reshape(rows, side, columns, 3 * side).swapaxes(1, 2)
        target.reshape(cut.shape)[:] = cut
    cells = torch.from_numpy(np.concatenate([_cells(*grid) for grid in grids]))
    return {"patches": Stream(patches, layout).to(device), "cells": Stream(cells, layout).to(device)}


@lru_cache(maxsize=1024)
def _cells(rows: int, columns: int) -> np.ndarray:
    cells = np.stack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows)), -1)
    return cells.reshape(-1, 2).astype(np.float32)
