"""Probing with foils: VALSE, SugarCrepe and Winoground, beside what the text alone gives away."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from vltk.objectives.losses import Loss, classification
from vltk.tasks.candidates import Matching
from vltk.tasks.faults import require
from vltk.tasks.task import Row, Settings, TaskBatch


@dataclass(frozen=True)
class FoilSettings(Settings):
    max_tokens: int = 77
    language_model: str = ""  # the text-only baseline. Without one, it is the model itself with a blank image

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "language_model")


class Foils(Matching):
    table = "foils"
    inputs = ("caption", "foil")
    targets = ()
    images = None
    defaults = FoilSettings()
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        name: {"split": "test"} for name in ("valse", "sugarcrepe", "winoground")
    }
    settings: FoilSettings

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require(rows, ["media"], lambda media: len(media) in (1, 2), "there must be one image or two")
        return rows

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        """A second image's caption is the foil."""
        return {"foil": classification(self._scores(batch, batch.images.owners), batch.images.positions)}

    def predict(self, batch: TaskBatch) -> list[Row]:
        scores = self._scores(batch, batch.images.owners).cpu().double()
        scores = scores.sigmoid() if self._gives_probabilities else scores
        by_example = scores.split(batch.images.lengths.tolist())
        return [
            {"prediction": [*seen.flatten().tolist(), *unseen]}
            for seen, unseen in zip(by_example, self._text_only(batch), strict=True)
        ]

    def _scores(self, batch: TaskBatch, examples: np.ndarray) -> Tensor:
        """[images, caption or foil], given the example of each image."""
        rows = batch.rows
        tokens = self.tokens([rows[at][column] for at in examples for column in self.inputs])
        return self.match(batch, tokens, np.arange(len(examples)).repeat(2)).view(-1, 2)

    def _text_only(self, batch: TaskBatch) -> list[list[float]]:
        if self.settings.language_model:
            texts = [row[column] for row in batch.rows for column in self.inputs]
            return self._fluency(texts).view(-1, 2).tolist()
        return self._scores(replace(batch, visual={}), np.arange(len(batch))).tolist()

    @cached_property
    def _fluency(self) -> Callable[[Sequence[str]], Tensor]:
        from vltk.tasks.fluency import Fluency  # transformers is slow to import

        return Fluency(self.settings.language_model, self.device)

    @property
    def _gives_probabilities(self) -> bool:
        return self.system.ranks_by == "matching logit"

    @property
    def scoring(self) -> dict[str, Any]:
        return {"probabilities": self._gives_probabilities, "text_only": True}

    @property
    def protocol(self) -> dict[str, Any]:
        name = self.settings.language_model
        baseline = f"the lower perplexity under {name}" if name else "the same model, with a blank image"
        return super().protocol | {"text_only": baseline}


TASK = Foils
