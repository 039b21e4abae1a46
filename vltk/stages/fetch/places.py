"""Fitting a source that has changed to the keys that a dataset has already given out.

The finished shards say which image has which key. The source's other rows take the free keys in order, so
nothing needs saving for an update to resume.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

from vltk.errors import VltkError
from vltk.progress import ProgressBar
from vltk.sources.source import Row, Unreadable
from vltk.stages.fetch.records import row_hash, valid
from vltk.store.shards import Shard

GONE = ("missing_file", "it is no longer in the source")

Read = Callable[[str], bytes] | None


class Places:
    def __init__(self, shards: Iterable[Shard], rows: Iterable[Row], read: Read) -> None:
        self._read = read
        self._database = database = sqlite3.connect("")  # spills to a nameless temporary file
        database.execute(
            "CREATE TABLE taken (key INTEGER PRIMARY KEY, url, failure, row_hash, sha256, name, row)"
        )
        database.execute("CREATE TABLE new (row)")
        for shard in shards:
            columns = shard.index(["key", "url", "failure", "row_hash", "sha256"]).to_pydict()
            entries = (
                (int(key), url, failure, *hashes, _name(url, failure))
                for key, url, failure, *hashes in zip(*columns.values(), strict=True)
            )
            database.executemany("INSERT OR REPLACE INTO taken VALUES (?, ?, ?, ?, ?, ?, NULL)", entries)
        database.execute("CREATE INDEX unmatched ON taken (name) WHERE row IS NULL")
        match = (
            "UPDATE taken SET row = ? WHERE key = (SELECT min(key) FROM taken WHERE name = ? AND row IS NULL)"
        )
        with ProgressBar("Comparing", None, "rows") as bar:
            for row in rows:
                text, name = json.dumps(row), _name(row.location, row.problem and row.problem[0])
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
            yield Row(*json.loads(text)) if text else Row(url, problem=GONE)

    def mended(self) -> list[int]:
        """The positions that failed, and whose row or file has changed since."""
        query = "SELECT key, row, row_hash, sha256 FROM taken WHERE failure NOT NULL AND row NOT NULL"
        return [key for key, *then in self._database.execute(query) if self._has_changed(*then)]

    def refuse_losses(self, dataset: Path) -> None:
        """Shards never change, and what is stored must not pass for a source that no longer has it."""
        stored = self._database.execute("SELECT url, row, row_hash, sha256 FROM taken WHERE failure IS NULL")
        with ProgressBar("Checking", None, "images") as bar:
            for url, text, *hashes in stored:
                if not text or self._has_changed(text, *hashes):
                    raise VltkError(
                        f"{url[:200]!r} is stored in {dataset}, but has since "
                        f"{'changed, or its row has' if text else 'gone from the source'}, and --update can "
                        "only add: make a new dataset, without --update."
                    )
                bar.advance()

    def _has_changed(self, text: str, old_row_hash: str, sha256: str | None) -> bool:
        row = Row(*json.loads(text))
        if row_hash(row) != old_row_hash:
            return True
        try:
            return bool(
                self._read and sha256 and hashlib.sha256(self._read(row.location)).hexdigest() != sha256
            )
        except Unreadable:
            return True


def _name(location: str, failure: str | None) -> str:
    """A bad row is known only by its line number, which moves, so any stands for any other."""
    return "" if failure == "bad_row" else valid(location)
