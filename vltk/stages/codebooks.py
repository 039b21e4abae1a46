"""Fitting a codebook to a dataset's training split, in steps that a later run can resume."""

import hashlib
import heapq
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load, save_file

from vltk.errors import UsageError, VltkError
from vltk.features.autoencoder_training import BATCH_SIZE, Training
from vltk.features.codes import CodesPlan, FeatureCodes, PixelCodes
from vltk.features.interface import Arrays, BadSample, Extent, Extractor, Sample
from vltk.features.kmeans import Tree
from vltk.features.pixels import fit
from vltk.features.shard import load_extractor, samples_in
from vltk.features.threads import map_on_cores
from vltk.media.images import BadImage, decode_image
from vltk.progress import ProgressBar, say
from vltk.sources.source import TRAIN
from vltk.store.artifact import Artifact
from vltk.store.files import atomic, copy, remove_folder

UNFINISHED = "fitting"  # the folder, beside the codebook, of the work so far
FEWEST_SAMPLES, FEWEST_ROWS, ROWS_PER_CODE = 1000, 50_000, 20  # for k-means, if the split has so many
SAMPLES_PER_FILE = 128
MOST_PIXEL_BYTES = 1 << 29  # of the autoencoder's training images
ORDER_COLUMNS = ("key", "sha256", "split", *Extent._fields)


@dataclass(frozen=True)
class Fitting:
    plan: CodesPlan
    dataset: Artifact

    @cached_property
    def samples(self) -> list[Sample]:
        """A seeded choice by content, so that it does not depend on how the dataset is sharded."""
        rows = self.draw(FEWEST_SAMPLES)
        if not rows:
            raise UsageError(
                f"{self.dataset.path} has no {TRAIN} split to fit a codebook to: "
                "give --codebook the codes of a dataset that has."
            )
        if isinstance(self.plan, PixelCodes):
            count = min(self.plan.steps * BATCH_SIZE, MOST_PIXEL_BYTES // (3 * self.plan.image_size**2))
        else:
            mean_rows = sum(self.plan.cost(Extent.of(row)).rows for row in rows) / len(rows)
            count = max(FEWEST_SAMPLES, math.ceil(ROWS_PER_CODE * self.plan.vocabulary / max(mean_rows, 1)))
        places = {row["key"]: place for place, row in enumerate(self.draw(count))}
        found: list[Sample] = []
        for shard in self.dataset.shards:
            index = self.dataset.stored_in(shard, shard.index().column_names)
            index = index.filter([key in places for key in index["key"].to_pylist()] or np.zeros(0, bool))
            found += samples_in(shard, index.to_pylist(), self.plan.media)
        return sorted(found, key=lambda sample: places[sample.row["key"]])

    def draw(self, count: int) -> list[dict]:
        parts = (self.dataset.stored_in(shard, ORDER_COLUMNS).to_pylist() for shard in self.dataset.shards)
        training = (row for part in parts for row in part if row["split"] in (TRAIN, None))
        return heapq.nsmallest(
            count, training, lambda row: digest(self.plan.seed, row["sha256"] or row["key"])
        )

    def flops(self) -> float:
        """Roughly, for the estimate of time."""
        once = sum(self.plan.cost(Extent.of(sample.row)).flops for sample in self.samples)
        # Both halves, both ways, and at a third of a large model's rate.
        if isinstance(self.plan, PixelCodes):
            return once / len(self.samples) * 2 * 3 * 3 * BATCH_SIZE * self.plan.steps
        return once

    def run(self, device: torch.device, dtype: torch.dtype, cores: int) -> None:
        plan, weights = self.plan, self.plan.model_hash()
        # Work on other samples or with other weights has another name, and so is never resumed.
        name = digest(
            weights, str(dtype), [(each.row["key"], each.row.get("sha256")) for each in self.samples]
        )
        folder = plan.book.file.with_name(UNFINISHED) / name
        say(f"extract: fitting {plan.vocabulary:,} codes to {len(self.samples):,} training {plan.media}s.")
        if isinstance(plan, PixelCodes):
            training = Training(plan, self.pixels(plan, cores), device, dtype)
            with ProgressBar("fit", plan.steps, "steps") as bar:
                tensors = training.run(folder / "state.safetensors", cores, bar.advance)
        else:
            assert isinstance(plan, FeatureCodes)
            rows = self.features(load_extractor(plan.base, device, dtype), folder, cores)
            tensors = Tree.fitted(rows, plan.branches, plan.levels, plan.seed, cores).tensors()
        plan.book.write(tensors, plan.fitting_options, weights)

    def pixels(self, plan: PixelCodes, cores: int) -> torch.Tensor:
        def read(sample: Sample) -> torch.Tensor | None:
            try:
                return fit(decode_image(sample.read()), plan.preprocessing)
            except BadImage:
                return None

        images = torch.empty(len(self.samples), plan.image_size, plan.image_size, 3, dtype=torch.uint8)
        count = 0
        for pixels in map_on_cores(read, self.samples, cores):
            if pixels is not None:
                images[count], count = pixels, count + 1
        return self.some(images[:count])

    def features(self, extractor: Extractor, folder: Path, cores: int) -> torch.Tensor:
        """Rows in half precision, no more from one sample than its share."""
        share = math.ceil(max(FEWEST_ROWS, ROWS_PER_CODE * self.plan.vocabulary) / len(self.samples))

        def rows_of(sample: Sample, arrays: Arrays | BadSample) -> tuple[str, np.ndarray] | None:
            if isinstance(arrays, BadSample):
                return None
            seed = int(digest(self.plan.seed, sample.row.get("sha256")), 16)
            chosen = np.random.default_rng(seed).permutation(len(arrays["features"]))[:share]
            rows = torch.tensor(arrays["features"][chosen]).half()
            return sample.row["key"], rows[rows.isfinite().all(1)].numpy()

        parts: list[np.ndarray] = []
        with ProgressBar("fit", len(self.samples), f"{self.plan.media}s") as bar:
            for start in range(0, len(self.samples), SAMPLES_PER_FILE):
                samples = self.samples[start : start + SAMPLES_PER_FILE]
                file = folder / f"{start}.safetensors"
                if not file.is_file():
                    with atomic(file) as partial:
                        save_file(dict(filter(None, extractor.run(samples, cores, rows_of))), partial)
                by_key = load(file.read_bytes())
                parts += [by_key[sample.row["key"]] for sample in samples if sample.row["key"] in by_key]
                bar.advance(len(samples))
        return self.some(torch.from_numpy(np.concatenate(parts or [np.zeros(0)])))

    def some(self, rows: torch.Tensor) -> torch.Tensor:
        if not len(rows):
            raise VltkError(
                f"No training {self.plan.media} gave anything to fit: check the dataset with `vltk inspect`."
            )
        return rows


def keep_codebook(plan: CodesPlan, file: Path) -> None:
    """Leave the finished codebook, and nothing else of the fitting, in the artifact."""
    if plan.book.file != file:
        copy(plan.book.file, file)
    remove_folder(file.with_name(UNFINISHED))


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
