"""Visual relationships (Lu et al., 2016): the predicate between two boxes, given with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from operator import eq, le
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.examples import Examples
from vltk.batches.streams import Layout, on_device_of, take
from vltk.metrics.boxes import RELATIONSHIP_CUTOFFS
from vltk.metrics.measures import Scored
from vltk.nn.heads import Transform
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss, classification
from vltk.systems.specialised.rvl_bert import RvlBert
from vltk.systems.system import System
from vltk.tasks.faults import require, require_positions
from vltk.tasks.pair_readers import AllAtOnce, PairByPair
from vltk.tasks.ranker import finite
from vltk.tasks.regions import obstacle_to_boxes
from vltk.tasks.task import Row, Settings, Task, TaskBatch

Pairs = list[tuple[int, int]]


@dataclass(frozen=True)
class RelationshipSettings(Settings):
    max_tokens: int = 128
    all_pairs: bool = False  # search every ordered pair of boxes, and not just those known to be related

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "all_pairs")


def _every_pair(row: Row) -> Pairs:
    return list(permutations(range(len(row["boxes"])), 2))


def _known_pairs(row: Row) -> Pairs:
    return list(zip(row.get("subjects") or (), row.get("objects") or (), strict=True))


class Relationships(Task):
    table = "relationships"
    inputs = ("boxes",)
    targets = ("subjects", "predicates", "objects")
    defaults = RelationshipSettings()
    label_rows = ("predicates.",)
    settings: RelationshipSettings

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        width = system.region_width
        self.reader = PairByPair(system) if isinstance(system, RvlBert) else AllAtOnce(system)
        self.transform = Transform(self.shape(width))
        self.related, self.predicates = Linear(width, 1), Linear(width, len(labels))

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return obstacle_to_boxes(system)

    @classmethod
    def choose(cls, rows: pa.Table, settings: Settings, training: bool) -> pa.Table:
        counts = {name: pc.list_value_length(rows[name]).fill_null(0) for name in cls.targets}
        counted = pa.table({"id": rows["id"], **counts})
        for column in ("subjects", "objects"):
            require_positions(rows, column, "boxes")
            require(
                rows,
                [column, "predicates"],
                lambda a, b: len(a) == len(b),
                f"each predicate needs its {column[:-1]}",
            )
        require(counted, ["subjects", "objects"], eq, "each subject needs its object")
        require(counted, ["predicates", "subjects"], le, "each predicate needs its subject")
        require(rows, ["labels", "boxes"], lambda a, b: len(a) == len(b), "each box needs a label")
        rows = rows.filter(pc.greater(pc.list_value_length(rows["boxes"]), 0))
        return rows.filter(pc.greater(pc.list_value_length(rows["predicates"]), 0)) if training else rows

    @classmethod
    def labels_of(cls, examples: Examples, settings: Settings) -> list[str]:
        return sorted(pc.list_flatten(examples.table["predicates"]).unique().to_pylist())

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        known = list(map(_known_pairs, batch.rows))
        pairs = [own + self._unrelated(batch, at, own) for at, own in zip(batch.places, known, strict=True)]
        logits, layout, own_losses = self._logits(batch, pairs)
        is_known = layout.positions < np.array(list(map(len, known)))[layout.owners]
        related = F.binary_cross_entropy_with_logits(
            logits[:, 0], on_device_of(logits, is_known.astype(np.float32)), reduction="sum"
        )
        numbers = {label: number for number, label in enumerate(self.labels)}
        predicates = np.array([numbers[name] for names in batch["predicates"] for name in names])
        return {
            "predicate": classification(take(logits, np.flatnonzero(is_known))[:, 1:], predicates),
            "related": Loss(related, len(logits)),
        } | own_losses

    def predict(self, batch: TaskBatch) -> list[Row]:
        """One predicate for each pair, the surest first."""
        given = [[] if self.settings.all_pairs else sorted({*_known_pairs(row)}) for row in batch.rows]
        pairs = [own or _every_pair(row) for own, row in zip(given, batch.rows, strict=True)]
        logits, layout, _ = self._logits(batch, pairs)
        found = []
        for own, is_given, scores in zip(
            pairs, given, finite(logits).cpu().split(layout.lengths.tolist()), strict=True
        ):
            sureness, predicates = scores[:, 1:].softmax(1).max(1)
            sureness = sureness if is_given else sureness * scores[:, 0].sigmoid()
            best = sureness.argsort(descending=True)[: max(RELATIONSHIP_CUTOFFS)].tolist()
            triplets = [
                {"subject": own[at][0], "predicate": self.labels[predicates[at]], "object": own[at][1]}
                for at in best
            ]
            found.append({"prediction": triplets})
        return found

    def _unrelated(self, batch: TaskBatch, place: int, known: Pairs) -> Pairs:
        """Where each pair costs a pass, no more of them than are known."""
        others = sorted({*_every_pair(batch.all_rows[place])} - {*known})
        if isinstance(self.reader, AllAtOnce):
            return others
        lots = batch.draws.uniform("unrelated", place, np.arange(len(others)))
        return [others[at] for at in lots.argsort()[: len(known)]]

    def _logits(self, batch: TaskBatch, pairs: Sequence[Pairs]) -> tuple[Tensor, Layout, dict[str, Loss]]:
        """[pairs, 1 + predicates], of which the first says whether the two are related at all."""
        layout, firsts = Layout(list(map(len, pairs))), Layout(list(map(len, batch["boxes"]))).firsts
        flat = np.array([pair for own in pairs for pair in own], np.int64).reshape(-1, 2)
        states, losses = self.reader(self, batch, *(flat.T + firsts[layout.owners]))
        hidden = self.transform(states)
        return torch.cat([self.related(hidden), self.predicates(hidden)], 1).float(), layout, losses

    @property
    def protocol(self) -> dict[str, Any]:
        return {"pairs": "every ordered pair" if self.settings.all_pairs else "those annotated"}

    def score(self, rows: pa.Table, predictions: pa.Table, intervals: bool = True) -> Scored:
        scored, lacking = super().score(rows, predictions, intervals), rows["labels"].null_count
        labels = {"without_labels": lacking} if lacking else {"labels": "given"}
        return replace(scored, protocol=scored.protocol | labels)


TASK = Relationships
