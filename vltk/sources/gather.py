"""From a row per caption, in any order, to a row per image, in memory that does not grow with the list."""

import heapq
import json
import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from operator import attrgetter, itemgetter

from vltk.errors import VltkError
from vltk.progress import ProgressBar
from vltk.sources.cells import common_type
from vltk.sources.source import TRAIN, Listing, Row

QUIET_ROWS = 200_000  # a shorter list is read too soon to need a progress bar
BLOCK_ROWS = 500
SCENE_GRAPH = "scene_graph"  # the kept column that holds a caption's parse

Numbered = tuple[int, Row]


def gather(rows: Iterable[Row], limit: int | None) -> Listing:
    """Merge the rows of each location. An image has the place, id and split of its first row.

    A video's rows merge by their span, and a clip that names no split has its video's first.
    Rows with nothing to fetch go last, and so spare the limit.
    """
    spool, types = Spool(), defaultdict[str, set[type]](set)
    read = chain.from_iterable(_blocks(rows, types))
    try:
        spool.fill(read if limit is None else _within(read, limit))
        found = spool.sort()
    except (sqlite3.OperationalError, sqlite3.DataError) as error:
        raise VltkError(f"The list cannot be sorted ({error}): point TMPDIR at a disk with room.") from error
    counts, problems = Counter[str](), Counter[str]()
    for split, count, bad, _ in found:
        counts[split or TRAIN] += count
        problems[split or TRAIN] += bad
    return Listing(
        counts,
        spool.rows_of,
        names_splits=any(split for split, *_ in found),
        problems=problems,
        has_clips=any(spans for *_, spans in found),
        divides_videos=spool.divides_videos(),
        extra_types={name: common_type(seen - {type(None)}) for name, seen in types.items()},
    )


