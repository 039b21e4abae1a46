"""The report of features: their boxes, cells or codes, drawn on the pictures that they came from."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.reports.page import Block, Card, Gallery, Note, Plots, Timeline
from vltk.reports.plots import histogram
from vltk.stages.report.album import FRAMES, Stored
from vltk.stages.report.overlays import Arrays, Overlay
from vltk.stages.report.sharded import Sharded
from vltk.stages.report.spreads import spreads
from vltk.stages.report.subject import commonest
from vltk.store.artifact import Artifact
from vltk.store.members import place_columns
from vltk.store.shards import Shard

SHOWN = 12
LARGEST_ARRAY = 4 << 20  # bytes. A long video's features are not needed, and not read
MOST_MARKS = 100
SAMPLES_OF_CODES, MOST_LABELS = 300, 500_000


class Features(Sharded):
    measured = ("rows",)

    @property
    def _details(self) -> dict[str, Any]:
        return self.artifact.manifest.details

    def headlines(self) -> Mapping[str, Any]:
        (stored, lost), rows = self.totals(), self.stored["rows"]
        return {
            "kind": self.artifact.manifest.options.get("features"),
            "samples": stored,
            "rows a sample": f"{pc.mean(rows).as_py():,.1f}".removesuffix(".0") if len(rows) else None,
            "feature width": self._details.get("widths", {}).get("features"),
            "vocabulary": self._details.get("vocabulary"),
            "failed": lost,
        }

    def sections(self) -> Mapping[str, Callable[[], Iterable[Block]]]:
        return {"On the pictures": self._gallery, "Statistics": self._statistics, "Failures": self.failures}

    def _gallery(self) -> Iterator[Block]:
        if not (samples := [Stored(*sample) for sample in self.some_samples(SHOWN)]):
            yield Note("Nothing is stored yet.")
            return
        originals, arrays = list(map(self._original, samples)), list(map(self._arrays, samples))
        overlay, is_video = Overlay(self._details, arrays), originals[0].is_video
        yield Note(overlay.legend)
        cards = []
        for sample, original, own in zip(samples, originals, arrays, strict=True):
            card = (
                _along_time(original, own, overlay)
                if is_video
                else Card(original.pictures(overlay.boxes(own)))
            )
            footer = f"{sample.row['key']} \u00b7 {sample.row['rows']:,} row{'s' * (sample.row['rows'] != 1)}"
            cards.append(replace(card, text=original.row["caption"] or "", footer=footer))
        yield Gallery(cards, 260 if not is_video else 900 if overlay.are_regions else 480)

    @cached_property
    def _dataset(self) -> Artifact:
        return self.artifact.unchecked_input(self.artifact.manifest.inputs[0])

    def _original(self, sample: Stored) -> Stored:
        """Features lie in the shard that has the number of their picture's."""
        shard = Shard(self._dataset.path, sample.shard.number)
        if not sample.shard.was_made_from(shard):
            raise self.artifact.changed(self._dataset.path)
        [row] = shard.stored(shard.columns()).filter(pc.field("key") == sample.row["key"]).to_pylist()
        return Stored(shard, row)

    def _arrays(self, sample: Stored, names: Sequence[str] = ()) -> Arrays:
        return {
            name: np.load(io.BytesIO(sample.member(f"{name}.npy")))
            for name in names or self._details["widths"]
            if name in ("boxes", "times", "codes") or sample.row[place_columns(name)[1]] <= LARGEST_ARRAY
        }

    def _statistics(self) -> Iterator[Block]:
        if not (rows := self.stored["rows"]):
            return
        if len(rows.unique()) > 1:
            yield from spreads({"Rows of a sample": (rows, "rows")})
        if vocabulary := self._details.get("vocabulary"):
            samples = [Stored(*sample) for sample in self.some_samples(SAMPLES_OF_CODES)]
            codes = np.concatenate([self._arrays(one, ["codes"])["codes"][:, 0] for one in samples])
            uses = np.sort(np.bincount(codes, minlength=vocabulary))[::-1]
            yield Note(f"{len(samples):,} samples use {(uses > 0).sum():,} of the {vocabulary:,} codes.")
            firsts = np.unique(np.linspace(0, vocabulary, 129).astype(int))
            means = np.add.reduceat(uses, firsts[:-1]) / np.diff(firsts)
            yield Plots([histogram("Uses of each code", means, firsts, "codes, the commonest first")])
        if len(labels := self._labels()):
            title = f"Commonest labels of {len(labels):,} regions, however unsure"
            yield commonest(title, ["label", "regions"], labels)

    def _labels(self) -> pa.ChunkedArray:
        parts: list[pa.Array] = []
        for shard in self.shards:
            if sum(map(len, parts)) < MOST_LABELS:
                tags = self.whole.stored_in(shard, ["tags"])["tags"].cast(pa.list_(pa.string()))
                parts += pc.list_flatten(tags).chunks
        return pa.chunked_array(parts, pa.string())


def _along_time(video: Stored, arrays: Arrays, overlay: Overlay) -> Card:
    """Some of the frames that were seen, each with its own rows, and a mark for every frame."""
    if "times" not in arrays:
        return Card(video.pictures())
    middles = arrays["times"].mean(1)
    every = np.unique(middles)
    times = every[_evenly(len(every), FRAMES)]
    pictures = video.pictures(times=times)
    if len(pictures) == len(times):
        for at, time in enumerate(times):
            own = {name: values[middles == time] for name, values in arrays.items()}
            pictures[at] = replace(pictures[at], boxes=overlay.boxes(own))
    seconds = max(video.row["duration"], float(every[-1]))
    return Card(pictures, timeline=Timeline(seconds, every[_evenly(len(every), MOST_MARKS)].tolist()))


def _evenly(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


SUBJECT = Features
