"""Pointing at what some words name: the head that referring expressions and phrase grounding share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vltk.batches.streams import on_device_of, take
from vltk.metrics.boxes import iou
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss
from vltk.systems.system import System
from vltk.tasks.candidates import by_question, choice_loss
from vltk.tasks.regions import Seen, blend, boxes_of_regions, obstacle_to_boxes
from vltk.tasks.spans import Spans
from vltk.tasks.task import Row, Task, TaskBatch

NEARLY = 0.9  # of the best overlap with the target, which makes a proposal right too
TILING_SLACK = 0.01  # stored boxes are in half precision


def proposals(regions: np.ndarray, scores: Tensor) -> tuple[np.ndarray, Tensor]:
    """The regions or, if they tile the picture, every rectangle of cells, scored by the sum of its cells."""
    (lefts, column), (tops, row) = (np.unique(edge, return_inverse=True) for edge in regions.T[:2])
    area = np.prod(regions[:, 2:] - regions[:, :2], axis=1).sum()
    is_grid = np.array_equal(row * len(lefts) + column, np.arange(len(lefts) * len(tops)))
    if not is_grid or abs(area - 1) > TILING_SLACK:
        return regions, scores
    (across, x0, x1), (down, y0, y1) = _runs(lefts), _runs(tops)
    sums = on_device_of(scores, down) @ scores.view(len(tops), -1) @ on_device_of(scores, across).T
    return np.stack(np.broadcast_arrays(x0, y0[:, None], x1, y1[:, None]), -1).reshape(-1, 4), sums.flatten()


def _runs(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every run of cells along one axis: which cells it has, and where it starts and ends."""
    cells, (first, last) = np.arange(len(starts)), np.triu_indices(len(starts))
    has = (first[:, None] <= cells) & (cells <= last[:, None])
    return has.astype(np.float32), starts[first], np.append(starts[1:], 1)[last]


class Pointing(Task):
    """A region's score is its product with the mean of the words' states."""

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        self.query = Linear(system.text_width, system.region_width)
        self.key = Transform(self.shape(system.region_width))

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return obstacle_to_boxes(system)

    def phrase(self, row: Row) -> tuple[str, int, int]:
        """A text, and the start and end of the words that name something."""
        raise NotImplementedError

    def truth(self, row: Row) -> Sequence[Sequence[float]]:
        """Boxes, any of which is right."""
        raise NotImplementedError

    def given(self, row: Row) -> list[list[float]] | None:
        """The example's own candidates, if it is to choose among those."""
        return None

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        boxes, scores = self._candidates(batch)
        overlaps = [iou(own, self.truth(row)).max(1) for own, row in zip(boxes, batch.rows, strict=True)]
        return {"box": choice_loss(scores, [one * (one >= NEARLY * one.max()) for one in overlaps])}

    def ranked(self, batch: TaskBatch, count: int) -> list[list[list[float]]]:
        """Each example's best boxes."""
        boxes, scores = self._candidates(batch)
        each = by_question(scores, list(map(len, boxes)))
        # A tie goes by the corners, since some tables always list the target first.
        orders = (np.lexsort((own.sum(1), -one))[:count] for own, one in zip(boxes, each, strict=True))
        return [own[order].tolist() for own, order in zip(boxes, orders, strict=True)]

    def _candidates(self, batch: TaskBatch) -> tuple[list[np.ndarray], Tensor]:
        rows = batch.rows
        phrases = list(map(self.phrase, rows))
        tokens = self.tokens(texts := [text for text, *_ in phrases])
        seen, spans = Seen.of(self, batch, tokens), Spans.of(texts, tokens, self.system.tokenizer)
        queries = self.query(spans.means(seen.words, [(at, *span[1:]) for at, span in enumerate(phrases)]))
        queries = take(queries, np.arange(len(rows)).repeat(seen.counts))
        scores = (
            torch.linalg.vecdot(queries.float(), self.key(seen.regions).float()) / queries.shape[1] ** 0.5
        )
        found = [
            (np.array(boxes), blend(boxes, regions, own))
            if (boxes := self.given(row))
            else proposals(regions, own)
            for row, regions, own in zip(
                rows, boxes_of_regions(self.system, batch), seen.by_image(scores), strict=True
            )
        ]
        return [boxes for boxes, _ in found], torch.cat([own for _, own in found])

    @property
    def protocol(self) -> dict[str, Any]:
        return {"candidates": "the model's regions or, on a grid, every rectangle of cells"}
