"""`eval --by`: the scores of each group of examples, by a column of their table or of the dataset's index."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, VltkError, unknown
from vltk.metrics.groups import Cut, Group, groups_of
from vltk.metrics.measures import Scored
from vltk.metrics.scales import is_higher_better
from vltk.metrics.scoring import main_measure
from vltk.progress import ProgressBar
from vltk.sources.cells import DECIMAL_COMMA
from vltk.sources.columns import plain
from vltk.store.artifact import Artifact
from vltk.store.shards import EXTRA, is_place

BY = "by"  # in `scores.json`
MOST_GROUPS = 20_000
OF_INDEX = "index."  # before a name, where the table has a column of that name too

GroupScorer = Callable[[np.ndarray], Scored]  # of some of the rows, by number


@dataclass(frozen=True)
class Breakdown:
    groups: dict[str, list[Group]]  # by the column, as it was asked for

    @classmethod
    def of(cls, asked: Sequence[str], rows: pa.Table, dataset: Artifact) -> Self:
        """All that can be refused is, here, before the model runs."""
        own = _extra_columns(rows) | {
            one.name: rows[one.name]
            for one in rows.schema
            if _can_group(one) and rows[one.name].null_count < len(rows)
        }
        indexed = dict.fromkeys(name for shard in dataset.shards for name in shard.columns())
        of_index = {
            OF_INDEX * (name in own) + name: name
            for name in (indexed if dataset.media != "text" else ())
            if not is_place(name, indexed) and name not in ("status", "error_message", "row_hash")
        }
        groups = {}
        for given in asked:
            name, cut = _column_meant(given, [*own, *of_index])
            cells = own[name].to_pylist() if name in own else _of_media(rows, dataset, of_index[name])
            try:
                groups[given] = groups_of(_with_points(cells), cut)
            except ValueError as error:
                raise UsageError(
                    f"Only numbers are cut into ranges, and {name} holds {error.args[0]!r}: give --by {name}."
                ) from None
            if (count := len(groups[given])) > MOST_GROUPS:
                raise UsageError(
                    f"--by {given} makes {count:,} groups, and the most is {MOST_GROUPS:,}: "
                    "choose another column."
                )
        return cls(groups)

    def added_to(self, report: Mapping[str, Any], scorer: GroupScorer) -> dict[str, Any]:
        task, found = report["task"], {}
        measure = main_measure(task, report["scores"])
        sign = 1 if is_higher_better(measure) else -1
        with ProgressBar("groups", sum(map(len, self.groups.values())), "groups") as bar:
            for column, groups in self.groups.items():
                entries = []
                for group in groups:
                    entries.append(_entry(task, group, scorer))
                    bar.advance()
                entries.sort(
                    key=lambda one: (sign * one["scores"].get(measure, sign * np.inf), -one["examples"])
                )
                found[column] = {"measure": measure, "groups": entries}
        return {**report, BY: report.get(BY, {}) | found}


def _entry(task: str, group: Group, scorer: GroupScorer) -> dict[str, Any]:
    try:
        scored = scorer(group.rows)
    except VltkError:  # the whole was scored, so this can only be that none of these has an answer
        scored = Scored({}, {}, {})
    report = scored.report(task)
    return {
        "value": group.value,
        **({"range": list(group.span)} if group.span else {}),
        "examples": scored.protocol.get("examples", len(group.rows)),
        "scores": report["scores"],
        "intervals": report["protocol"]["intervals"],
    }


def _column_meant(given: str, names: Sequence[str]) -> tuple[str, Cut]:
    """A colon is either part of a name, or comes before how to cut it."""
    name, cut = (given, None) if given in names else _parsed(given)
    alike = [name] if name in names else [one for one in names if plain(one) == plain(name)]
    if len(alike) != 1:
        raise unknown("column", name, names)
    return alike[0], cut


def _parsed(given: str) -> tuple[str, Cut]:
    name, colon, cut = given.rpartition(":")
    if not colon:
        return given, None
    if cut != "each" and not (cut.isdecimal() and 1 < int(cut) <= MOST_GROUPS):
        raise UsageError(f"--by takes COLUMN, COLUMN:each, or COLUMN:N for 2 ranges or more, not {given!r}.")
    return name, "each" if cut == "each" else int(cut)


def _extra_columns(rows: pa.Table) -> dict[str, pa.Array]:
    if EXTRA not in rows.column_names:
        return {}
    cells = rows[EXTRA].combine_chunks()
    return {name: pc.map_lookup(cells, name, "first") for name in cells.keys.unique().to_pylist()}


def _with_points(cell: Any) -> Any:
    """A user's columns are kept as they were typed, and 7,5 is a number."""
    if isinstance(cell, list):
        return list(map(_with_points, cell))
    return cell.replace(",", ".") if isinstance(cell, str) and DECIMAL_COMMA.fullmatch(cell) else cell


def _can_group(column: pa.Field) -> bool:
    kind = column.type
    while pa.types.is_list(kind):
        kind = kind.value_type
    return column.name not in ("sample", "samples", "image", "images", "boxes") and not pa.types.is_nested(
        kind
    )


def _of_media(rows: pa.Table, dataset: Artifact, column: str) -> list[Any]:
    """For each example, the values of all its images or videos."""
    media, stored = rows["media"].combine_chunks(), dataset.stored(list(dict.fromkeys(["key", column])))
    values = iter(stored[column].take(pc.index_in(media.flatten(), stored["key"])).to_pylist())
    return [[next(values) for _ in range(count)] for count in media.value_lengths().to_pylist()]
