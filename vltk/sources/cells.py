"""What a list's cell means, whichever format it came in."""

import ast
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

HASH_BY_LENGTH = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # in hex digits
NUMBER = re.compile(r"-?\d*\.?\d+\.?(?:[eE][-+]?\d+)?")
# 1,500 is not among them: it is one and a half in one country, and 1500 in the next.
DECIMAL_COMMA = re.compile(r"-?(?:\d+,(?:\d\d?|\d{4,})|0,\d+)", re.ASCII)
WHOLE_WITH_POINT = re.compile(r"-?\d+\.0", re.ASCII)
# An item of a printed list, and the space that is all that NumPy puts before the next.
ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|[]}])(\s+(?=['"\w.+[{-]))?""")
MATCHED_EXACTLY = ("gqa", "video-qa")  # the tasks for which the answers `Yes` and `yes` are two

Scalar = bool | int | float | str


class BadCell(ValueError):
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


def as_id(value: Any) -> str:
    """pandas writes 7.0 for 7 in a column with a gap. 007 stays as it is."""
    text = as_text(value)
    return text[:-2] if text.endswith(".0") and WHOLE_WITH_POINT.fullmatch(text) else text


def line_place(identifier: str) -> list[str]:
    """Ids that count the lines of a file, as Multi30k's do, sort by that number."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", identifier)]


def as_label(value: Any) -> str:
    """An accent is the same whether it is part of its letter or follows it, as on macOS."""
    return normalize("NFC", as_id(value))


def as_split(value: Any) -> str:
    return normalize("NFKC", as_text(value)).lower().rstrip(".")


def as_number(value: Any) -> float:
    """Raises `ValueError`."""
    if not isinstance(value, str):
        return float(value)
    text = normalize("NFKC", as_text(value)).replace("\u2212", "-")
    return float(text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text)


def loosely(name: str) -> str | Decimal:
    """What is left of an id or a label whichever program saved it. A single letter keeps its case."""
    name = normalize("NFKC", name)
    if re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d\d?)?", name, re.ASCII):
        return Decimal(name)
    return name.casefold().rstrip(".") if len(name) > 1 else name


def near_twins(labels: Iterable[str]) -> Iterator[str]:
    """A note, if two labels may well be one. Only the user knows: `May` and `may` are two words."""
    seen: dict[str | Decimal, str] = {}
    for label in labels:
        if (first := seen.setdefault(loosely(label), label)) != label:
            yield f"The labels {first!r} and {label!r} count as two: if they are one, spell them alike."
            return


def printed_list(text: str) -> list[Any] | None:
    """The list that JSON, Python or NumPy prints as `text`, if there is one."""
    if text.startswith("[") and text.endswith("]"):
        for read in (json.loads, lambda text: ast.literal_eval(ITEM.sub(_with_comma, text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := read(text), list):
                    return items
    return None


def _with_comma(item: re.Match[str]) -> str:
    return item[1] + "," * bool(item[2])


def as_list(cell: Any, of_numbers: bool = False) -> list[Any]:
    """A list, a printed one, or items with | between them."""
    if isinstance(cell, list):
        return cell
    text = as_text(cell)
    if (items := printed_list(text)) is not None:
        return items
    if "," in text and "|" not in text and (of_numbers or re.fullmatch(r"\[[^][]*\]", text)):
        raise BadCell(f'{text[:60]!r} is not a list: write it as [1, 2], as ["a", "b"] or as a|b')
    return text.split("|")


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
    if not is_sound or not re.fullmatch(r"[][(),|\s]*", NUMBER.sub("", text)):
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
