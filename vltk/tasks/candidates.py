"""Choosing among candidates, of which each question has its own number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, filled, on_device_of
from vltk.metrics.retrieval import blocks
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss
from vltk.systems.system import System
from vltk.tasks.ranker import finite
from vltk.tasks.task import Task, TaskBatch, Text

ABSENT = -1e4  # the score of a candidate that pads a question. Infinity times a weight of 0 would be NaN
PAIRS_AT_ONCE = 512


def choice_loss(scores: Tensor, weights: Sequence[np.ndarray]) -> Loss:
    """Cross-entropy within each question, whose scores lie end to end, to its candidates' weights.

    A question whose weights are all 0 is left out.
    """
    layout = Layout(list(map(len, weights)))
    targets = np.zeros((len(layout), layout.lengths.max(initial=1)), np.float32)
    targets[layout.owners, layout.positions] = np.concatenate([[], *weights])
    totals = targets.sum(1, keepdims=True)
    logits = filled(Stream(scores.float(), layout), ABSENT, targets.shape[1])
    shares = on_device_of(scores, targets / np.where(totals, totals, 1))
    return Loss(
        F.cross_entropy(logits, shares, reduction="sum"), int(np.count_nonzero(totals)), logits=logits
    )


def only(right: int, among: int) -> np.ndarray:
    return np.arange(among) == right


def by_question(scores: Tensor, counts: Sequence[int]) -> list[np.ndarray]:
    return np.split(finite(scores).cpu().double().numpy(), np.cumsum(counts)[:-1])


def pair_scores(
    system: System,
    score: Callable[[Stream, Stream], Tensor],
    tokens: Stream,
    encoded: Stream,
    texts: np.ndarray,
    images: np.ndarray,
) -> Tensor:
    """Of text `texts[n]` with encoded image `images[n]`, in parts, which bounds the memory of scoring."""
    parts = blocks(len(texts), PAIRS_AT_ONCE)
    found = [
        score(system.encode_text(tokens.select(texts[one])), encoded.select(images[one])) for one in parts
    ]
    return torch.cat(found).float()


def _run_together(tokens: Stream) -> Stream:
    """Each pair as one text: without the end token of its first side."""
    text = tokens.only(np.diff(tokens.layout.marks["segment"], append=0) < 1)
    return text.with_marks(segment=np.zeros(len(text.values), np.int64))


class Matching(Task):
    """Candidates are texts, scored as the system has learned to match them, or else by a new head."""

    has_zero_shot = True

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        self.head = None
        if not system.ranks_by:
            self.head = nn.Sequential(
                Transform(self.shape(system.pooled_width)), Linear(system.pooled_width, 1)
            )

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        if system.ranks_by or (system.fuses and not zero_shot):
            return None
        return "it has not learned to match a text with an image"

    def joined(self, first: str, second: str) -> Text:
        """A pair even where `match` will make one text of it, so that its longer side is the one cut."""
        return first, second if self._has_segments else f" {second}"

    @property
    def _has_segments(self) -> bool:
        """Only a fusion encoder that is being taught the task has use for two."""
        return self.system.fuses and not self.zero_shot

    def match(self, batch: TaskBatch, tokens: Stream, images: np.ndarray) -> Tensor:
        """The score of each text with the batch's image number `images[n]`."""
        score = self._by_head if self.head else self.system.pair_scores
        tokens = tokens if self._has_segments else _run_together(tokens)
        return pair_scores(
            self.system, score, tokens, self.encode_images(batch), np.arange(len(images)), images
        )

    def _by_head(self, texts: Stream, images: Stream) -> Tensor:
        assert self.head
        return self.head(self.system.fuse(texts, images).pooled)[:, 0]

    @property
    def protocol(self) -> dict[str, Any]:
        return {"ranked_by": self.system.ranks_by or "a head on the pooled state"}
