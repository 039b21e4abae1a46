"""Reading a user's text by the line or whole, in bounded memory."""

import csv
from collections.abc import Iterator
from functools import partial
from typing import TextIO

LONGEST_RECORD = 20_000_000  # characters of a line, or of an item of a JSON array
LONGEST_DOCUMENT = 2_000_000_000  # characters of a file that is read whole
CHUNK = 1 << 20
MARK = "\ufeff"  # each of the files that `cat` has joined may begin with one

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))


class TooLarge(ValueError):
    """Says what a file has too much of, and the cure."""


def lines_of(text: TextIO) -> Iterator[tuple[int, str]]:
    """Each with its number from 1, and without its end."""
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), 1):
        if len(line := line.rstrip("\n")) > LONGEST_RECORD:
            raise TooLarge(f"line {number:,} is longer than {LONGEST_RECORD:,} characters: divide it")
        yield number, line.lstrip(MARK)


def whole(text: TextIO, most: int = LONGEST_DOCUMENT) -> str:
    parts, length = [], 0
    while part := text.read(CHUNK):
        if (length := length + len(part)) > most:
            raise TooLarge(f"it is read whole, and has more than {most:,} characters: divide it")
        parts.append(part.replace(MARK, ""))
    return "".join(parts)
