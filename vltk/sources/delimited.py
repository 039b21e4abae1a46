"""Lists of separated cells, as people really save them.

A CSV parser lets one stray quote swallow the rest of a file. Here quotes count only where they make a
well-formed row, so a bad line costs that line.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import multimode
from typing import TextIO

from vltk.sources.columns import CAPTION_NAMES, KNOWN_NAMES, Record, plain
from vltk.sources.locations import MEDIA_NAME, URL, is_location
from vltk.sources.text import TooLarge, lines_of

SEPARATORS = ("\t", ";", "|", ",")  # the rarest in prose first
NO_SEPARATOR = "\n"
SAMPLE_LINES = 200
MOST_LINES_IN_A_ROW = 100
MOST_COLUMNS = 20_000  # more than a spreadsheet has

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


def delimited_records(text: TextIO, hints: Iterable[str]) -> Iterator[tuple[int, Record | BadRecord]]:
    """Each row with its line number. `hints` are column names that the user gave."""
    lines = lines_of(text)
    sample = list(islice(lines, SAMPLE_LINES))
    layout = _find_layout([line for line in sample if line[1].strip()], KNOWN_NAMES | set(map(plain, hints)))
    names, width = layout.names, len(layout.names)
    for number, cells in _rows(chain(sample[layout.first_line - 1 :], lines), layout):
        if cells == names or not "".join(cells).strip():  # files joined by `cat` repeat their header
            continue
        if len(cells) > width and len(cells := _rejoin(cells, layout)) > width:
            reason = (
                f"{len(cells)} cells, not {width}: put quotes around cells that hold {layout.separator!r}"
            )
            yield number, BadRecord(reason)
        else:
            yield number, dict(zip(names, cells, strict=False))


def _find_layout(sample: list[Line], known: set[str]) -> Layout:
    separator = _find_separator([line for _, line in sample], known)
    rows = {number: _cells(line, separator) for number, line in sample}
    data = {number: cells for number, cells in rows.items() if any(map(is_location, cells))}
    above = {number: cells for number, cells in rows.items() if number < min(data, default=SAMPLE_LINES)}
    location = _commonest(at for cells in data.values() for at, cell in enumerate(cells) if is_location(cell))
    width = _commonest(map(len, (data or rows).values())) or 1

    header = _find_header(above, width if data else None, known)
    if (len(rows[header]) if header else width) > MOST_COLUMNS:
        raise TooLarge(f"it has more than {MOST_COLUMNS:,} columns: check that each row has its own line")
    if header:
        names = [cell.strip() for cell in rows[header]]
        firsts = {name: at for at, name in reversed(list(enumerate(names))) if name}
        names = [name if firsts.get(name) == at else str(at + 1) for at, name in enumerate(names)]
        return Layout(separator, names, header + 1, location)
    # A line with a row's cells, or that opens a quote, is a row even if it names no image. Others are titles.
    starts = [
        number for number, cells in above.items() if 1 < width == len(cells) or cells[0].startswith('"')
    ]
    return Layout(separator, [str(at + 1) for at in range(width)], min([*starts, *data], default=1), location)


def _find_header(above: dict[int, list[str]], width: int | None, known: set[str]) -> int | None:
    """The line with the most names that we know, or else short words just above the first image."""
    count, number = max(
        ((_known_count(cells, known), number) for number, cells in above.items()), default=(0, 0)
    )
    if count:
        return number
    cells = above.get(number, [])
    are_names = all(re.fullmatch(r"\w+( \w+){0,2}", cell.strip()) for cell in cells)
    return number if len(cells) == width and are_names else None


def _commonest(values: Iterable[int]) -> int | None:
    return min(multimode(values), default=None)


def _find_separator(lines: list[str], known: set[str]) -> str:
    """A header decides. Failing that, the separator that sets an image apart in most lines."""
    cut = {sign: [cells for line in lines if len(cells := _cells(line, sign)) > 1] for sign in SEPARATORS}
    names = {sign: max((_known_count(cells, known) for cells in cut[sign][:10]), default=0) for sign in cut}
    rows = {sign: sum(_shows_separator(cells, sign) for cells in cut[sign]) for sign in cut}
    if max(names.values()) > 1:
        return max(SEPARATORS, key=lambda sign: (names[sign], rows[sign]))
    clean = {
        sign: sum(any(is_location(c) and " " not in c for c in cells) for cells in cut[sign]) for sign in cut
    }
    best = max(SEPARATORS, key=lambda sign: (rows[sign], clean[sign]))
    if 2 * len(cut["\t"]) > max(rows[best], len(lines) // 2):
        return "\t"
    spaced = sum(len(words) > 1 and bool(MEDIA_NAME.search(words[0])) for words in map(str.split, lines))
    if spaced > rows[best] and 2 * spaced > len(lines):  # a.jpg a dog runs
        return " "
    return best if 2 * rows[best] > sum(map(is_location, lines)) else NO_SEPARATOR


def _shows_separator(cells: list[str], separator: str) -> bool:
    """Whether a cut line is a row with an image in it, and not one URL that happens to hold the separator."""
    if not any(map(is_location, cells)):
        return False
    could_be_one_url = separator != "\t" and URL.match(cells[0]) and " " not in "".join(cells[1:])
    return not could_be_one_url or bool(MEDIA_NAME.search(cells[0]))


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
    opens_quote = re.compile(rf'(?:^|{re.escape(separator)}) *"(?:[^"]|"")*+$')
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
        cells.pop()
    surplus = len(cells) - width
    if not surplus or location is None or location >= width:
        return cells

    def joined(at: int) -> list[str]:
        return [*cells[:at], layout.separator.join(cells[at : at + surplus + 1]), *cells[at + surplus + 1 :]]

    is_tab = layout.separator == "\t"
    url_may_go_on = location == width - 1 or not MEDIA_NAME.search(cells[location])
    if not is_tab and URL.match(cells[location]) and url_may_go_on and " " not in joined(location)[location]:
        return joined(location)
    caption = _caption_place(layout.names, location)
    if caption is None or not is_location(joined(caption)[location]):
        return cells
    reads_as_prose = all(cell.startswith(" ") for cell in cells[caption + 1 : caption + surplus + 1])
    is_all_the_rest = width == 2 and (is_tab or caption < location or MEDIA_NAME.search(cells[location]))
    return joined(caption) if reads_as_prose or is_all_the_rest else cells


def _caption_place(names: Sequence[str], location: int) -> int | None:
    if len(names) == 2:
        return 1 - location
    return next((at for at, name in enumerate(names) if plain(name) in CAPTION_NAMES), None)
