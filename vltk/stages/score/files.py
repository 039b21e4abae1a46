"""A file of references or predictions, as records."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from vltk.errors import UsageError, VltkError, cause_of
from vltk.metrics.scoring import refuse_doubles
from vltk.sources.cells import WHOLE_WITH_POINT, as_id, as_list, as_number, as_text
from vltk.sources.columns import plain
from vltk.sources.text import whole

Record = dict[str, Any]
JSON, SEPARATED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
SEPARATORS = "\t;,"  # the rarest in prose first
TOP_LINES = 20  # in which the separator and the header are looked for
MISREAD = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    EOFError,
    RecursionError,
    csv.Error,
    zlib.error,
    gzip.BadGzipFile,
)


@dataclass(frozen=True)
class Given:
    """Its name says what it is: Parquet, JSON, cells, or else a text on each line."""

    path: Path

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def is_lines(self) -> bool:
        return self.suffix not in (".parquet", *JSON, *SEPARATED)

    @cached_property
    def text(self) -> str:
        try:
            with self.path.open("rb") as file:
                data: Any = gzip.GzipFile(fileobj=file) if self.path.suffix.lower() == ".gz" else file
                return whole(io.TextIOWrapper(data, encoding="utf-8"))
        except UnicodeDecodeError:
            raise VltkError(f"{self.path} is not UTF-8 text: save it as that.") from None

    @property
    def lines(self) -> list[str]:
        return [line.strip() for line in self.text.removesuffix("\n").split("\n")]

    @cached_property
    def document(self) -> Any:
        """JSON lines are a list. Python would silently keep the last of two equal keys."""
        if self.suffix not in JSON:
            return None
        text = self.text.strip()
        if not text:
            return []
        hook = self._without_doubles if text.startswith("{") and len(text) < 1 << 24 else None
        value, end = json.JSONDecoder(object_pairs_hook=hook).raw_decode(text)
        if end == len(text) and (self.suffix == ".json" or isinstance(value, list)):
            return value
        return [value, *map(json.loads, filter(str.strip, text[end:].split("\n")))]

    def rows(self, ids: Sequence[str] = (), *, has_quotes: bool = True) -> list[list[str]]:
        """The separator is the one that sets one of `ids` apart in a header, or else is in most lines."""
        sample = self.text.split("\n", TOP_LINES)[:TOP_LINES]

        def evidence(sign: str) -> tuple[bool, int]:
            cut = [line.split(sign) for line in sample if sign in line]
            return any(plain(cell) in ids for cells in cut[:1] for cell in cells), len(cut)

        separator = max(SEPARATORS if has_quotes else "\t", key=evidence)
        reader = csv.reader(
            io.StringIO(re.sub(r"(?m)(?<! ) ++$", "", self.text)),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        return [cells for row in reader if any(cells := [cell.strip() for cell in row])]

    def records(self, ids: Sequence[str], value: str) -> list[Record]:
        """Each has its names in plain form. Where a file has no names, they are `id` and `value`."""
        if self.suffix == ".parquet":
            from vltk.store.parquet import read_parquet

            found = read_parquet(self.path).to_pylist()
        elif self.suffix in SEPARATED:
            found = self._cells(ids, value)
        elif isinstance(found := self.document, dict):
            listed = next((found[name] for name in ("annotations", "results", "data") if name in found), None)
            found = listed if listed is not None else [_keyed(*item, value) for item in found.items()]
        if not found:
            raise VltkError(f"{self.path} has no rows: check that it is the right file.")
        names = {name: plain(name) for name in sorted(set().union(*found))}
        if any(name != plain_name for name, plain_name in names.items()):
            found = [{names[name]: cell for name, cell in record.items()} for record in found]
        return [dict.fromkeys(names.values()) | found[0], *found[1:]]  # columns are looked for in the first

    def _cells(self, ids: Sequence[str], value: str) -> list[Record]:
        rows = self.rows(ids)
        top = next((at for at, row in enumerate(rows[:TOP_LINES]) if set(map(plain, row)) & set(ids)), None)
        names, rows = (["id", value], rows) if top is None else (rows[top], rows[top + 1 :])
        if doubled := [name for name, count in Counter(map(plain, names)).items() if name and count > 1]:
            raise ValueError(f"it has two columns named {doubled[0]}")
        for row in rows:
            if (len(row) < len(names) and all(names[len(row) :])) or any(row[len(names) :]):
                raise ValueError(
                    f"the row of {row[0]!r} has {len(row)} cells, not those of {', '.join(names)}"
                )
        records = [dict(zip(names, row, strict=False)) for row in rows if row != names]
        for name in filter(None, names):  # pandas gives each whole number a point, if its column has a gap
            if all(not record[name] or WHOLE_WITH_POINT.fullmatch(record[name]) for record in records):
                for record in records:
                    record[name] = as_id(record[name])
        return records

    def _without_doubles(self, pairs: list[tuple[str, Any]]) -> Record:
        if len(record := dict(pairs)) < len(pairs):
            refuse_doubles([name for name, _ in pairs], f"file {self.path}")
        return record


def _keyed(key: str, content: Any, value: str) -> Record:
    return content | {"id": key} if isinstance(content, dict) else {"id": key, value: content}


def first_name(records: Sequence[Record], names: Sequence[str]) -> str:
    for name in map(plain, names):
        if name in records[0]:
            return name
    raise ValueError(f"it needs a column {' or '.join(names)}, and has {', '.join(records[0])}")


def column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    kinds = set(map(type, values))
    if kinds == {type(None)}:
        return pa.nulls(len(values), kind)
    if kinds <= {str, int} and kind == pa.string():
        return pa.array(map(str.strip, map(str, values)), kind)
    return pa.array([_typed(value, kind) for value in values], kind)


def _typed(value: Any, kind: pa.DataType) -> Any:
    """A cell of a spreadsheet holds numbers and lists as text."""
    if value is None or value != value:  # NaN
        return None
    if pa.types.is_string(kind):
        if isinstance(value, list | dict):
            raise ValueError(f"{str(value)[:60]} is not a text")
        return as_text(value)
    if isinstance(value, str) and not value.strip():
        return None
    if pa.types.is_list(kind):
        if isinstance(value, str):
            value = as_list(value, of_numbers=not pa.types.is_string(kind.value_type))
        return [_typed(each, kind.value_type) for each in (value if isinstance(value, list) else [value])]
    if pa.types.is_struct(kind):
        return {field.name: _typed(value[field.name], field.type) for field in kind}
    number = as_number(value)
    if pa.types.is_integer(kind) and not number.is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(number) if pa.types.is_integer(kind) else number


@contextmanager
def explaining(path: Path, what: str, errors: tuple[type[Exception], ...] = MISREAD) -> Iterator[None]:
    if not path.exists():
        raise UsageError(f"{path} does not exist: check the path of the {what}.")
    try:
        yield
    except errors as error:
        raise VltkError(
            f"{path} cannot be read as the {what} ({cause_of(error)}): see docs/score.md for the forms."
        ) from None
