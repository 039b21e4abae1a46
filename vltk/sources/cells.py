"""What a list's cell means, whichever format it came in."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

HASH_BY_LENGTH = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # in hex digits
NUMBER = re.compile(r"-?\d*\.?\d+\.?(?:[eE][-+]?\d+)?")

Scalar = bool | int | float | str


class BadCell(Exception):
    """It costs its row."""


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.rstrip("\0").strip()
    if isinstance(value, float) and value.is_integer():  # pandas does this to a column with a gap in it
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell


def as_texts(value: Any) -> list[str]:
    """A cell holds one text, a list of them, or a list of objects as VQA's and Karpathy's files have."""
    if isinstance(value, list):
        return [text for part in value for text in as_texts(part)]
    if isinstance(value, dict):
        value = next((value[name] for name in ("raw", "caption", "text", "answer") if name in value), None)
    return [text] if (text := as_text(value)) else []


def as_hash(value: Any) -> str:
    text = as_text(value).lower()
    if len(text) not in HASH_BY_LENGTH or text.strip("0123456789abcdef"):
        raise BadCell(f"{text[:40]!r} is not an MD5, SHA-1, SHA-256 or SHA-512 in hex")
    return text


def as_boxes(value: Any) -> list[list[float]]:
    """From a list of boxes, or one as JSON, Python or NumPy prints it. A little overhang is usual."""
    text = as_text(value)
    numbers = [float(number) for number in NUMBER.findall(text)]
    boxes = [numbers[at : at + 4] for at in range(0, len(numbers), 4)]
    is_sound = all(len(box) == 4 and -1 < box[0] <= box[2] < 2 and -1 < box[1] <= box[3] < 2 for box in boxes)
    if not is_sound or not re.fullmatch(r"[][(),\s]*", NUMBER.sub("", text)):
        raise BadCell(f"{text[:60]!r} is not a list of boxes as x0, y0, x1, y1 in 0..1")
    return boxes


def as_scalar(value: Any) -> Scalar | None:
    """A value that both JSON and a Parquet column can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, list | dict):
        return json.dumps(value, default=as_text, ensure_ascii=False)
    return value.hex() if isinstance(value, bytes) else as_text(value) or None


def common_type(types: Collection[type]) -> type:
    """Of a column that holds scalars of these types."""
    if set(types) == {int, float}:
        return float
    return next(iter(types)) if len(types) == 1 else str
