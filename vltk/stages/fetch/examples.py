"""From what rows say about their media to a shard's part of each table."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from vltk.sources.source import Row
from vltk.sources.tables import KINDS, TABLES, columns_of
from vltk.stages.fetch.records import Outcome, Recorder, valid
from vltk.store.shards import CARRIER, EXAMPLE_FIELDS, EXTRA

OPTIONAL = {CARRIER: pa.string(), EXTRA: pa.map_(pa.string(), pa.string())}


def carried_by_last(rows: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """The rows, with each example of several images moved to the last of them.

    All its images have their keys by then, whatever the limit, and a limit that parts them leaves the
    example for the run that fetches the rest.
    """
    positions: dict[str, int] = {}
    waiting = defaultdict(list)
    for position, row in enumerate(rows()):
        if row.examples and (joint := [entry for entry in row.examples if _waits(entry[1])]):
            positions = positions or {other.location: at for at, other in enumerate(rows())}
            for table, example in joint:
                if all(location in positions for location in example["media"]):
                    waiting[max(position, *map(positions.__getitem__, example["media"]))].append(
                        (table, example)
                    )
            row = row._replace(examples=[entry for entry in row.examples if not _waits(entry[1])])
        yield row._replace(examples=[*row.examples, *waiting.pop(position)]) if position in waiting else row


def _waits(example: dict[str, Any]) -> bool:
    return "media" in example and not example.get("is_last")


def shared_locations(row: Row) -> Iterator[str]:
    return (location for _, example in row.examples for location in example.get("media", ()))


class Tables:
    def __init__(self, recorder: Recorder, keys: Mapping[str, str]) -> None:
        """`keys` are those of the rows' `shared_locations`."""
        self._recorder, self._keys = recorder, keys
        self._examples: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def add(self, key: str, row: Row, split: str, outcome: Outcome) -> None:
        """The examples of a stored row, which went into `split`."""
        counts: dict[str, int] = defaultdict(int)
        for table, example in (*_said_by(row), *outcome.get("examples", ())):
            media = [self._keys.get(location) for location in example.get("media", ())]
            if None in media:
                continue
            media = media or [key] * bool(self._recorder.extension and not example.get("is_unplaced"))
            own_split = example.get("split") or row.split
            common = {
                "id": str(example.get("id", f"{key}-{counts[table]}")),
                "media": media,
                "split": split if own_split == row.split else own_split,  # it is held out with its image
                CARRIER: None if media == [key] else key,
            }
            self._examples[table].append(self._recorder.fitted(table, example, outcome) | common)
            counts[table] += 1

    def parts(self) -> dict[str, pa.Table]:
        return {
            name: _table(name, self._examples[name])
            for name in sorted(self._examples, key=[*TABLES, *KINDS].index)
        }


def _said_by(row: Row) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from (("captions", {"caption": caption}) for caption in row.captions)
    yield from (("qa", {"question": text, "answers": answers}) for text, answers in row.questions)
    if row.boxes:
        yield "boxes", dict(row.boxes)
    yield from row.examples


def _table(name: str, examples: list[dict[str, Any]]) -> pa.Table:
    used = [(column, kind) for column, kind in OPTIONAL.items() if any(one.get(column) for one in examples)]
    schema = pa.schema(EXAMPLE_FIELDS + columns_of(name) + used)
    try:
        return pa.Table.from_pylist(examples, schema)
    except UnicodeEncodeError:
        return pa.Table.from_pylist(_made_valid(examples), schema)


def _made_valid(value: Any) -> Any:
    if isinstance(value, dict):
        return {valid(name): _made_valid(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_made_valid, value))
    return valid(value) if isinstance(value, str) else value
