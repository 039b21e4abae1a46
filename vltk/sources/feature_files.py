"""The files in which region features were published. Each is told by its content."""

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pybase64

from vltk.errors import UsageError
from vltk.sources.buildings import VIEW_BOXES
from vltk.sources.tars import UNPACKERS

Arrays = dict[str, np.ndarray]  # [regions, width], by member

CLASSES, ATTRIBUTES = 1600, 400  # of the Visual Genome detector
PLACE_WIDTH = 6  # x0, y0, x1, y1, width, height in 0..1
OVERHANG = 0.1  # of the image's side. A box that is further out was not drawn on an image of this size
LONGEST_LINE = 200_000_000
BLOCK_BYTES, HEAD_BYTES = 2**18, 512
BYTE_ORDER_MARK, ZIP = b"\xef\xbb\xbf", b"PK\x03\x04"
NUMBER = re.compile(rb"\d{1,20}(\.\d*)?([eE]\+?\d+)?")
DAMAGE = (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)


class BadRegions(Exception):
    """It costs its row."""


class Entry(NamedTuple):
    """Where one image's regions lie."""

    id: str
    file: Path
    offset: int
    size: int
    aspect: float | None = None  # width over height, where the format tells it


def _floats(cell: bytes, rows: int, dtype: str = "<f4") -> np.ndarray:
    # Python 3 ports of the extractor wrote b'...'. Only a strict decode takes the fast path.
    data = pybase64.b64decode(cell[2:-1] if cell.startswith(b"b'") else cell, validate=True)
    if rows < 1:
        raise ValueError("it has no regions")
    return np.frombuffer(data, dtype).reshape(rows, -1)


def _count(cell: bytes | int | str) -> int:
    return int(float(cell))  # pandas writes 36.0


def _in_pixels(boxes: bytes, features: bytes, count: bytes, width: bytes, height: bytes) -> Arrays:
    rows = _count(count)
    sides = np.array([float(width), float(height)] * 2)
    if not sides.min() > 0:
        raise ValueError("its image has no size")
    return {"features": _floats(features, rows), "boxes": _floats(boxes, rows).reshape(rows, 4) / sides}


def _bottom_up(cells: list[bytes]) -> Arrays:
    _, width, height, count, boxes, features = cells
    return _in_pixels(boxes, features, count, width, height)


def _views(cells: list[bytes]) -> Arrays:
    _, _, _, _, _, features = cells  # after the scan, the viewpoint, a view's sides and its field
    return {"features": _floats(features, len(VIEW_BOXES)), "boxes": np.array(VIEW_BOXES)}


def _lxmert(cells: list[bytes]) -> Arrays:
    (
        _,
        height,
        width,
        classes,
        class_confidences,
        attributes,
        attribute_confidences,
        count,
        boxes,
        features,
    ) = cells
    return _in_pixels(boxes, features, count, width, height) | {
        "classes": _labelled(classes, class_confidences, _count(count), CLASSES),
        "attributes": _labelled(attributes, attribute_confidences, _count(count), ATTRIBUTES),
    }


def _labelled(labels: bytes, confidences: bytes, rows: int, kinds: int) -> np.ndarray:
    """[rows, 2]: a label's number, which half precision holds exactly up to 2,048, and its confidence."""
    numbers = _floats(labels, rows, "<i8").reshape(rows)
    if not 0 <= numbers.min() <= numbers.max() < kinds:
        raise ValueError(f"a label is not among the {kinds:,} of Visual Genome")
    return np.stack([numbers, _floats(confidences, rows).reshape(rows)], 1)


def _oscar(cells: list[bytes]) -> Arrays:
    if len(cells) == 2:
        fields = json.loads(cells[1])
        count, encoded = fields["num_boxes"], str(fields["features"]).encode()
    else:
        _, count, encoded = cells
    values = _floats(encoded, _count(count))
    features, boxes, sides = np.split(values, [-PLACE_WIDTH, -2], 1)
    if not features.size or not np.allclose(boxes[:, 2:] - boxes[:, :2], sides, atol=0.05):
        raise ValueError("its last six values are not a box and its sides")
    return {"features": features, "boxes": boxes}


def _uniter(file: BinaryIO, entry: Entry) -> Arrays:
    with np.load(file) as arrays:
        found = {"features": arrays["features"], "boxes": arrays["norm_bb"][..., :4]}
        if "soft_labels" in arrays:
            found["classes"] = arrays["soft_labels"][..., 1:]  # without the background, as `extract` has them
    return found


def _of_line(read: Callable[[list[bytes]], Arrays]) -> Callable[[BinaryIO, Entry], Arrays]:
    return lambda file, entry: read(_cells(file.read(entry.size).removeprefix(BYTE_ORDER_MARK)))


def _cells(line: bytes) -> list[bytes]:
    cells, start = [], 0
    while (stop := line.find(b"\t", start)) >= 0:  # ten times as fast as `split`, on such long cells
        cells.append(line[start:stop])
        start = stop + 1
    cells = [cell.strip() for cell in (*cells, line[start:])]
    while cells and not cells[-1]:
        cells.pop()
    return [cell[1:-1].replace(b'""', b'"') if cell.startswith(b'"') else cell for cell in cells]


