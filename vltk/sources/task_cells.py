"""Which column of a user's file is which column of a task's table, and what its cells mean."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from vltk.sources.cells import BadCell, as_boxes, as_text, as_texts
from vltk.sources.columns import CAPTION_NAMES, END_NAMES, START_NAMES, Record, plain
from vltk.sources.tables import BOXES, SECONDS, SPAN, TEXT, TEXTS, columns_of
from vltk.sources.times import as_seconds, as_span

# As `plain` spells them. One that is itself a column of the table keeps that meaning.
OTHER_NAMES = {
    "answers": ["answer", "label"],
    "answer": ["label", "correct", "correctanswer", "answerlabel", "answerindex"],
    "rationale": ["rationalelabel"],
    "choices": ["choice", "options", "option", "answerchoices"],
    "rationales": ["rationalechoices"],
    "question": ["query", "text"],
    "caption": CAPTION_NAMES,
    "sentence": ["statement", "hypothesis", "text", "caption"],
    "text": ["expression", "sentence", "source", "caption", "query", "description", "transcript"],
    "start": START_NAMES,
    "end": END_NAMES,
    "score": ["sentiment", "label"],
    "label": ["goldlabel", "class", "category", "answer", "score"],
    "boxes": ["box", "bbox", "ocrboxes"],
    "words": ["ocr", "ocrwords", "ocrtokens"],
    "sentence1": ["sentence", "text", "text1", "premise", "question1"],
    "sentence2": ["text2", "hypothesis", "question2"],
}
POINTS_INTO = {"answer": "choices", "rationale": "rationales", "target": "boxes"}


@dataclass(frozen=True)
class TaskColumns:
    """As a task declares them."""

    task: str
    table: str
    inputs: Sequence[str]
    targets: Sequence[str]
    images: int | None
    needs_video: bool = False

    @property
    def expected(self) -> str:
        one = ["video" if self.needs_video else "image"]
        images = {0: [], 2: ["image1", "image2"]}.get(1 if self.images is None else self.images, one)
        return ", ".join(dict.fromkeys([*images, *self.inputs, *self.targets]))

    @property
    def has_span(self) -> bool:
        """Whether a row's start and end are the task's own. If not, they cut a clip from its video."""
        return SPAN[0] in columns_of(self.table)

    @property
    def spellings(self) -> dict[str, list[str]]:
        own = {name: plain(name) for name, _ in columns_of(self.table)}
        return {
            name: [spelt, *(other for other in OTHER_NAMES.get(name, ()) if other not in own.values())]
            for name, spelt in own.items()
        }

    def among(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The file's columns for each of the table's. A list may lie in several: choice1, choice2, ..."""
        found = {}
        for (name, kind), spellings in zip(columns_of(self.table), self.spellings.values(), strict=True):
            for spelt in spellings:
                same = [one for one in names if plain(one) == spelt][:1]
                parts = [
                    one for one in names if re.fullmatch(rf"{spelt.rstrip('s')}s?(\d+|[a-h])", plain(one))
                ]
                if same or (parts and kind == TEXTS):
                    found[name] = same or parts
                    break
        return found

    def example(self, record: Record, columns: dict[str, list[str]]) -> dict[str, Any]:
        """Raises `BadCell`. The columns of `POINTS_INTO` are still text."""
        example: dict[str, Any] = {}
        for name, kind in columns_of(self.table):
            cells = [record.get(one) for one in columns.get(name, ())]
            if len(cells) > 1:
                example[name] = as_texts(cells)
            elif cells and as_text(cells[0]):
                example[name] = _value(cells[0], TEXT if name in POINTS_INTO else kind, name)
        for name in self.inputs:
            if example.get(name) in (None, []):
                raise BadCell(f"it has no {name}")
        if self.has_span:
            as_span(example.get("start"), example.get("end"))
        if "target" in self.targets and "target" not in columns and len(example.get("boxes", ())) == 1:
            example["target"] = "0"
        return example


def as_list(cell: Any) -> list[Any]:
    """A list, or one as JSON or Python prints it, or items with | between them."""
    if isinstance(cell, list):
        return cell
    text = as_text(cell)
    if text.startswith("[") and text.endswith("]"):
        # NumPy prints no commas, and Python would read its strings as one.
        for read in (
            json.loads,
            lambda text: ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1,\2", text)),
        ):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := read(text), list):
                    return items
    return text.split("|")


def _value(cell: Any, kind: pa.DataType, name: str) -> Any:
    if kind == TEXT:
        return as_text(cell)
    if kind == SECONDS:
        return as_seconds(cell)
    if kind == BOXES:
        return as_boxes(cell)
    if kind == TEXTS:
        return as_texts(as_list(cell))
    if pa.types.is_list(kind):
        return [None if item is None else _value(item, kind.value_type, name) for item in as_list(cell)]
    with suppress(ValueError):
        number = float(as_text(cell))
        if abs(number) < 2**31 and (pa.types.is_floating(kind) or number.is_integer()):
            return number if pa.types.is_floating(kind) else int(number)
    raise BadCell(f"its {name} has {as_text(cell)[:40]!r} where a number belongs")


def readings(cell: str, items: Sequence[Any]) -> dict[str, int]:
    """The position that a cell means if its column holds the items' own text, or positions, or letters."""
    texts, found = [as_text(item).casefold() for item in items], {}
    if cell.casefold() in texts:
        found["text"] = texts.index(cell.casefold())
    if (digits := re.fullmatch(r"(\d{1,9})(\.0)?", cell)) and int(digits[1]) < len(items):
        found["position"] = int(digits[1])
    if re.fullmatch("[A-Za-z]", cell) and (at := ord(cell.lower()) - ord("a")) < len(items):
        found["letter"] = at
    return found