class Spool:
    """Rows in a nameless temporary file, in blocks.

    Most rows of a long list are the only ones of their location, and are read back as they came. Only the
    tangled ones are sorted: those whose location's hash repeats, and those with a problem or a span.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._counts = Counter[str]()  # of the rows that are not tangled, by split
        self._database.executescript(
            "CREATE TABLE blocks (first, split, rows);"
            "CREATE TABLE hashes (hash);"  # its rowid is the row's number
            "CREATE TABLE tangled (number INTEGER PRIMARY KEY);"
            "CREATE TABLE rows (number, location, split, is_bad, span, row);"
        )

    def fill(self, rows: Iterator[Row]) -> None:
        execute, first = self._database.execute, 1
        while block := list(islice(rows, BLOCK_ROWS)):
            hashes = json.dumps(list(map(hash, map(attrgetter("location"), block))))
            execute("INSERT INTO hashes SELECT value FROM json_each(?)", (hashes,))
            by_split = defaultdict(list)
            for number, row in enumerate(block, first):
                by_split[row.split].append((number, *row))
                if row.problem or row.span:
                    execute("INSERT INTO tangled VALUES (?)", (number,))
            for split, own in by_split.items():
                self._counts[split] += len(own)
                execute("INSERT INTO blocks VALUES (?, ?, ?)", (first, split, pickle.dumps(own)))
            first += len(block)

    def sort(self) -> list[tuple[str, int, int, int]]:
        """For each split: its images or clips, those of them with a problem, and its rows with a span."""
        execute = self._database.execute
        execute("CREATE TABLE repeated AS SELECT hash FROM hashes GROUP BY hash HAVING count(*) > 1")
        execute("INSERT OR IGNORE INTO tangled SELECT rowid FROM hashes WHERE hash IN repeated")
        self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", self._tangled_entries())
        execute(
            "CREATE TABLE clips AS SELECT location, span, min(number) AS first, split FROM rows "
            "WHERE location IN (SELECT location FROM rows WHERE span != '') GROUP BY location, span"
        )
        execute(  # the clips that name another split than their video's first row does
            "CREATE TABLE apart AS SELECT location, span, split AS named FROM clips JOIN "
            "(SELECT location, min(first), split AS usual FROM clips GROUP BY location) USING (location) "
            "WHERE split NOT IN ('', coalesce(nullif(usual, ''), ?))",
            (TRAIN,),
        )
        execute(
            "CREATE TABLE images AS SELECT min(number) AS first, split, is_bad, group_concat(row) AS rows, "
            "count(DISTINCT span) AS clips, sum(span != '') AS spans "
            "FROM rows LEFT JOIN apart USING (location, span) GROUP BY location, named ORDER BY is_bad, first"
        )
        merged = execute(
            "SELECT split, sum(clips), sum(is_bad * clips), sum(spans) FROM images GROUP BY split"
        )
        return sorted([*merged, *((split, count, 0, 0) for split, count in self._counts.items() if count)])

    def divides_videos(self) -> bool:
        return self._database.execute("SELECT 1 FROM apart").fetchone() is not None

    def rows_of(self, split: str) -> Iterator[Row]:
        splits = (split, "" if split == TRAIN else split)
        sound = heapq.merge(
            *(self._alone(name) for name in set(splits) if self._counts[name]),
            self._merged(splits, is_bad=False),
            key=itemgetter(0),
        )
        return map(itemgetter(1), chain(sound, self._merged(splits, is_bad=True)))

    def _tangled_in(self, first: int) -> set[int]:
        query = "SELECT number FROM tangled WHERE number >= ? AND number < ?"
        return {number for (number,) in self._database.execute(query, (first, first + BLOCK_ROWS))}

    def _tangled_entries(self) -> Iterator[tuple[int, str, str, bool, str, str]]:
        """An image's captions are mostly neighbours, and so share an entry."""
        for first, split, data in self._database.execute("SELECT first, split, rows FROM blocks"):
            alike = defaultdict(list)
            for cells in pickle.loads(data) if (tangled := self._tangled_in(first)) else ():
                if cells[0] in tangled:
                    row = Row._make(cells[1:])
                    alike[row.location, bool(row.problem), _span(row)].append(cells)
            for (location, is_bad, span), own in alike.items():
                self._counts[split] -= len(own)
                yield own[0][0], ascii(location), split, is_bad, span, json.dumps(own)[1:-1]

    def _alone(self, split: str) -> Iterator[Numbered]:
        for first, data in self._database.execute("SELECT first, rows FROM blocks WHERE split = ?", (split,)):
            tangled = self._tangled_in(first)
            yield from [(one[0], Row._make(one[1:])) for one in pickle.loads(data) if one[0] not in tangled]

    def _merged(self, splits: tuple[str, str], is_bad: bool) -> Iterator[Numbered]:
        query = "SELECT first, rows FROM images WHERE split IN (?, ?) AND is_bad = ? ORDER BY rowid"
        for first, text in self._database.execute(query, (*splits, is_bad)):
            rows = [Row._make(cells[1:]) for cells in sorted(json.loads(f"[{text}]"))]
            for row in _clips(rows) if any(row.span for row in rows) else [_merge(rows)]:
                yield first, row


def _span(row: Row) -> str:
    return repr([*map(float, row.span)]) if row.span else ""


def _clips(rows: list[Row]) -> Iterator[Row]:
    """They share a group, and so are held out together."""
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


def _within(rows: Iterable[Row], limit: int) -> Iterator[Row]:
    """Spare the database the images past the limit. The last line may still hold a caption of the first."""
    chosen: set[int] = set()  # hashes, which are smaller than URLs
    for row in rows:
        if row.split or row.problem or hash(row.location) in chosen:
            yield row
        elif len(chosen) < limit:
            chosen.add(hash(row.location))
            yield row


def _blocks(rows: Iterable[Row], types: defaultdict[str, set[type]]) -> Iterator[list[Row]]:
    """With a progress bar, and noting the types in each extra column."""
    remaining, count = iter(rows), 0
    with ExitStack() as stack:
        bar = None
        while block := list(islice(remaining, BLOCK_ROWS)):
            for extra in filter(None, map(attrgetter("extra"), block)):
                for name, value in extra.items():
                    types[name].add(type(value))
            if count >= QUIET_ROWS:
                bar = bar or stack.enter_context(ProgressBar("Reading the list", None, "rows", count))
                bar.advance(len(block))
            count += len(block)
            yield block
