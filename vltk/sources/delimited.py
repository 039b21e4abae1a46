"""Lists of separated cells, as people really save them.

A CSV parser lets one stray quote swallow the rest of a file. Here quotes count only where they make a
well-formed row, so a bad line costs that line.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from vltk.sources.columns import CAPTION_NAMES, IMAGE_NAME, KNOWN_NAMES, URL, Record, is_location, plain

SEPARATORS = ("\t", ";", "|", ",")  # the rarest in prose first
NO_SEPARATOR = "\n"
SAMPLE_LINES = 200
MOST_LINES_IN_A_ROW = 100

Line = tuple[int, str]  # with its number, from 1


@dataclass(frozen=True)
class BadRecord:
    reason: str


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "1", "2", ... where there is no header
    first_line: int  # what comes before is a title or the header
    location: int | None  # the column of URLs or file names, where one stands out


def delimited_records(text: Iterable[str], hints: Iterable[str]) -> Iterator[tuple[int, Record | BadRecord]]:
    """Each row with its line number. `hints` are column names that the user gave."""
    lines = ((number, line.rstrip("\n").lstrip("\ufeff")) for number, line in enumerate(text, 1))
    sample = list(islice(lines, SAMPLE_LINES))
    layout = _find_layout([line for line in sample if line[1].strip()], KNOWN_NAMES | set(map(plain, hints)))
    names, width = layout.names, len(layout.names)
    for number, cells in _rows(chain(sample[layout.first_line - 1 :], lines), layout):
        if cells == names or not "".join(cells).strip():  # files joined by `cat` repeat their header
            continue
        if len(cells) > width:
            cells = _rejoin(cells, layout)
        if len(cells) > width:
            reason = (
                f"{len(cells)} cells, not {width}: put quotes around cells that hold {layout.separator!r}"
            )
            yield number, BadRecord(reason)
        else:
            yield number, dict(zip(names, cells, strict=False))


def _find_layout(sample: list[Line], known: set[str]) -> Layout:
    separator = _find_separator(sample, known)
    rows = [(number, _cells(line, separator)) for number, line in sample]
    data = [(number, cells) for number, cells in rows if any(map(is_location, cells))]
    start = data[0][0] if data else SAMPLE_LINES
    places = Counter(at for _, cells in data for at, cell in enumerate(cells) if is_location(cell))
    location = places.most_common(1)[0][0] if places else None
    widths = Counter(sorted(len(cells) for _, cells in data or rows))
    width = widths.most_common(1)[0][0] if widths else 1
    before = [(number, cells) for number, cells in rows if number < start]

    named = [(_known_count(cells, known), number, cells) for number, cells in before]
    headers = [(number, cells) for count, number, cells in sorted(named) if count]
    if not headers and data:  # names that we do not know: short ones, just above the data
        short = [row for row in before[-1:] if all(0 < len(cell.split()) <= 3 for cell in row[1])]
        headers = [row for row in short if len(row[1]) == width and "/" not in "".join(row[1])]
    if headers:
        number, cells = headers[-1]
        names = [cell.strip() for cell in cells]
        names = [name if name and name not in names[:at] else str(at + 1) for at, name in enumerate(names)]
        return Layout(separator, names, number + 1, location)
    # A line with a row's cells, or that opens a quote, is a row even if it names no image. Others are titles.
    rowlike = [number for number, cells in before if 1 < width == len(cells) or cells[0].startswith('"')]
    first_line = min([*rowlike, start]) if data else 1
    return Layout(separator, [str(at + 1) for at in range(width)], first_line, location)


def _find_separator(sample: list[Line], known: set[str]) -> str:
    lines = [line for _, line in sample]

    def evidence(separator: str) -> tuple[int, int]:
        rows = [cells for line in lines if len(cells := _cells(line, separator)) > 1]
        header = max((_known_count(cells, known) for cells in rows[:10]), default=0)
        return header if header > 1 else 0, sum(_shows_separator(cells, separator) for cells in rows)

    best = max(SEPARATORS, key=evidence)
    header, rows = evidence(best)
    tabs = evidence("\t")
    if not header and 2 * tabs[1] > rows:
        return "\t"
    if any(
        is_location(line.split()[0]) and IMAGE_NAME.search(line.split()[0]) for line in lines if " " in line
    ):
        spaced = sum(bool(IMAGE_NAME.search(line.split()[0])) and " " in line.strip() for line in lines)
        if not header and spaced >= rows and 2 * spaced > len(lines):
            return " "
    return best if header or 2 * rows > sum(map(is_location, lines)) else NO_SEPARATOR


def _shows_separator(cells: list[str], separator: str) -> bool:
    """Whether a cut line is a row with an image in it, and not one URL that happens to hold the separator."""
    if not any(map(is_location, cells)):
        return False
    could_be_one_url = separator != "\t" and URL.match(cells[0]) and " " not in "".join(cells[1:])
    return not could_be_one_url or bool(IMAGE_NAME.search(cells[0]))


def _known_count(cells: list[str], known: set[str]) -> int:
    return 0 if any(map(is_location, cells)) else sum(plain(cell) in known for cell in cells)


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split(maxsplit=1)
    return ('"' in line and _quoted_cells(line, separator)) or line.split(separator)


def _quoted_cells(text: str, separator: str) -> list[str] | None:
    """The cells of `text` as CSV, or None if its quotes are not CSV's."""
    try:
        delimiter = "\t" if separator == NO_SEPARATOR else separator
        (cells,) = csv.reader([text.rstrip(" ")], delimiter=delimiter, strict=True, skipinitialspace=True)
    except (csv.Error, ValueError):
        return None
    # No program that writes tabs quotes just one cell that has no need of it: that is a quotation.
    needless = separator == "\t" and text.count('"') == 2 and not re.search(r'"[^"]*[,\t\n][^"]*"', text)
    return None if needless else cells


