"""Where a system's visual streams come from: stored features, or a dataset's pixels cut into patches."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
from PIL import Image

from vltk.batches.streams import Stream
from vltk.errors import VltkError
from vltk.media.images import BadImage, decode_image
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples

Visual = dict[str, Stream]  # by name; they all have one layout


class VisualSource(Protocol):
    samples: Samples

    def load(self, numbers: np.ndarray) -> Visual: ...


class StoredFeatures:
    """Streams `features`, `boxes`, `classes` and, if the extractor gave them, `attributes`."""

    def __init__(self, features: Artifact) -> None:
        self.widths: dict[str, int] = features.manifest.details["widths"]
        self.samples = Samples(features, [f"{name}.npy" for name in self.widths], ["rows"])
        self._rows = self.samples.columns["rows"].to_numpy()

    def load(self, numbers: np.ndarray) -> Visual:
        samples = list(zip(self.samples.read(numbers), self._rows[numbers].tolist(), strict=True))
        return {
            name: Stream.pack([_array(members[f"{name}.npy"], rows, width) for members, rows in samples])
            for name, width in self.widths.items()
        }


def _array(npy: memoryview, rows: int, width: int) -> np.ndarray:
    # The index gives the shape, and parsing each header would take longer than the read.
    return np.frombuffer(npy[len(npy) - 2 * rows * width :], np.float16).reshape(rows, width)


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


class Patches:
    """Streams `patches` (bytes, as row, column, channel) and `cells` (x and y, from 0 to 1 across the grid).

    `fit` is the system's own preprocessing. It must return sides that are multiples of `patch_size`.
    """

    def __init__(
        self,
        dataset: Artifact,
        fit: Callable[[np.ndarray], np.ndarray],
        image_size: int,
        patch_size: int,
        workers: int,
    ) -> None:
        self.samples = Samples(dataset, ["jpg"])
        self._fit, self._image_size, self._patch_size, self._workers = fit, image_size, patch_size, workers

    def load(self, numbers: np.ndarray) -> Visual:
        try:
            with ThreadPoolExecutor(self._workers) as pool:  # decoding and resizing release the interpreter
                patches, cells = zip(*pool.map(self._cut, self.samples.read(numbers)), strict=True)
        except BadImage as error:  # it was sound when it was fetched
            raise VltkError(f"A stored image is damaged ({error}): `vltk verify` the dataset.") from error
        return {"patches": Stream.pack(patches), "cells": Stream.pack(cells)}

    def _cut(self, members: dict[str, memoryview]) -> tuple[np.ndarray, np.ndarray]:
        pixels, side = self._fit(decode_image(bytes(members["jpg"]), self._image_size)), self._patch_size
        rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
        patches = pixels.reshape(rows, side, columns, side * 3).swapaxes(1, 2).reshape(rows * columns, -1)
        cells = np.stack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows)), -1)
        return patches, cells.reshape(-1, 2).astype(np.float32)
