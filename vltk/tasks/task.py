"""What fine-tuning, evaluation and prediction ask of a task, and what every task may use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from vltk.batches.examples import Examples
from vltk.batches.streams import Layout, Stream
from vltk.batches.task_loader import Row, TaskBatch, TaskLoader
from vltk.errors import UsageError
from vltk.metrics.measures import Scored
from vltk.metrics.scales import is_higher_better
from vltk.metrics.scoring import main_measure, score
from vltk.nn.embedders import TextEmbedder
from vltk.nn.layers import Shape
from vltk.objectives.losses import Loss
from vltk.systems.system import System

__all__ = ["Row", "Settings", "Task", "TaskBatch", "TaskLoader"]

Text = str | tuple[str, str]  # a pair becomes: start, first, end, second, end


@dataclass(frozen=True)
class Settings:
    """A task's own part of --set, for `finetune` and `eval`. Values are int, float, bool or str."""

    max_tokens: int = 40  # or as many as the system has positions for

    # Those that `eval --set` may change, since they do not touch the weights: a beam's width, say.
    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens",)
    kept_once_set: ClassVar[tuple[str, ...]] = ()  # of those, any that may only fill a gap that training left

    @property
    def pace(self) -> float:
        """A factor on the usual learning rate."""
        return 1


