"""A task's examples to batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vltk.batches.augment import LOTS
from vltk.batches.draws import Draws
from vltk.batches.examples import HELD_OUT_SEED, Examples
from vltk.batches.streams import Layout
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import Visual, VisualSource

Row = dict[str, Any]  # an example: `id`, `split`, `media` and the columns of its task's table


@dataclass(frozen=True)
class TaskBatch:
    """A global batch, or a part of one. A part still has all the rows, from which negatives are drawn."""

    draws: Draws
    all_rows: list[Row]  # [global batch]
    image_ids: np.ndarray  # [global batch], of each example's first image; equal for equal images
    places: np.ndarray  # [part], where its examples stand in the global batch
    visual: Visual  # the images of each of the part's examples in turn; empty if they have none
    images: Layout  # which of those belong to which example: see its `firsts` and `owners`
    task: str = ""
    source: VisualSource | None = None  # in place of `visual`, where a task loads the images that it reaches
    in_windows: Sequence[int] = ()  # the places of the examples with a span whose videos are shown in part

    @property
    def rows(self) -> list[Row]:
        return [self.all_rows[place] for place in self.places]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, column: str) -> list[Any]:
        """A value for each example of the part."""
        return [self.all_rows[place][column] for place in self.places]

    def split(self, parts: int) -> list["TaskBatch"]:
        return [self._only(chosen) for chosen in np.array_split(np.arange(len(self)), parts)]

    def _only(self, chosen: np.ndarray) -> "TaskBatch":
        images, sequences = self.images.select(chosen)
        visual = {name: stream.select(sequences) for name, stream in self.visual.items()}
        return replace(self, places=self.places[chosen], visual=visual, images=images)


@dataclass
class TaskLoader:
    examples: Examples  # as `Examples.read_table` gives them
    source: VisualSource | None  # None if the task has no images
    device: torch.device
    task: str = ""

    def batch(
        self, numbers: np.ndarray, draws: Draws, rank: int = 0, ranks: int = 1, augment: bool = False
    ) -> TaskBatch:
        """One rank's part of the batch of these examples."""
        chosen = self.examples.take(numbers)
        rows, places = chosen.table.to_pylist(), np.array_split(np.arange(len(numbers)), ranks)[rank]
        images = Layout([len(rows[place]["samples"]) for place in places])
        visual: Visual = {}
        in_windows: list[int] = []
        if "links" in chosen.table.column_names:  # an example has a whole building, and visits little of it
            return TaskBatch(draws, rows, chosen["image"], places, visual, images, self.task, self.source)
        if self.source and images.offsets[-1]:
            samples = np.array([sample for place in places for sample in rows[place]["samples"]])
            where = places[images.owners, None], images.positions[:, None], np.arange(LOTS)
            lots = draws.uniform("augment", *where) if augment else None
            if augment and isinstance(self.source, VideoSource) and (spans := chosen.spans()) is not None:
                visual = self.source.load(samples, self.device, lots, spans[places[images.owners]])
                in_windows = places[images.owners][list(map(self.source.is_long, samples))].tolist()
            else:
                visual = self.source.load(samples, self.device, lots)
        return TaskBatch(
            draws, rows, chosen["image"], places, visual, images, self.task, in_windows=in_windows
        )

    def in_order(
        self, batch_size: int, on_progress: Callable[[int], None] = lambda count: None
    ) -> Iterator[TaskBatch]:
        """Every example once, as they lie on disk."""
        for step, start in enumerate(range(0, len(self.examples), batch_size)):
            numbers = np.arange(start, min(start + batch_size, len(self.examples)))
            yield self.batch(numbers, Draws(HELD_OUT_SEED, step))
            on_progress(len(numbers))
