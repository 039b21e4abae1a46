"""Fitting a source that has changed to the keys that a dataset has already given out.

The finished shards say which image has which key. The source's other rows take the free keys in order, so
nothing needs saving for an update to resume.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple

from vltk.progress import ProgressBar
from vltk.sources.files import DAMAGED_MEMBER
from vltk.sources.source import Read, Row, Unreadable
from vltk.stages.fetch.engines import body_of
from vltk.stages.fetch.records import REMOVED, SOURCE_SHA256, hash_of, key_of, row_hash, valid
from vltk.store.shards import Shard, replaced_by

GONE = "it is no longer in the source"


class Change(NamedTuple):
    shard: int  # the one with the row that is to be replaced
    has_new_file: bool = False  # whose bytes the dataset has never had, under any key


class Places:
    def __init__(self, shards: Sequence[Shard], rows: Iterable[Row], read: Read | None) -> None:
        self.shards, self._read = {shard.number: shard for shard in shards}, read
        self._hash_of = lru_cache(maxsize=1024)(self._file_hash)  # a video serves many rows
        self._rows_of = lru_cache(maxsize=64)(self._index_by_key)
        self._database = database = sqlite3.connect("")  # spills to a nameless temporary file
        database.execute(
            "CREATE TABLE taken (key INTEGER PRIMARY KEY, shard, url, failure, row_hash, sha256, name, row)"
        )
        database.execute("CREATE TABLE new (row)")
        # A key's stored row speaks for it, or else its last. Losing a shard that replaced it can leave it
        # with two, and the missing hash then has it replaced again.
        database.executemany(
            "INSERT INTO taken VALUES (:key, :shard, :url, :failure, :row_hash, :sha256, :name, NULL) "
            "ON CONFLICT (key) DO UPDATE SET (shard, url, failure, row_hash, sha256, name) = "
            "(:shard, :url, :failure, iif(failure IS NULL, NULL, :row_hash), :sha256, :name) "
            "WHERE failure NOT NULL OR :failure IS NULL",
            _current_rows(shards),
        )
        database.execute("CREATE INDEX unmatched ON taken (name) WHERE row IS NULL")
        match = (
            "UPDATE taken SET row = ? WHERE key = (SELECT min(key) FROM taken WHERE name = ? AND row IS NULL)"
        )
        with ProgressBar("Comparing", None, "rows") as bar:
            for row in rows:
                text, name = json.dumps(row), _name(row.location, row.problem and row.problem[0], row.span)
                if not database.execute(match, (text, name)).rowcount:
                    database.execute("INSERT INTO new VALUES (?)", (text,))
                bar.advance()
        (self.count,) = database.execute("SELECT (SELECT count(*) FROM taken) + count(*) FROM new").fetchone()

    def rows(self) -> Iterator[Row]:
        """A row for every key, without end: the source may have shrunk since they were planned."""
        taken = self._database.execute("SELECT key, url, row FROM taken ORDER BY key")
        new = (text for (text,) in self._database.execute("SELECT row FROM new ORDER BY rowid"))
        ahead = taken.fetchone()
        for position in count():
            if ahead and ahead[0] == position:
                (_, url, text), ahead = ahead, taken.fetchone()
            else:
                url, text = "", next(new, None)
            yield Row(*json.loads(text)) if text else Row(url, problem=(REMOVED, GONE))

    def mended(self) -> list[int]:
        """The positions that failed, and whose row or file has changed since."""
        query = "SELECT key, row, row_hash, sha256 FROM taken WHERE failure != ? AND row NOT NULL"
        return [
            key
            for key, text, old_row_hash, sha256 in self._database.execute(query, (REMOVED,))
            if row_hash(row := Row(*json.loads(text))) != old_row_hash or self._new_hash(row, sha256)
        ]

    @cached_property
    def changes(self) -> dict[int, Change]:
        """By position, the stored rows that have changed or gone, and the removed ones that are back."""
        self._database.execute("CREATE INDEX contents ON taken (sha256)")
        query = (
            "SELECT key, shard, row, row_hash, sha256 FROM taken "
            "WHERE failure IS NULL OR (failure = ? AND row NOT NULL)"
        )
        changes = {}
        with ProgressBar("Checking", None, "rows") as bar:
            for key, shard, text, old_row_hash, sha256 in self._database.execute(query, (REMOVED,)):
                row = text and Row(*json.loads(text))
                if row and (new_hash := self._new_hash(row, sha256)):
                    twin = self._database.execute("SELECT 1 FROM taken WHERE sha256 = ?", (new_hash,))
                    changes[key] = Change(shard, has_new_file=not twin.fetchone())
                elif not row or row_hash(row) != old_row_hash:
                    changes[key] = Change(shard)
                bar.advance()
        return changes

    def earlier(self, position: int) -> tuple[Shard, dict[str, Any]]:
        """The index row that a change replaces."""
        number = self.changes[position].shard
        return self.shards[number], self._rows_of(number)[key_of(position)]

    def _index_by_key(self, number: int) -> dict[str, dict[str, Any]]:
        return {
            row["key"]: row
            for row in self.shards[number].index().to_pylist()
            if int(row["key"]) in self.changes
        }

    def _new_hash(self, row: Row, sha256: str | None) -> str | None:
        """That of a local file, if it is not what it was. A URL is taken to give what it gave before."""
        if not (self._read and sha256) or row.problem:
            return None
        return None if (now := self._hash_of(row.location)) == sha256 else now

    def _file_hash(self, location: str) -> str:
        assert self._read
        try:
            body = body_of(self._read(location))
            with body.file or nullcontext():
                return hash_of(body, "sha256")
        except (Unreadable, *DAMAGED_MEMBER):
            return "unknown"


def _current_rows(shards: Sequence[Shard]) -> Iterator[dict[str, Any]]:
    replaced = replaced_by(shards)
    for shard in shards:
        for row in shard.index(
            ["key", "url", "failure", "row_hash", "sha256", SOURCE_SHA256, "span"]
        ).to_pylist():
            if replaced.get(row["key"], 0) <= shard.number:
                yield row | {
                    "key": int(row["key"]),
                    "shard": shard.number,
                    "name": _name(row["url"], row["failure"], row["span"]),
                    "sha256": row[SOURCE_SHA256] or row["sha256"],
                }


def _name(location: str, failure: str | None, span: Sequence[float] | None) -> str:
    """A bad row is known only by its line number, which moves, so any stands for any other."""
    return "" if failure == "bad_row" else valid(f"{location} {[*map(float, span)]}" if span else location)
