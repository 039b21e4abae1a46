"""The examples behind a score, each with a merit of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.reports.page import Block
from vltk.stages.report.subject import Rows
from vltk.stages.score.artifacts import Evaluation
from vltk.store.parquet import concat

SHOWN = 8


@dataclass
class Judged:
    evaluation: Evaluation
    table: pa.Table  # predictions.parquet

    def blocks(self, are_best: bool) -> Iterator[Block]:
        raise NotImplementedError

    def rows(self) -> Rows:
        raise NotImplementedError

    def references(self, name: str, ids: pa.ChunkedArray | pa.Array, by_image: bool = False) -> pa.Table:
        """The scored split's rows of a table that have these ids, or these images. No others are kept."""
        dataset, parts = self.evaluation.dataset, []
        is_scored = pc.field("split").isin(self.evaluation.split.split("+"))
        for shard in dataset.shards:
            if name in shard.table_names() and shard.table(name, ["split"]).filter(is_scored):
                parts.append(dataset.table_in(shard, name).filter(is_scored))
        if not parts:
            return pa.table({"id": pa.array([], pa.string()), "media": pa.array([], pa.list_(pa.string()))})
        rows = concat(parts)
        own = pc.list_element(rows["media"], 0) if by_image else rows["id"]
        return rows.filter(pc.is_in(own, ids.cast(pa.string())))


def extremes(
    merits: np.ndarray, are_best: bool, pictures: Sequence[Any], sureness: np.ndarray | None = None
) -> list[int]:
    """The places of the best or of the worst, from their own half, with no picture twice.

    Among equals the surest come first, and then chance decides. Where a merit is NaN there is none.
    """
    ties = np.random.default_rng(0).random(len(merits))
    sureness = np.zeros(len(merits)) if sureness is None else sureness
    order = np.lexsort((ties, -sureness, -merits if are_best else merits))[: np.isfinite(merits).sum()]
    if len(order) and merits[order[0]] != merits[order[-1]]:  # what is as bad as any is not among the best
        order = order[merits[order] != merits[order[-1]]]
    chosen: dict[Any, int] = {}
    for at in order[: (len(merits) + 1) // 2].tolist():
        chosen.setdefault(at if pictures[at] is None else pictures[at], at)
        if len(chosen) == SHOWN:
            break
    return list(chosen.values())
