"""Lists in JSON: lines, an array, or one of the objects that datasets and pandas write."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TextIO

from vltk.sources.cells import as_id, as_split
from vltk.sources.columns import SPLIT, Record
from vltk.sources.delimited import BadRecord
from vltk.sources.locations import is_location
from vltk.sources.text import CHUNK, LONGEST_RECORD, MARK, TooLarge, lines_of, whole

NEAR_THE_END = 20  # characters: a word or an escape that is cut short is at fault from its start
BETWEEN_ITEMS = re.compile(r"[\s,]*")


def json_records(open_: Callable[[], TextIO], is_array: bool) -> Iterator[tuple[int, Record | BadRecord]]:
    """Each record with its number. Raises `json.JSONDecodeError`."""
    with open_() as text:
        values: Iterable[tuple[int, Any]]
        if is_array:
            values = enumerate(_array(text), 1)
        elif _has_a_record_a_line(open_):
            values = ((number, _parse(line)) for number, line in lines_of(text) if line.strip())
        else:
            values = enumerate(_records_in(json.loads(whole(text))), 1)
        for number, value in values:
            if isinstance(value, list):
                value = {str(at): cell for at, cell in enumerate(value, 1)}
            yield number, value if isinstance(value, dict | BadRecord) else {"1": value}


def _array(text: TextIO) -> Iterator[Any]:
    decode = json.JSONDecoder().raw_decode
    buffer = text.read(2 * CHUNK)
    position = buffer.index("[") + 1
    while True:
        if len(buffer) - position < CHUNK and (more := text.read(CHUNK)):
            buffer, position = buffer[position:] + more, 0
        position = BETWEEN_ITEMS.match(buffer, position).end()  # type: ignore[union-attr]
        if buffer.startswith("]", position):
            break
        try:
            value, position = decode(buffer, position)
        except json.JSONDecodeError as error:  # the item may go on past the buffer
            held = len(buffer) - position
            is_cut = error.pos > len(buffer) - NEAR_THE_END or error.msg.startswith("Unterminated")
            if is_cut and held >= LONGEST_RECORD:
                raise TooLarge(f"an item is longer than {LONGEST_RECORD:,} characters: divide it") from None
            if not (is_cut and (more := text.read(min(held + CHUNK, LONGEST_RECORD - held)))):
                raise
            buffer, position = buffer[position:] + more, 0
        else:
            yield value
    if (rest := buffer[position + 1 :] + text.read(CHUNK)).strip(f" \t\n{MARK}"):
        raise json.JSONDecodeError("Extra data", rest, 0)


def _has_a_record_a_line(open_: Callable[[], TextIO]) -> bool:
    first: list[str] = []
    with open_() as text:
        try:
            first.extend(islice((line for _, line in lines_of(text) if line.strip()), 3))
        except TooLarge:  # one object may well fill a line of any length
            first.append("")
    return len(first) > 1 and any(isinstance(_parse(line), dict) for line in first if line.startswith("{"))


def _parse(line: str) -> Any:
    try:
        return json.loads(line.rstrip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return BadRecord(f"not JSON ({getattr(error, 'msg', error)})")


def _records_in(document: Any) -> Iterable[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    tables = {name: value for name, value in document.items() if _is_list_of(dict, value)}
    if {"images", "annotations"} <= tables.keys():
        return _coco_captions(document)
    if any(map(is_location, document)):  # {"a.jpg": "a dog", ...}
        return ({"image": n} | (v if isinstance(v, dict) else {"caption": v}) for n, v in document.items())
    if _names_an_image(document):  # JSON Lines with one line
        return [document]
    if len(splits := [name for name in tables if SPLIT.match(name)]) > 1:  # {"train": [...], "val": [...]}
        return ({"split": as_split(name)} | record for name in splits for record in tables[name])
    if tables:  # {"data": [...]}
        return max(tables.values(), key=len)
    # pandas' "split".
    if _is_list_of(str, document.get("columns")) and _is_list_of(list, document.get("data")):
        return (dict(zip(document["columns"], cells, strict=False)) for cells in document["data"])
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):  # a list a column
        return (dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True))
    if not all(isinstance(value, dict) for value in values):
        return [document]
    if all(map(_names_an_image, values)):  # records by id
        return ({"id": name} | value for name, value in document.items())
    # pandas' default.
    return ({name: column.get(at) for name, column in document.items()} for at in values[0])


def _is_list_of(kind: type, value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _names_an_image(record: Record) -> bool:
    return any(isinstance(cell, str) and is_location(cell) for cell in record.values())


def _coco_captions(document: dict[str, Any]) -> Iterator[Record]:
    captions = defaultdict(list)
    for annotation in document["annotations"]:
        captions[as_id(annotation.get("image_id"))].append(annotation.get("caption"))
    for image in document["images"]:
        yield image | {"caption": captions[as_id(image.get("id"))]}
