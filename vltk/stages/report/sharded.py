"""What the reports of datasets and of features share. Of a large artifact, they read only some shards."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.reports.page import Bar, Block, Note, Table, shortened
from vltk.stages.report.subject import LONGEST_TABLE, Rows, Subject, counted, rows_of
from vltk.store.artifact import Artifact
from vltk.store.parquet import concat
from vltk.store.shards import SUCCESS, Shard, finished, is_place

MOST_ROWS, MOST_SHARDS = 500_000, 256
# Only its host is shown, since the rest may hold a secret.
ADDRESS = r"\b[a-zA-Z][\w+.-]*://(?:[^/?#\s]*@)?(?P<host>[^/?#\s]+)\S*"
PATH = r"[^:?#@]+"  # and not an address that lacks its scheme


@dataclass(frozen=True)
class Unfinished(Artifact):
    """The shards that a stage has written so far, which are in no revision and may have gaps."""

    @cached_property
    def _written(self) -> list[Shard]:
        numbers = sorted(int(path.stem) for path in self.path.glob("*.parquet") if path.stem.isdecimal())
        return finished(Shard(self.path, number) for number in numbers)

    @property
    def shards(self) -> list[Shard]:
        return self._written


class Sharded(Subject):
    measured: Sequence[str]  # the columns of the index that its statistics need

    @cached_property
    def whole(self) -> Artifact:
        found = self.artifact
        return found if found.manifest.complete else Unfinished(found.path, found.manifest, found.revision)

    @cached_property
    def shards(self) -> list[Shard]:
        """Those that are read, in a fixed random order."""
        every, chosen, rows = self.whole.shards, [], 0
        for at in np.random.default_rng(0).permutation(len(every))[:MOST_SHARDS]:
            if rows < MOST_ROWS:
                chosen.append(every[at])
                rows += len(every[at].index(["status"]))
        return chosen

    @property
    def is_sampled(self) -> bool:
        return len(self.shards) < len(self.whole.shards)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.is_sampled:
            but = ", but for the totals at the top," * self.artifact.manifest.complete
            yield (
                f"The figures{but} come from {len(self.shards):,} of the {len(self.whole.shards):,} shards, "
                f"chosen at random, with {len(self.stored) + len(self.failed):,} rows."
            )

    def totals(self) -> tuple[int, int]:
        """The samples that it has, and the rows that it lost."""
        if self.is_sampled and self.artifact.manifest.complete:
            counts = self.artifact.manifest.counts
            return counts[SUCCESS], counts["rows"] - counts[SUCCESS]
        return len(self.stored), len(self.failed)

    @cached_property
    def stored(self) -> pa.Table:
        columns = ["key", *self.measured]
        return _joined([self.whole.stored_in(shard, columns) for shard in self.shards], columns)

    @cached_property
    def failed(self) -> pa.Table:
        """The last try at each row that was never stored."""
        columns, parts = ["key", "status", "failure", "url", "error_message"], []
        for shard in sorted(self.shards, key=lambda shard: -shard.number):
            parts.append(self.whole.index_in(shard, columns).filter(pc.field("status") != SUCCESS))
        tries = _joined(parts, columns).select(columns).cast(pa.schema(dict.fromkeys(columns, pa.string())))
        keys = tries["key"].unique()
        keys = keys.filter(pc.invert(pc.is_in(keys, self.stored["key"].cast(pa.string()))))
        return tries.take(pc.index_in(keys, tries["key"]))

    def failures(self) -> Iterator[Block]:
        if not (failed := self.failed):
            yield Note("No row has failed.")
            return
        causes, rows = pc.coalesce(failed["failure"], failed["status"]), []
        for cause, count in counted(causes).most_common(3 * LONGEST_TABLE):
            [example] = failed.slice(pc.index(causes, cause).as_py(), 1).to_pylist()
            share = Bar(f"{count:,}", count / len(failed))
            message = re.sub(ADDRESS, r"\g<host>", example["error_message"] or "")
            is_file = re.fullmatch(PATH, example["url"] or "")
            name = PurePath(example["url"]).name if is_file else example["key"]
            rows.append([cause, share, f"{name}: {shortened(message, 160)}"])
        yield Table(["cause", "rows", "example"], rows, "By cause")
        yield from self._failures_by_host(causes)

    def _failures_by_host(self, causes: pa.ChunkedArray) -> Iterator[Block]:
        if not (lost := counted(hosts := _hosts(self.failed["url"]))):
            return
        worst, kept = dict(lost.most_common(2 * LONGEST_TABLE)), dict.fromkeys(lost, 0)
        for shard in self.shards:
            for host, count in counted(_hosts(self.whole.stored_in(shard, ["url"])["url"])).items():
                if host in worst:
                    kept[host] += count
        rows = []
        for host, count in worst.items():
            [(cause, _)] = counted(causes.filter(pc.equal(hosts, host))).most_common(1)
            share = count / (count + kept[host])
            rows.append([host, count, Bar(f"{share:.0%}", share), cause])
        yield Table(["host", "failed", "share of its rows", "commonest cause"], rows, "By host")

    def some_samples(self, count: int) -> list[tuple[Shard, dict[str, Any]]]:
        """Whole rows of the index, from as many shards as may be."""
        random = np.random.default_rng(0)
        each: list[list[tuple[Shard, dict[str, Any]]]] = []
        for shard in self.shards:
            if len(each) < count and (stored := self.whole.stored_in(shard, shard.columns())):
                chosen = stored.take(random.permutation(len(stored))[:count])
                each.append([(shard, row) for row in chosen.to_pylist()])
        return [sample for turn in zip_longest(*each) for sample in turn if sample][:count]

    def rows(self) -> Rows:
        shards = self.whole.shards
        names = dict.fromkeys(name for shard in shards for name in shard.columns()) or {"key": None}
        header = [name for name in names if name != "row_hash" and not is_place(name, names)]
        return header, rows_of(self.whole.index_in(shard, header).select(header) for shard in shards)


def _joined(parts: Sequence[pa.Table], columns: Sequence[str]) -> pa.Table:
    return concat(parts or [pa.table(dict.fromkeys(columns, pa.nulls(0)))])


def _hosts(urls: pa.ChunkedArray) -> pa.ChunkedArray:
    """Null for a file's path."""
    return pc.utf8_lower(pc.struct_field(pc.extract_regex(urls.cast(pa.string()), ADDRESS), "host"))
