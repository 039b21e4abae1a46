"""Step localisation: a time for each of the steps that a video's task has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch.nn.functional as F

from vltk.batches.clips import Clips
from vltk.batches.frames import SPAN, frame_spans
from vltk.batches.streams import Layout, on_device_of
from vltk.batches.videos import VideoSource
from vltk.objectives.losses import Loss
from vltk.systems.system import System
from vltk.tasks.faults import require_steps
from vltk.tasks.ranker import Ranker
from vltk.tasks.task import Row, Settings, TaskBatch
from vltk.tasks.timed import Timed


@dataclass(frozen=True)
class StepSettings(Settings):
    ordered: bool = False  # whether the steps happen in the order in which they are listed
    reach: int = 1  # zero-shot, a frame is matched together with so many on either side

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "ordered")


def in_order(scores: np.ndarray) -> list[int]:
    """Of [steps, frames], a later frame for each step, with the best total. Too few frames are shared."""
    gap = int(scores.shape[1] >= len(scores))
    totals = [scores[0]]
    for own in scores[1:]:
        before = np.append([-np.inf] * gap, np.maximum.accumulate(totals[-1]))
        totals.append(own + before[: len(own)])
    chosen = [int(totals.pop().argmax())]
    for total in reversed(totals):
        chosen.append(int(total[: chosen[-1] + 1 - gap].argmax()))
    return chosen[::-1]


class Steps(Timed):
    table, inputs, targets = "steps", ("labels",), ("steps", "starts", "ends")
    defaults = StepSettings()
    has_zero_shot = True
    examples_at_once, validated = 32, 256
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {"crosstask": {"ordered": True}}

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        if not zero_shot:
            return super().obstacle(system, zero_shot)
        return None if system.ranks_by else "it has not learned to match a text with a video"

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require_steps(rows)
        return rows

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        rows, asked = batch.rows, Layout(list(map(len, batch["labels"])))
        texts = self.system.encode_text(self.tokens([label for row in rows for label in row["labels"]]))
        outputs = self.on_frames(texts, self.encode_images(batch), frame_spans(batch.visual)[0], asked.owners)
        middles, logits = outputs.layout.marks[SPAN].mean(1), outputs.values[:, 0]
        targets = np.zeros(len(middles), np.float32)
        for first, row in zip(asked.firsts, rows, strict=True):
            for step, start, end in zip(row["steps"], row["starts"], row["ends"], strict=True):
                own = slice(*outputs.layout.offsets[first + step : first + step + 2])
                targets[own][(start <= middles[own]) & (middles[own] < end)] = 1
        total = F.binary_cross_entropy_with_logits(logits, on_device_of(logits, targets), reduction="sum")
        return {"step": Loss(total, len(targets))}

    def predict_in(self, source: VideoSource, rows: list[Row]) -> list[Row]:
        found = []
        for row, scores in zip(rows, self._scores(source, rows), strict=True):
            frames = in_order(scores) if self.settings.ordered else scores.argmax(1)
            seconds = source.frame_spans(row["sample"])[frames].astype(float).mean(1)
            found.append({"prediction": seconds.round(4).tolist()})
        return found

    def _scores(self, source: VideoSource, rows: list[Row]) -> list[np.ndarray]:
        """Each [steps, frames]."""
        if self.zero_shot:
            clips = (Clips.around_frames(source, row["sample"], self.settings.reach) for row in rows)
            return [
                Ranker(self.system, own, self.tokens).matrix(row["labels"], np.arange(len(own)))
                for row, own in zip(rows, clips, strict=True)
            ]
        labels = [label for row in rows for label in row["labels"]]
        each = iter(self.throughout(source, labels, [row["sample"] for row in rows for _ in row["labels"]]))
        return [np.stack([next(each)[:, 0] for _ in row["labels"]]) for row in rows]


TASK = Steps