def _rows(lines: Iterator[Line], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    separator = layout.separator
    opens_quote = re.compile(rf'(?:^|{re.escape(separator)}) *"(?:[^"]|"")*$')
    ahead: deque[Line] = deque()
    while line := ahead.popleft() if ahead else next(lines, None):
        number, text = line
        if '"' in text and text.count('"') % 2 and opens_quote.search(text):
            ahead.extend(islice(lines, MOST_LINES_IN_A_ROW - len(ahead)))
            closing = next((at for at, (_, more) in enumerate(ahead, 1) if more.count('"') % 2), 0)
            parts = [text, *(more for _, more in islice(ahead, closing))]
            cells = _quoted_cells("\n".join(parts), separator)
            if cells and len(cells) == len(layout.names) and sum(_is_row(part, layout) for part in parts) < 2:
                for _ in range(closing):
                    ahead.popleft()
                yield number, cells
                continue
        yield number, _cells(text, separator)


def _is_row(text: str, layout: Layout) -> bool:
    cells = text.split(layout.separator)
    return len(cells) >= len(layout.names) and any(map(is_location, cells))


def _rejoin(cells: list[str], layout: Layout) -> list[str]:
    """Undo the cuts in a URL or a caption that holds the separator, where only one reading is possible."""
    width, location = len(layout.names), layout.location
    while len(cells) > width and not cells[-1].strip():
        cells = cells[:-1]
    surplus = len(cells) - width
    if not surplus or location is None or location >= width:
        return cells

    def joined(at: int) -> list[str]:
        return [*cells[:at], layout.separator.join(cells[at : at + surplus + 1]), *cells[at + surplus + 1 :]]

    is_cut_url = URL.match(cells[location]) and (
        location == width - 1 or not IMAGE_NAME.search(cells[location])
    )
    if is_cut_url and layout.separator != "\t" and " " not in joined(location)[location]:
        return joined(location)
    caption = _caption_place(layout.names, location)
    if caption is None:
        return cells
    is_prose = all(cell.startswith(" ") for cell in cells[caption + 1 : caption + surplus + 1])
    is_whole = caption < location or IMAGE_NAME.search(cells[location]) or layout.separator == "\t"
    return (
        joined(caption)
        if (is_prose or (width == 2 and is_whole)) and is_location(joined(caption)[location])
        else cells
    )


def _caption_place(names: Sequence[str], location: int) -> int | None:
    if len(names) == 2:
        return 1 - location
    return next((at for at, name in enumerate(names) if plain(name) in CAPTION_NAMES), None)
