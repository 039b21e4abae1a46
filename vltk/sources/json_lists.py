"""Lists in JSON: lines, an array, or one of the objects that datasets and pandas write."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from vltk.sources.columns import Record, is_location
from vltk.sources.delimited import BadRecord

CHUNK = 1 << 20  # characters; also the most that one item of an array may have
BETWEEN_ITEMS = re.compile(r"[\s,]*")


def json_records(text: TextIO, opening: str) -> Iterator[tuple[int, Record | BadRecord]]:
    """Each record with its number. `opening` is the first character. Raises `json.JSONDecodeError`."""
    for number, value in enumerate(_array(text), 1) if opening == "[" else _lines_or_object(text):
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


def _records_in(document: dict[str, Any]) -> Iterator[Any]:
    values = list(document.values())
    if "images" in document and "annotations" in document:
        yield from _coco_captions(document)
    elif any(map(is_location, document)):  # {"a.jpg": "a dog"}
        for name, value in document.items():
            yield {"image": name} | (value if isinstance(value, dict) else {"caption": value})
    elif any(isinstance(value, str) and is_location(value) for value in values):  # JSON Lines of one line
        yield document
    elif tables := [
        value for value in values if value and isinstance(value, list) and isinstance(value[0], dict)
    ]:
        yield from max(tables, key=len)  # {"data": [...]}
    elif (
        all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1
    ):  # a list a column
        yield from (dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True))
    elif values and all(isinstance(value, dict) for value in values):
        if sum(is_location(str(cell)) for cell in values[0].values()) == 1 and all(
            any(is_location(str(cell)) for cell in value.values()) for value in values
        ):  # records by id
            yield from ({"id": name} | value for name, value in document.items())
        else:  # pandas' default: each column by row number
            yield from ({name: column.get(at) for name, column in document.items()} for at in values[0])
    else:
        yield document


def _coco_captions(document: dict[str, Any]) -> Iterator[Record]:
    captions = defaultdict(list)
    for annotation in document["annotations"]:
        captions[str(annotation.get("image_id"))].append(annotation.get("caption"))
    for image in document["images"]:
        yield image | {"caption": captions[str(image.get("id"))]}
