"""Action segmentation: a label, or the background, for each second of a video. It reads no text."""

from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import Examples
from vltk.batches.frames import frame_spans
from vltk.batches.videos import VideoSource
from vltk.features.spans import row_spans
from vltk.metrics.steps import BACKGROUND
from vltk.objectives.losses import Loss, classification
from vltk.tasks.faults import require_steps
from vltk.tasks.task import Row, Settings, TaskBatch
from vltk.tasks.timed import Timed


class Segmentation(Timed):
    table, inputs, targets = "steps", (), ("labels", "steps", "starts", "ends")
    outputs = None
    label_rows = ("head.1.",)
    examples_at_once, validated = 32, 512

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require_steps(rows)
        return rows

    @classmethod
    def labels_of(cls, examples: Examples, settings: Any) -> list[str]:
        """The background is the first."""
        return sorted({BACKGROUND, *pc.list_flatten(examples.table["labels"]).unique().to_pylist()})

    @property
    def scoring(self) -> dict[str, Any]:
        return {"whole_videos": True}

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        (frames, spans), numbers = frame_spans(batch.visual), np.arange(len(batch))
        texts = self.system.encode_text(self.tokens([""] * len(batch)))
        logits = self.on_frames(texts, self.encode_images(batch), frames, numbers).values
        middles, targets = spans.mean(1), np.zeros(len(spans), np.int64)
        for number, row in zip(numbers, batch.rows, strict=True):
            for step, start, end in zip(row["steps"], row["starts"], row["ends"], strict=True):
                is_during = (frames.owners == number) & (start <= middles) & (middles < end)
                targets[is_during] = self.labels.index(row["labels"][step])
        return {"label": classification(logits, targets)}

    def predict_in(self, source: VideoSource, rows: list[Row]) -> list[Row]:
        samples, found = [row["sample"] for row in rows], []
        for sample, logits in zip(samples, self.throughout(source, [""] * len(rows), samples), strict=True):
            frames = source.frame_spans(sample)
            seconds = row_spans(round(float(frames[-1, 1]), 4), 1)
            best = logits.argmax(1)[frames[:, 0].searchsorted(seconds.mean(1), "right") - 1]
            labels = [self.labels[number] for number in best]
            found.append({"prediction": labels, "segments": _segments(labels, seconds.tolist())})
        return found


def _segments(labels: list[str], seconds: list[list[float]]) -> list[Row]:
    runs = ((label, list(run)) for label, run in groupby(range(len(labels)), labels.__getitem__))
    return [
        {"start": seconds[run[0]][0], "end": seconds[run[-1]][1], "label": label}
        for label, run in runs
        if label != BACKGROUND
    ]


TASK = Segmentation
