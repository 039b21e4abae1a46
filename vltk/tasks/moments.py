"""Moment retrieval: the span of a video that a text describes.

Each frame has a logit for being in the span, one for starting it and one for ending it. A span's score is the
sum of those that it claims. It competes with every other span, and with "nowhere", whose score is 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.clips import Clips
from vltk.batches.frames import SPAN, frame_spans
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of
from vltk.batches.videos import VideoSource
from vltk.metrics.boxes import iou
from vltk.metrics.retrieval import best_columns
from vltk.objectives.losses import Loss, classification, contrast
from vltk.tasks.candidates import ABSENT
from vltk.tasks.faults import require
from vltk.tasks.negatives import as_pairs, equal_texts, wrong_texts
from vltk.tasks.ranker import no_progress
from vltk.tasks.task import Row, Settings, TaskBatch
from vltk.tasks.timed import Timed

CANDIDATES = 1000  # kept for a text, before those that overlap are dropped


@dataclass(frozen=True)
class MomentSettings(Settings):
    negatives: int = 0  # texts for which a video must find nothing. A window of a longer one meets at least 1
    most_overlap: float = 0.5  # the IoU above which the lesser of two spans is dropped

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "most_overlap")


def span_scores(outputs: Stream) -> tuple[Tensor, np.ndarray]:
    """[pairs, spans] scores and [pairs, spans, 2] seconds. A span that a short video lacks is ABSENT."""
    layout, values = outputs.layout, outputs.values
    shape, places = (len(layout), int(layout.lengths.max())), (layout.owners, layout.positions)
    seconds = np.zeros((*shape, 2), np.float32)
    seconds[places] = layout.marks[SPAN]
    padded = values.new_zeros(*shape, 3).index_put(tuple(on_device_of(values, at) for at in places), values)
    inside, starting, ending = padded.unbind(2)
    so_far, (firsts, lasts) = inside.cumsum(1), np.triu_indices(shape[1])
    scores = (starting + inside - so_far).index_select(1, on_device_of(values, firsts))
    scores = scores + (ending + so_far).index_select(1, on_device_of(values, lasts))
    scores = scores.masked_fill(on_device_of(values, lasts >= layout.lengths[:, None]), ABSENT)
    return scores, np.stack([seconds[:, firsts, 0], seconds[:, lasts, 1]], 2)


def nearest_span(spans: np.ndarray, start: float, end: float) -> int:
    """That of the highest IoU or, where none overlaps, of the nearest bounds."""
    distances = np.where(spans[:, 1] > spans[:, 0], np.abs(spans - (start, end)).sum(1), np.inf)
    return int(np.lexsort((distances, -iou(spans, [[start, end]])[:, 0]))[0])


def without_overlaps(found: np.ndarray, most_overlap: float, count: int) -> np.ndarray:
    """Of [spans, 4], which are a video's number, a start, an end and a score, best first."""
    kept: list[np.ndarray] = []
    while len(found) and len(kept) < count:
        kept.append(best := found[0])
        found = found[1:]
        found = found[(found[:, 0] != best[0]) | (iou(found[:, 1:3], [best[1:3]])[:, 0] <= most_overlap)]
    return np.array(kept, float).round(4)


class Moments(Timed):
    table, inputs, targets = "moments", ("text",), ("start", "end")
    defaults = MomentSettings()
    outputs = 3
    listed = 10  # spans in a prediction
    from_each_window = CANDIDATES
    trains_vectors = False

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require(rows, ["start", "end"], lambda start, end: start <= end, "the start must not follow the end")
        return rows

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        system, count = self.system, len(batch)
        pairs = as_pairs(batch, self.tokens([row["text"] for row in batch.all_rows]))
        frames = frame_spans(batch.visual)[0]
        wrong, is_wrong = self._wrong_texts(batch, pairs, frames)
        needed, numbers = np.unique(np.append(batch.places, wrong[is_wrong]), return_inverse=True)
        texts = system.encode_text(pairs.text.select(needed)).select(numbers)
        videos = self.encode_images(batch)
        owners = np.append(np.arange(count), is_wrong.nonzero()[0])
        scores, spans = span_scores(self.on_frames(texts, videos, frames, owners))
        targets = np.zeros(len(owners), np.int64)
        targets[:count] = 1 + np.array(list(map(nearest_span, spans[:count], batch["start"], batch["end"])))
        losses = {"span": classification(F.pad(scores, (1, 0)), targets)}
        if self.trains_vectors and system.has_vectors:
            own = system.text_vectors(texts.select(np.arange(count)))
            losses["contrastive"] = contrast(own, system.image_vectors(videos), pairs)
        return losses

    def _wrong_texts(self, batch: TaskBatch, pairs: Batch, frames: Layout) -> tuple[np.ndarray, np.ndarray]:
        """A training window holds its moment, but most that are searched do not, and must say "nowhere".

        A window's wrong texts include those of its own video whose moments lie elsewhere.
        """
        is_window, count = np.isin(batch.places, batch.in_windows)[:, None], self.settings.negatives
        starts, ends = np.array([[row["start"], row["end"]] for row in batch.all_rows]).T
        since, until = frames.marks[SPAN][frames.firsts, :1], frames.marks[SPAN][frames.lasts, 1:]
        is_shown = batch.image_ids[batch.places, None] == batch.image_ids  # [part, global batch]
        is_shown &= ~is_window | ((starts <= until) & (ends >= since))
        is_shown[np.arange(len(batch)), batch.places] = True
        wrong, is_wrong = wrong_texts(pairs, max(count, 1), is_shown @ equal_texts(pairs))
        return wrong, is_wrong & (is_window | (count > 0))

    def predict_in(self, source: VideoSource, rows: list[Row]) -> list[Row]:
        windows, askers = self.own_windows(source, [row["sample"] for row in rows])
        found = self.best_spans([row["text"] for row in rows], windows, askers)
        return [{"prediction": own[:, 1:].tolist()} for own in found]

    def best_spans(
        self,
        texts: Sequence[str],
        windows: Clips,
        askers: Sequence[np.ndarray],
        on_pairs: Callable[[int], None] = no_progress,
        count: int | None = None,
    ) -> list[np.ndarray]:
        """For each text, [spans, 4]: a place in `windows.videos`, a start, an end and a score, best first.

        There are `count`, if the windows hold so many, or else as many as a prediction lists.
        """
        from_each, kept = (count * CANDIDATES,) * 2 if count else (self.from_each_window, CANDIDATES)
        found = [np.empty((0, 4), np.float32)] * len(texts)
        for asking, numbers, outputs in self.scan(texts, windows, askers):
            on_device, spans = span_scores(outputs)
            scores = on_device.cpu().numpy()
            best = np.arange(len(scores))[:, None], best_columns(scores, from_each)
            videos = np.broadcast_to(np.float32(windows.owners[numbers, None]), best[1].shape)
            candidates = np.dstack([videos, spans[best], scores[best]])
            for text in np.unique(asking):
                both = np.concatenate([found[text], *candidates[asking == text]])
                both = both[both[:, 3] != ABSENT]
                found[text] = both[(-both[:, 3]).argsort(kind="stable")[:kept]]
            on_pairs(len(asking))
        return [without_overlaps(own, self.settings.most_overlap, count or self.listed) for own in found]


TASK = Moments