class Task(nn.Module):
    """A head on a system. Its weights are drawn by `initialise` once it is built, and then `start` is called.

    Examples reach it as rows of its table, with `id`, `split` and `media`, and with `samples` and `images`:
    the numbers of its images among the stored samples, and ids that are equal for one picture. `sample` and
    `image` are those of the first.
    """

    table: ClassVar[str]  # a key of `sources.tables.TABLES`
    inputs: ClassVar[tuple[str, ...]]  # the columns that an example cannot do without
    targets: ClassVar[tuple[str, ...]]  # a row that lacks one is not trained on, and is predicted only
    images: ClassVar[int | None] = 1  # for each example; None is any number
    defaults: ClassVar[Settings] = Settings()
    recipe: ClassVar[Mapping[str, Any]] = {}  # changes to the training settings, such as `epochs` or `rates`
    has_zero_shot: ClassVar[bool] = False  # whether it can score a model that was not fine-tuned for it
    examples_at_once: ClassVar[int] = 128  # when predicting
    validated: ClassVar[int] = 2048  # about how many held-out examples a validation scores
    label_rows: ClassVar[tuple[str, ...]] = ()  # the starts of the names of weights with a row for each label
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # by dataset, the papers' `split` and settings

    system: System

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        """With `zero_shot`, it must make no weights."""
        super().__init__()
        vars(self)["system"] = system  # not a part of it: several tasks may share one
        self.settings, self.labels, self.zero_shot = settings, list(labels), zero_shot
        self.name, self.number = "", 0  # in the table of tasks, and among its model's
        self.cut_texts: set[int] | None = None  # if wanted, the hashes of those too long to read whole

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        """Why the system cannot do it, as the end of "This model cannot do vqa, since ..."."""
        return None if system.fuses else "its text and its image never meet in one encoder"

    @classmethod
    def choose(cls, rows: pa.Table, settings: Any, training: bool) -> pa.Table:
        """The rows as it wants them. It may drop, repeat or add to them, while ids stay distinct."""
        return rows

    @classmethod
    def labels_of(cls, examples: Examples, settings: Any) -> list[str]:
        """The classes of its head, saved with the model. Zero-shot, these are the examples to be scored."""
        return []

    def start(self) -> None:
        """Before the first step, with no gradient: copy what the system's own heads have learned."""

    def meet(self, examples: Examples) -> None:
        """It is shown the training examples before every run, a resumed one too."""

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        """Losses by name, as sums and counts, for the part's examples. Their means are added up."""
        raise NotImplementedError

    def predict(self, batch: TaskBatch) -> list[Row]:
        """A row of `predictions.parquet`, without the id, for each example. It reads no target column."""
        raise NotImplementedError

    def each_prediction(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> Iterator[Row]:
        """Those of the examples in turn. A task that needs more than a batch of them replaces this."""
        for batch in loader.in_order(self.examples_at_once, on_progress):
            yield from self.predict(batch)

    @torch.no_grad()
    def predict_all(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> pa.Table:
        """`on_progress` counts examples."""
        ids, found = loader.examples.table["id"].to_pylist(), self.each_prediction(loader, on_progress)
        return pa.Table.from_pylist([{"id": id_} | row for id_, row in zip(ids, found, strict=True)])

    def work(self, examples: Examples) -> int:
        """What the time to predict them grows with."""
        return len(examples)

    def score(self, rows: pa.Table, predictions: pa.Table, intervals: bool = True) -> Scored:
        """`rows` are the split's, as `choose` left them."""
        return score(self.name, rows, predictions, intervals=intervals, **self.scoring)

    def main_score(self, scored: Scored) -> float:
        """Higher is better. It chooses the best weights."""
        if not scored.scores:
            return 0.0
        name = main_measure(self.name, scored.scores)
        return scored.scores[name] if is_higher_better(name) else -scored.scores[name]

    def part_scorer(self, whole: pa.Table) -> Callable[[pa.Table, pa.Table], Scored]:
        """`score`, for some of these rows."""
        return self.score

    @property
    def scoring(self) -> dict[str, Any]:
        """Options for its scorer in `vltk.metrics`."""
        return {}

    @property
    def protocol(self) -> dict[str, Any]:
        """What a reader of its scores must know, beside its settings."""
        return {}

    def shape(self, width: int) -> Shape:
        """For a head on states of that width."""
        return Shape(width, 1, self.system.preset.dropout)

    @property
    def device(self) -> torch.device:
        return next(self.system.parameters()).device

    @property
    def max_tokens(self) -> int:
        design = self.system.design.text
        embedders = [one for one in self.system.modules() if isinstance(one, TextEmbedder)]
        known = [one.positions.num_embeddings for one in embedders] + ([design.positions] if design else [])
        return min(self.settings.max_tokens, *known or [self.system.preset.max_tokens])

    def tokens(self, texts: Sequence[Text]) -> Stream:
        """On the device, with the marks `segment` and `task`. The longer side of a pair is cut first."""
        text = self._encoded(texts, most := self.max_tokens)
        if self.cut_texts is not None and (full := list(compress(texts, text.layout.lengths == most))):
            are_longer = self._encoded(full, most + 1).layout.lengths > most
            self.cut_texts.update(map(hash, compress(full, are_longer)))
        return text.with_marks(task=np.full(len(text.values), self.number)).to(self.device)

    def _encoded(self, texts: Sequence[Text], most: int) -> Stream:
        tokenizer = self.system.tokenizer
        if texts and not isinstance(texts[0], str):
            return tokenizer.encode_pairs([one[0] for one in texts], [one[1] for one in texts], most)
        text = tokenizer.encode(list(map(str, texts)), most)
        return text.with_marks(segment=np.zeros(len(text.values), np.int64))

    def encode_images(self, batch: TaskBatch) -> Stream:
        """Each of the batch's images or, if it has none, a blank for each example, as in pretraining."""
        if batch.visual:
            return self.system.encode_images(batch.visual)
        side = getattr(self.system.preset, "patch_size", 0)
        widths = self.system.data.widths or {"patches": 3 * side**2, "cells": 2}
        types = {"patches": torch.uint8, "codes": torch.long}
        blank = {
            name: Stream(torch.zeros(1, width, dtype=types.get(name), device=self.device), Layout([1]))
            for name, width in widths.items()
        }
        return self.system.encode_images(blank).select(np.zeros(len(batch), np.int64))

    def pooled(self, batch: TaskBatch, texts: Sequence[Text]) -> Tensor:
        """The pooled state of each text with the image in its place."""
        images = self.encode_images(batch)
        return self.system.fuse(self.system.encode_text(self.tokens(texts)), images).pooled


def no_head(task: str) -> UsageError:
    return UsageError(f"This model has no head for {task}: train one with `vltk finetune --task {task}`.")
