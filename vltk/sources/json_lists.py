"""Lists in JSON: lines, an array, or one of the objects that datasets and pandas write."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from vltk.sources.cells import as_text
from vltk.sources.columns import Record, is_location
from vltk.sources.delimited import BadRecord

CHUNK = 1 << 20  # characters; also the most that one item of an array may have
BETWEEN_ITEMS = re.compile(r"[\s,]*")


def json_records(text: TextIO, is_array: bool) -> Iterator[tuple[int, Record | BadRecord]]:
    """Each record with its number. Raises `json.JSONDecodeError`."""
    for number, value in enumerate(_array(text), 1) if is_array else _lines_or_object(text):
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
        value, position = decode(buffer, position)
        yield value
    if buffer[position + 1 :].strip():
        raise json.JSONDecodeError("Extra data", buffer, position + 1)


def _lines_or_object(text: TextIO) -> Iterator[tuple[int, Any]]:
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(text, 1) if line.strip())
    first = list(islice(lines, 3))
    if len(first) > 1 and any(isinstance(_parse(line), dict) for _, line in first if line.startswith("{")):
        return ((number, _parse(line)) for number, line in chain(first, lines))
    return enumerate(_records_in(json.loads("".join(line for _, line in chain(first, lines)))), 1)


def _parse(line: str) -> Any:
    try:
        return json.loads(line.rstrip().removesuffix(","))
    except json.JSONDecodeError as error:
        return BadRecord(f"not JSON ({error.msg})")


def _records_in(document: Any) -> Iterable[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    tables = {name: value for name, value in document.items() if _is_table(value)}
    if {"images", "annotations"} <= tables.keys():
        return _coco_captions(document)
    if any(map(is_location, document)):  # {"a.jpg": "a dog", ...}
        return ({"image": n} | (v if isinstance(v, dict) else {"caption": v}) for n, v in document.items())
    if _names_an_image(document):  # JSON Lines with one line
        return [document]
    if tables:  # {"data": [...]}
        return max(tables.values(), key=len)
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):  # a list a column
        return (dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True))
    if not all(isinstance(value, dict) for value in values):
        return [document]
    if all(map(_names_an_image, values)):  # records by id
        return ({"id": name} | value for name, value in document.items())
    return (
        {name: column.get(at) for name, column in document.items()} for at in values[0]
    )  # pandas' default


def _is_table(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _names_an_image(record: Record) -> bool:
    return any(isinstance(cell, str) and is_location(cell) for cell in record.values())


def _coco_captions(document: dict[str, Any]) -> Iterator[Record]:
    captions = defaultdict(list)
    for annotation in document["annotations"]:
        captions[as_text(annotation.get("image_id"))].append(annotation.get("caption"))
    for image in document["images"]:
        yield image | {"caption": captions[as_text(image.get("id"))]}
