"""The references in a dataset, and the predictions in a scores artifact, under the source's own ids."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError
from vltk.metrics.scoring import scorer_of
from vltk.sources.source import UNORDERED_IDS
from vltk.sources.tables import table_for
from vltk.store.artifact import Artifact
from vltk.store.names import PREDICTIONS, SCORES
from vltk.store.parquet import read_parquet
from vltk.store.splits import resolve_splits, validation_split


def dataset_behind(artifact: Artifact) -> Artifact:
    """What scores are of is their last input, and features are of their first."""
    while artifact.kind != "dataset":
        artifact = artifact.input(artifact.manifest.inputs[-1 if artifact.kind == "scores" else 0])
    return artifact


def has_ordered_ids(dataset: Artifact) -> bool:
    """Whether `line_place` gives back the order of the rows from which its examples came."""
    return not any(one.manifest.details.get(UNORDERED_IDS) for one in dataset.lineage())


def source_ids(dataset: Artifact) -> Mapping[str, str]:
    """By key. A dataset whose source does not tell its images apart keeps its keys."""
    keys, ids = (column.to_pylist() for column in dataset.stored(["key", "source_id"]).columns)
    return dict(zip(keys, ids if all(ids) and len(set(ids)) == len(ids) else keys, strict=True))


def references_in(dataset: Artifact, task: str, split: str | None) -> tuple[pa.Table, str]:
    table = dataset.table(table_for(task, scorer_of(task).table, dataset.table_names()))
    splits = set(table["split"].unique().to_pylist())
    split = split or validation_split(splits)
    if not split:
        raise UsageError(
            f"{dataset.path} has no validation split: give --split one of {', '.join(sorted(splits))}."
        )
    table = table.filter(pc.field("split").isin(chosen := resolve_splits(split, splits)))
    names = source_ids(dataset)
    media = pa.array(
        [[names[key] for key in keys] for keys in table["media"].to_pylist()], table["media"].type
    )
    return table.set_column(table.column_names.index("media"), "media", media), "+".join(chosen)


@dataclass(frozen=True)
class Evaluation:
    """What `vltk eval` wrote."""

    artifact: Artifact

    @cached_property
    def report(self) -> dict[str, Any]:
        return json.loads(self.artifact.file(SCORES).read_bytes())

    @property
    def task(self) -> str:
        return self.report["task"]

    @property
    def split(self) -> str:
        return self.report["protocol"]["split"]

    @cached_property
    def dataset(self) -> Artifact:
        return dataset_behind(self.artifact)

    def predictions(self) -> pa.Table:
        table = read_parquet(self.artifact.file(PREDICTIONS))
        if "prediction" not in table.column_names:
            raise VltkError(
                f"{self.artifact.path} has no predictions by example: its scores are in {SCORES}."
            )
        ids, values = table["id"], table["prediction"]
        if scorer_of(self.task).table == "captions":
            ids = list(map(source_ids(self.dataset).get, ids.to_pylist()))
        if self.task == "corpus-moments":
            names = source_ids(self.dataset)
            values = [[each | {"video": names[each["video"]]} for each in row] for row in values.to_pylist()]
        return pa.table({"id": ids, "prediction": values})
