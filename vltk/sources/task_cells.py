"""Which column of a user's file is which column of a task's table, and what its cells mean."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from vltk.sources.cells import BadCell, as_boxes, as_label, as_list, as_number, as_text, as_texts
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
ONE_FOR_EACH = {"answers": "questions", "words": "boxes", "labels": "boxes"}
MOST_CHOICES = 10_000  # all of an example's go through the model in one step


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
    def has_steps(self) -> bool:
        return self.table == "steps"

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
                    found[name] = same or sorted(parts, key=_place)
                    break
        return found

    def example(self, record: Record, columns: dict[str, list[str]]) -> dict[str, Any]:
        """Raises `BadCell`. The columns of `POINTS_INTO` are still text."""
        example: dict[str, Any] = {}
        for name, kind in columns_of(self.table):
            cells = [record.get(one) for one in columns.get(name, ())]
            if len(cells) > 1:
                example[name] = self._texts(cells, name)
            elif cells and kind == TEXTS and as_text(cells[0]):
                example[name] = self._texts(as_list(cells[0]), name)
            elif cells and as_text(cells[0]):
                example[name] = _value(cells[0], TEXT if name in POINTS_INTO else kind, name)
        for name, leader in ONE_FOR_EACH.items():  # where an empty last item is not left over
            if example.get(name) is not None and leader in example:
                own = columns[name]
                given = len(own) if own[1:] else len(as_list(record.get(own[0])))
                example[name] += [""] * (min(given, len(example[leader])) - len(example[name]))
        for name in self.inputs:
            if example.get(name) in (None, []):
                raise BadCell(f"it has no {name}")
        if self.has_span:
            as_span(example.get("start"), example.get("end"))
        for start, end in zip(example.get("starts", ()), example.get("ends", ()), strict=False):
            if None not in (start, end) and end <= start:
                raise BadCell(f"a step ends at {end:g} s, which is not after its start at {start:g} s")
        if "target" in self.targets and "target" not in columns and len(example.get("boxes", ())) == 1:
            example["target"] = "0"
        if len(example.get("choices", ())) > MOST_CHOICES:
            raise BadCell(f"it has more than {MOST_CHOICES:,} choices")
        return example

    def _texts(self, items: list[Any], name: str) -> list[str]:
        """Where positions mean something, an empty item keeps its place: pandas empties `None` and `NA`."""
        if name in ("answers", "entailed", "types") and self.table != "dialogues":
            return as_texts(items)
        return _in_place(items)


def _in_place(items: list[Any]) -> list[str]:
    texts = [text for item in items for text in as_texts(item) or [""]]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _place(name: str) -> tuple[int, str]:
    """Of `option 10` or `option B` in its list, wherever the column stands."""
    ending = re.search(r"\d+$|.$", plain(name))[0].lstrip("0")  # type: ignore[index]
    return len(ending), ending


def _value(cell: Any, kind: pa.DataType, name: str) -> Any:
    if kind == TEXT:
        return as_label(cell) if name == "label" else as_text(cell)
    if kind == SECONDS:
        return as_seconds(cell)
    if kind == BOXES:
        return as_boxes(cell)
    if kind == TEXTS:
        return _in_place(as_list(cell))
    if pa.types.is_list(kind):
        items = as_list(cell, of_numbers=True)
        return [None if item is None else _value(item, kind.value_type, name) for item in items]
    with suppress(ValueError):
        number = as_number(as_text(cell))
        if abs(number) < 2**31 and (pa.types.is_floating(kind) or number.is_integer()):
            return number if pa.types.is_floating(kind) else int(number)
    raise BadCell(f"its {name} has {as_text(cell)[:40]!r} where a number belongs")


def readings(cell: str, items: Sequence[Any]) -> dict[str, int]:
    """The position that a cell means if its column holds the items' own text, or positions, or letters."""
    found = {}
    for spelt in (as_text, lambda text: as_label(text).casefold()):  # `Polish` is not the choice `polish`
        if spelt(cell) in (texts := list(map(spelt, items))):
            found["text"] = texts.index(spelt(cell))
            break
    if (digits := re.fullmatch(r"(\d{1,9})(\.0)?", cell)) and int(digits[1]) < len(items):
        found["position"] = int(digits[1])
    if re.fullmatch("[A-Za-z]", cell) and (at := ord(cell.lower()) - ord("a")) < len(items):
        found["letter"] = at
    return found
