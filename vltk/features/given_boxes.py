"""`--boxes`: a dataset's own boxes, with their labels and attributes as one-hot rows."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.features.interface import Arrays, BadSample
from vltk.store.artifact import Artifact

COLUMNS = {"classes": "labels", "attributes": "attributes"}  # each member's column in the table


@dataclass(frozen=True)
class GivenBoxes:
    table: pa.Table
    names: dict[str, list[str]]  # what each member's columns stand for; one without names is left out
    limit: int | None  # the most boxes that an image keeps

    @classmethod
    def read(cls, dataset: Artifact, limit: int | None) -> Self:
        table = dataset.table("boxes")
        names = {
            member: found
            for member, column in COLUMNS.items()
            if column in table.column_names and (found := distinct_names(table[column]))
        }
        return cls(table.append_column("key", pc.list_element(table["media"], 0)), names, limit)

    def describe(self, details: dict[str, Any]) -> dict[str, Any]:
        """A plan's details, with the table's names in place of the detector's."""
        widths = {member: width for member, width in details["widths"].items() if member not in COLUMNS}
        widths |= {member: len(names) for member, names in self.names.items()}
        return details | {"widths": widths} | {member: self.names.get(member, []) for member in COLUMNS}

    def mean_count(self) -> float:
        boxes = pc.sum(pc.list_value_length(self.table["boxes"]), min_count=0).as_py()
        mean = boxes / max(len(self.table["key"].unique()), 1)
        return min(mean, self.limit or mean)

    def only(self, keys: pa.ChunkedArray) -> Self:
        return replace(self, table=self.table.filter(pc.is_in(self.table["key"], keys)))

    def rows_by_image(self) -> dict[str, list[dict[str, Any]]]:
        rows = defaultdict(list)
        for row in self.table.to_pylist():
            rows[row["key"]].append(row)
        return rows

    def arrays(self, rows: list[dict[str, Any]]) -> Arrays:
        """The members for one image's rows of the table."""
        boxes = [box for row in rows for box in row["boxes"] or ()]
        if not boxes:
            raise BadSample("the boxes table has no box for this image")
        if bad := [box for box in boxes if not is_box(box)]:
            raise BadSample(f"the box {bad[0]} is not x0 y0 x1 y1 in 0..1")
        arrays = {"boxes": np.array(boxes, np.float32)}
        for member, names in self.names.items():
            column = COLUMNS[member]
            values = [value for row in rows for value in row[column] or [None] * len(row["boxes"] or ())]
            if len(values) != len(boxes):
                raise BadSample(f"{len(boxes)} boxes have {len(values)} {column}")
            arrays[member] = one_hot(values, names)
        return {member: array[: self.limit] for member, array in arrays.items()}


def is_box(box: list[float] | None) -> bool:
    match box:
        case [float(left), float(top), float(right), float(bottom)]:
            return 0 <= left <= right <= 1 and 0 <= top <= bottom <= 1
    return False


def distinct_names(column: pa.ChunkedArray) -> list[str]:
    while hasattr(column.type, "value_type"):
        column = pc.list_flatten(column)
    return sorted(name for name in column.unique().to_pylist() if name)


def one_hot(values: list[str | list[str] | None], names: list[str]) -> np.ndarray:
    """A row for each box, which has no name, one, or a list of them. `names` is sorted."""
    rows = np.zeros((len(values), len(names)), np.float32)
    for row, value in zip(rows, values, strict=True):
        for name in filter(None, value if isinstance(value, list) else [value]):
            row[bisect_left(names, name)] = 1
    return rows
