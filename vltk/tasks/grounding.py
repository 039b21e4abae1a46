"""Phrase grounding, as in Flickr30k Entities (Plummer et al., 2015)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.metrics.boxes import PHRASE_CUTOFFS
from vltk.tasks.faults import require
from vltk.tasks.pointing import Pointing
from vltk.tasks.task import Row, Settings, TaskBatch


@dataclass(frozen=True)
class GroundingSettings(Settings):
    max_tokens: int = 96
    merged_boxes: bool = False  # the target is the box around all a phrase's boxes, and not any one of them

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "merged_boxes")


class Grounding(Pointing):
    table = "phrases"
    inputs = ("sentence",)
    targets = ("boxes",)
    defaults = GroundingSettings()
    settings: GroundingSettings

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        require(
            rows,
            ["sentence", "start", "end"],
            lambda sentence, start, end: 0 <= start < end <= len(sentence),
            "start and end must be positions of characters in the sentence",
        )
        return rows.filter(pc.greater(pc.list_value_length(rows["boxes"]), 0)) if training else rows

    def phrase(self, row: Row) -> tuple[str, int, int]:
        return row["sentence"], row.get("start") or 0, row.get("end") or len(row["sentence"])

    def truth(self, row: Row) -> Sequence[Sequence[float]]:
        if not self.settings.merged_boxes:
            return row["boxes"]
        return [[*np.min(row["boxes"], 0)[:2], *np.max(row["boxes"], 0)[2:]]]

    def predict(self, batch: TaskBatch) -> list[Row]:
        return [{"prediction": boxes} for boxes in self.ranked(batch, max(PHRASE_CUTOFFS))]

    @property
    def scoring(self) -> dict[str, Any]:
        return {"target": "merged" if self.settings.merged_boxes else "any"}


TASK = Grounding