@dataclass(frozen=True)
class Format:
    title: str
    read: Callable[[BinaryIO, Entry], Arrays]
    size_columns: tuple[int, int] | None = None  # those of the width and the height
    labelled: tuple[tuple[str, int], ...] = ()  # members that hold a label and a confidence, with their kinds


FORMATS = {
    "bottom-up": Format("bottom-up TSV", _of_line(_bottom_up), (1, 2)),
    "lxmert": Format(
        "LXMERT TSV", _of_line(_lxmert), (2, 1), (("classes", CLASSES), ("attributes", ATTRIBUTES))
    ),
    "oscar": Format("Oscar or VinVL TSV", _of_line(_oscar)),
    "uniter": Format("UNITER npz", _uniter),
    "views": Format("Room-to-Room TSV", _of_line(_views)),
}
BY_COLUMNS = {6: "bottom-up", 10: "lxmert", 3: "oscar"}
LINES_TO_TELL_BY = 5  # a header or a damaged line may come first


def format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(HEAD_BYTES)
        if start.startswith(ZIP) and (path.suffix == ".npz" or b".npy" in start):
            return "uniter"
        for magic, unpacker in (UNPACKERS | {ZIP: "unzip"}).items():
            if start.startswith(magic):
                raise UsageError(
                    f"{path} is compressed, and its rows are read out of order: `{unpacker}` it."
                )
        file.seek(0)
        for _ in range(LINES_TO_TELL_BY):
            cells = _cells(file.readline(LONGEST_LINE))
            if len(cells) == 2 and b'"features"' in cells[1] and b'"num_boxes"' in cells[1]:
                return "oscar"
            if len(cells) == 6 and [*map(_is_number, cells[2:])] == [True, True, True, False]:
                return "views"
            if len(cells) in BY_COLUMNS and _is_number(cells[1]) and not _is_number(cells[-1]):
                return BY_COLUMNS[len(cells)]
    return None


def _is_number(cell: bytes) -> bool:
    return bool(NUMBER.fullmatch(cell))


def entries(path: Path, format_name: str) -> Iterator[Entry]:
    """Without decoding any regions."""
    if format_name == "uniter":
        yield Entry(path.name, path, 0, path.stat().st_size)
        return
    size_columns = FORMATS[format_name].size_columns
    for head, offset, size in _lines(path):
        cells = _cells(head.removeprefix(BYTE_ORDER_MARK))
        if len(cells) < 2 or (size < HEAD_BYTES and not _is_number(cells[1]) and b"{" not in cells[1]):
            continue  # a blank line or a header
        try:
            aspect = float(cells[size_columns[0]]) / float(cells[size_columns[1]]) if size_columns else None
        except (ValueError, IndexError, ZeroDivisionError):
            aspect = None
        name = b"_".join(cells[:2]) if format_name == "views" else cells[0]
        yield Entry(name.decode(errors="replace"), path, offset, size, aspect)


def _lines(path: Path) -> Iterator[tuple[bytes, int, int]]:
    """Each one's start, offset and size. One buffer serves them all: a line is hundreds of kilobytes."""
    block, start, passed = bytearray(BLOCK_BYTES), 0, 0
    with path.open("rb", buffering=0) as file, path.open("rb", buffering=0) as heads:

        def line(stop: int) -> tuple[bytes, int, int]:
            heads.seek(start)
            return heads.read(min(HEAD_BYTES, stop - start)), start, stop - start

        while filled := file.readinto(block):
            at = 0
            while at := block.find(b"\n", at, filled) + 1:
                yield line(passed + at)
                start = passed + at
            passed += filled
        if start < passed:
            yield line(passed)


def _halved(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.float32 or not array.size:
        return array.astype(np.float16)
    import cv2  # slow to import, but it converts many times faster than NumPy

    cv2.setNumThreads(0)  # callers run a process per core
    return cv2.convertFp16(np.ascontiguousarray(array)).view(np.float16).reshape(array.shape)


def read_regions(entry: Entry, format_name: str) -> Arrays:
    """In half precision, with boxes in 0..1. Raises `BadRegions`."""
    try:
        if entry.size > LONGEST_LINE:
            raise ValueError(f"it is over {LONGEST_LINE:,} bytes")
        with entry.file.open("rb") as file, np.errstate(over="ignore"):
            file.seek(entry.offset)
            arrays = FORMATS[format_name].read(file, entry)
            boxes = arrays["boxes"]
            if {array.shape[:-1] for array in arrays.values()} != {(len(boxes),)} or boxes.shape[1] != 4:
                raise ValueError("its arrays do not have a row for each box")
            if not (boxes.min() >= -OVERHANG and boxes.max() <= 1 + OVERHANG):
                raise ValueError("its boxes lie outside its image")
            halves = {name: _halved(array) for name, array in (arrays | {"boxes": boxes.clip(0, 1)}).items()}
    except DAMAGE as error:
        raise BadRegions(f"{entry.id} in {entry.file.name} cannot be read ({error})") from None
    for name, array in halves.items():
        if (array.view(np.uint16) & 0x7FFF).max(
            initial=0
        ) >= 0x7C00:  # infinite or NaN; isfinite is slow on halves
            raise BadRegions(f"{entry.id} in {entry.file.name} has {name} that half precision cannot hold")
    return halves
