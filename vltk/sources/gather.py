"""From a row per caption, in any order, to a row per image, in memory that does not grow with the list."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from vltk.errors import VltkError
from vltk.progress import ProgressBar
from vltk.sources.cells import common_type
from vltk.sources.source import TRAIN, Listing, Row

QUIET_ROWS = 200_000  # a shorter list is read too soon to need a progress bar
SCENE_GRAPH = "scene_graph"  # the kept column that holds a caption's parse


def gather(rows: Iterable[Row], limit: int | None) -> Listing:
    """Merge the rows of each location. An image has the place, id and split of its first row.

    A video's rows merge by their span. Rows with nothing to fetch go last, and so spare the limit.
    """
    database = sqlite3.connect("")  # spills to a nameless temporary file
    types: dict[str, set[type]] = {}
    entries = (
        (number, ascii(row.location), row.split, bool(row.problem), _span(row), json.dumps((number, row)))
        for number, row in enumerate(_within(_noting_types(_with_progress(rows), types), limit))
    )
    try:
        database.execute("CREATE TABLE rows (number, location, split, is_bad, span, row)")
        database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", entries)
        database.execute(
            "CREATE TABLE images AS SELECT min(number) AS first, split, is_bad, group_concat(row) AS rows, "
            "count(DISTINCT span) AS clips, sum(span != '') AS spans "
            "FROM rows GROUP BY location ORDER BY is_bad, first"
        )
    except sqlite3.OperationalError as error:
        raise VltkError(f"The list cannot be sorted ({error}): point TMPDIR at a disk with room.") from error
    found = database.execute(
        "SELECT split, sum(clips), sum(is_bad * clips), sum(spans) FROM images GROUP BY split"
    ).fetchall()
    counts, problems = Counter[str](), Counter[str]()
    for split, count, bad, _ in found:
        counts[split or TRAIN] += count
        problems[split or TRAIN] += bad

    def rows_of(split: str) -> Iterator[Row]:
        query = "SELECT rows FROM images WHERE coalesce(nullif(split, ''), ?) = ? ORDER BY rowid"
        for (text,) in database.execute(query, (TRAIN, split)):
            rows = [Row(*row) for _, row in sorted(json.loads(f"[{text}]"))]
            yield from _clips(rows) if any(row.span for row in rows) else [_merge(rows)]

    return Listing(
        counts,
        rows_of,
        names_splits=any(split for split, *_ in found),
        problems=problems,
        has_clips=any(spans for *_, spans in found),
        extra_types={name: common_type(seen - {type(None)}) for name, seen in types.items()},
    )


def _span(row: Row) -> str:
    return repr([*map(float, row.span)]) if row.span else ""


def _clips(rows: list[Row]) -> Iterator[Row]:
    """They share a group, and so a split."""
    by_span: dict[str, list[Row]] = {}
    for row in rows:
        by_span.setdefault(_span(row), []).append(row)
    group = rows[0].group or rows[0].location
    return (_merge(same)._replace(group=group) for same in by_span.values())


def _merge(rows: list[Row]) -> Row:
    if len(rows) == 1:
        return rows[0]
    graphs = [str(cell) for row in rows if row.extra and (cell := row.extra.get(SCENE_GRAPH))]
    return rows[0]._replace(
        extra=(rows[0].extra or {}) | {SCENE_GRAPH: ", ".join(graphs)} if graphs else rows[0].extra,
        captions=list(chain.from_iterable(row.captions for row in rows)),
        questions=list(chain.from_iterable(row.questions for row in rows)),
        blur=list(chain.from_iterable(row.blur for row in rows)),
        examples=list(chain.from_iterable(row.examples for row in rows)),
        origins=list(dict.fromkeys(chain.from_iterable(row.origins for row in rows))),
        subtitles=next((row.subtitles for row in rows if row.subtitles), ()),
        boxes=next((row.boxes for row in rows if row.boxes), None),
    )


def _noting_types(rows: Iterable[Row], types: dict[str, set[type]]) -> Iterator[Row]:
    for row in rows:
        for name, value in row.extra.items() if row.extra else ():
            types.setdefault(name, set()).add(type(value))
        yield row


def _within(rows: Iterable[Row], limit: int | None) -> Iterator[Row]:
    """Spare the database the images past the limit. The last line may still hold a caption of the first."""
    chosen: set[int] = set()  # hashes, which are smaller than URLs
    for row in rows:
        if limit is None or row.split or row.problem or hash(row.location) in chosen:
            yield row
        elif len(chosen) < limit:
            chosen.add(hash(row.location))
            yield row


def _with_progress(rows: Iterable[Row]) -> Iterator[Row]:
    remaining = iter(rows)
    yield from (row for _, row in zip(range(QUIET_ROWS), remaining, strict=False))
    with ProgressBar("Reading the list", None, "rows", QUIET_ROWS) as bar:
        count = 0
        for count, row in enumerate(remaining, 1):
            if count % 10_000 == 0:
                bar.advance(10_000)
            yield row
        bar.advance(count % 10_000)
