"""Dividing examples into groups by the values of a column."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from unicodedata import normalize

import numpy as np

MOST_NUMBERS, USUAL_RANGES = 12, 5  # more distinct numbers than the first are cut into the second
NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)  # "007" is a name
NO_NUMBER = ("na", "n/a", "nan", "null", "none")  # among numbers only: "NA" may be a country

Cut = int | Literal["each"] | None  # into so many ranges, not at all, or as suits the values


@dataclass(frozen=True)
class Group:
    value: str | None  # None holds the examples that have no value
    rows: np.ndarray
    span: tuple[float, float] | None = None  # its least and greatest number, if it is a range


def groups_of(cells: Sequence[Any], cut: Cut = None) -> list[Group]:
    """A cell that holds a list puts its example in the group of each item.

    Raises ValueError if it is to `cut` what is not numbers.
    """
    members: dict[str, list[int]] = defaultdict(list)
    for row, cell in enumerate(cells):
        for value in dict.fromkeys(_values(cell)):
            members[value].append(row)
    words = [value for value in members if not NUMBER.fullmatch(value)]
    are_numbers = len(words) < len(members) and all(word.lower() in NO_NUMBER for word in words)
    if isinstance(cut, int) and not are_numbers and words:
        raise ValueError(next((word for word in words if word.lower() not in NO_NUMBER), words[0]))
    if are_numbers:
        members = {value: rows for value, rows in members.items() if value not in words}
    if are_numbers and cut != "each" and (cut or len(members) > MOST_NUMBERS):
        groups = list(_ranges(members, cut or USUAL_RANGES))
    else:
        groups = [Group(value, np.array(members[value])) for value in sorted(members)]
    has_value = np.zeros(len(cells), bool)
    for group in groups:
        has_value[group.rows] = True
    return groups if has_value.all() else [*groups, Group(None, np.flatnonzero(~has_value))]


def _values(cell: Any) -> Iterator[str]:
    if isinstance(cell, str) and cell.startswith("["):  # as an index keeps a user's lists
        with suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, list):
        for item in cell:
            yield from _values(item)
    elif isinstance(cell, bool):
        yield str(cell).lower()
    elif isinstance(cell, float):
        yield from [_number(cell)] if math.isfinite(cell) else ()
    elif cell is not None and (text := str(cell).strip()):
        yield normalize("NFC", text)


def _ranges(members: dict[str, list[int]], count: int) -> Iterator[Group]:
    """Of about equal sizes. Equal numbers stay together."""
    numbers = np.repeat(list(map(float, members)), list(map(len, members.values())))
    rows = np.concatenate(list(members.values()))
    ordered = np.sort(numbers)
    middles = (ordered.searchsorted(numbers, "left") + ordered.searchsorted(numbers, "right")) / 2
    places = (middles * count / len(numbers)).astype(int)
    order = places.argsort(kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
        low, high = float(numbers[own].min()), float(numbers[own].max())
        name = _number(low) if low == high else f"{_number(low)} to {_number(high)}"
        yield Group(name, np.unique(rows[own]), (low, high))


def _number(value: float) -> str:
    """In the fewest digits, also if it was stored in single precision."""
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    is_single = abs(value) < 1e38 and float(np.float32(value)) == value
    return str(np.float32(value)) if is_single else str(value)
