"""What a sharded artifact's rows came to: for its manifest, and for the user."""

from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.progress import say, show_table
from vltk.store.artifact import Artifact
from vltk.store.shards import SUCCESS


class Tally:
    """Of the rows that are not stored, only those with this `status` are counted, if one is given."""

    def __init__(self, artifact: Artifact, status: str | None = None) -> None:
        index = artifact.index(["status", "split", "failure"])
        is_stored = pc.field("status") == SUCCESS
        is_lost = pc.field("status") == status if status else ~is_stored
        self._artifact, self.stored = artifact, len(index.filter(is_stored))
        self.splits = _count(index.filter(is_stored)["split"])
        self.failures = _count(index.filter(is_lost)["failure"])
        self.rows = self.stored + sum(self.failures.values())
        self.tables = {name: len(artifact.table(name, ["split"])) for name in artifact.table_names()}

    @property
    def counts(self) -> dict[str, Any]:
        counts = {"splits": self.splits, "tables": self.tables, "failures": self.failures}
        return {"rows": self.rows, SUCCESS: self.stored} | {name: n for name, n in counts.items() if n}

    @property
    def commonest(self) -> str:
        return next(
            (f"{n:,} {name}, as in {self._example(name)}" for name, n in self.failures.items()), "no rows"
        )

    def summarise(self, verb: str, heading: str) -> None:
        splits, tables = (
            ", ".join(f"{k} {n:,}" for k, n in each.items()) for each in (self.splits, self.tables)
        )
        total = f"{verb} {self.stored:,} of {self.rows:,} samples"
        say(total + (f" ({splits})." if splits else ".") + (f" Tables: {tables}." if tables else ""))
        if self.failures:
            rows = [(name, f"{count:,}", self._example(name)) for name, count in self.failures.items()]
            show_table((heading, "Rows", "Example"), rows)

    def _example(self, failure: str) -> str:
        parts = (
            shard.index(["key", "failure", "source_id", "error_message"]) for shard in self._artifact.shards
        )
        found = (part.filter(pc.field("failure") == failure).slice(0, 1).to_pylist() for part in parts)
        [row] = next(filter(None, found))
        text = f"{(row['source_id'] or row['key'])[:100]}: {row['error_message'][:200]}"
        return "".join(sign if sign.isprintable() else " " for sign in text)  # no escape codes from strangers


def _count(values: pa.ChunkedArray) -> dict[str, int]:
    entries = pc.value_counts(values.cast(pa.string()).drop_null()).to_pylist()
    return dict(Counter({entry["values"]: entry["counts"] for entry in entries}).most_common())
