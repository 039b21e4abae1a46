"""GLUE (Wang et al., 2019) and its like: a class or a similarity for a text or two, with no image."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.examples import Examples
from vltk.batches.streams import on_device_of
from vltk.errors import VltkError
from vltk.metrics.labels import is_number
from vltk.nn.layers import Dropout, Linear
from vltk.objectives.losses import Loss, classification
from vltk.systems.system import System
from vltk.tasks.faults import require
from vltk.tasks.ranker import finite
from vltk.tasks.task import Row, Settings, Task, TaskBatch, Text

SIMILARITY = "stsb"  # the subset whose labels are numbers


class Glue(Task):
    """With no labels, it is a regression."""

    table = "glue"
    inputs = ("sentence1",)
    targets = ("label",)
    images = 0
    defaults = Settings(max_tokens=128)
    label_rows = ("head.1.",)
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {"glue": {"split": "dev_matched"}}  # if it is MNLI

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        width = system.pooled_width if system.fuses else system.text_width
        self.head = nn.Sequential(Dropout(system.preset.dropout), Linear(width, len(labels) or 1))

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return None

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        if len(subsets := rows["subset"].unique()) > 1:
            names = ", ".join(sorted(map(str, subsets.to_pylist())))
            raise VltkError(f"This table mixes the subsets {names}: fetch each of them alone.")
        if SIMILARITY in subsets.to_pylist():
            require(rows, ["label"], is_number, "the label must be a number")
        return rows

    @classmethod
    def labels_of(cls, examples: Examples, settings: Settings) -> list[str]:
        if SIMILARITY in examples.table["subset"].unique().to_pylist():
            return []
        return sorted(pc.drop_null(examples.table["label"]).unique().to_pylist())

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        logits = self._logits(batch)
        if self.labels:
            return {"label": classification(logits, np.array(list(map(self.labels.index, batch["label"]))))}
        truths = on_device_of(logits, np.array(batch["label"], np.float32))
        return {"similarity": Loss(F.mse_loss(logits[:, 0], truths, reduction="sum"), len(batch))}

    def predict(self, batch: TaskBatch) -> list[Row]:
        logits = finite(self._logits(batch))
        if self.labels:
            return [{"prediction": self.labels[best]} for best in logits.argmax(1).tolist()]
        return [{"prediction": f"{value:.6g}"} for value in logits[:, 0].tolist()]

    def _logits(self, batch: TaskBatch) -> Tensor:
        rows = batch.rows
        are_pairs = self.system.fuses and any(row.get("sentence2") is not None for row in batch.all_rows)
        sides = [(row["sentence1"], row.get("sentence2") or "") for row in rows]
        texts: list[Text] = [pair if are_pairs else " ".join(filter(None, pair)) for pair in sides]
        if self.system.fuses:
            return self.head(self.pooled(batch, texts)).float()
        return self.head(self.system.encode_text(self.tokens(texts)).mean()).float()


TASK = Glue
