"""CSV files in which text stays text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vltk.store.files import atomic

# Where a spreadsheet may begin a formula: at the start of a cell, and after what some of them split cells at.
FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
NUMBER = re.compile(r"[+-][\d.]+(e[+-]?\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        file.write(first_line(header))
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def first_line(header: Sequence[str]) -> str:
    """The byte-order mark is what makes Excel read UTF-8."""
    csv.writer(line := io.StringIO()).writerow(map(_cell, header))
    return f"\ufeff{line.getvalue()}"


def is_formula(text: str) -> bool:
    """For files whose cells may not be changed, such as a leaderboard's. A signed number is none."""
    return bool(FORMULA.search(text)) and not NUMBER.fullmatch(text)


def _cell(value: Any) -> Any:
    """An apostrophe goes before text that would be taken for a formula. Numbers stay numbers."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return FORMULA.sub(r"\1'", str(value).replace("\0", "\ufffd"))
