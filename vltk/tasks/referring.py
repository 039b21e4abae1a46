"""Referring expressions: RefCOCO and its kin, and Visual7W's pointing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError
from vltk.tasks.faults import require_positions
from vltk.tasks.pointing import Pointing
from vltk.tasks.task import Row, Settings, TaskBatch


@dataclass(frozen=True)
class ReferringSettings(Settings):
    given_boxes: bool = False  # choose among the example's `boxes`, and not among the model's own regions

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "given_boxes")


class Referring(Pointing):
    table = "referring"
    inputs = ("text",)
    targets = ("boxes", "target")
    defaults = ReferringSettings()
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "visual7w-pointing": {"split": "test", "given_boxes": True}
    }
    settings: ReferringSettings

    @classmethod
    def choose(cls, rows: pa.Table, settings: ReferringSettings, training: bool) -> pa.Table:
        require_positions(rows, "target", "boxes")
        if settings.given_boxes and pc.max(pc.list_value_length(rows["boxes"])).as_py() == 1:
            raise UsageError("Each example has one box, which leaves no choice: leave given_boxes out.")
        return rows

    def phrase(self, row: Row) -> tuple[str, int, int]:
        return row["text"], 0, len(row["text"])

    def truth(self, row: Row) -> Sequence[Sequence[float]]:
        return [row["boxes"][row["target"]]]

    def given(self, row: Row) -> list[list[float]] | None:
        return row.get("boxes") if self.settings.given_boxes else None

    def predict(self, batch: TaskBatch) -> list[Row]:
        return [{"prediction": box} for [box] in self.ranked(batch, 1)]

    @property
    def protocol(self) -> dict[str, Any]:
        return {"candidates": "each example's own boxes"} if self.settings.given_boxes else super().protocol


TASK = Referring
