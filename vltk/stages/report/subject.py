"""What the reports of all kinds of artifact have in common."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.progress import say
from vltk.reports.page import Bar, Block, Facts, Note, Page, Section, Table
from vltk.reports.wording import flatten
from vltk.store.artifact import Artifact

Rows = tuple[Sequence[str], Iterable[Sequence[Any]]]  # a header, and what is under it
LONGEST_TABLE = 10
MOST_FACTS = 300


@dataclass
class Subject:
    """A subclass for each kind has `headlines`, `sections` and `rows`."""

    artifact: Artifact

    def headlines(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def sections(self) -> Mapping[str, Callable[[], Iterable[Block]]]:
        raise NotImplementedError

    def rows(self) -> Rows:
        """For --csv."""
        raise NotImplementedError

    def warnings(self) -> Iterator[str]:
        if not self.artifact.manifest.complete:
            yield f"This is incomplete: {self.artifact.how_to_finish}"

    def page(self) -> Page:
        headlines, notes = self.headlines(), [Note(text, is_warning=True) for text in self.warnings()]
        parts = {**self.sections(), "How it was made": self._making}
        sections = [Section(title, list(_as_far_as_possible(blocks))) for title, blocks in parts.items()]
        return Page(self.artifact.kind, self.artifact.path.name, headlines, sections, notes)

    def _making(self) -> Iterator[Block]:
        manifest = self.artifact.manifest
        inputs = [self.artifact.input_path(record).name for record in manifest.inputs]
        plain = {name: value for name, value in manifest.options.items() if not isinstance(value, Mapping)}
        yield facts({"made from": inputs or None, **plain, "vltk": manifest.vltk_version})
        nested = {name: value for name, value in manifest.options.items() if name not in plain}
        for name, values in (nested | {"details": manifest.details}).items():
            if values:
                yield facts(values, "Settings" if name == "preset" else name.capitalize())


def _as_far_as_possible(blocks: Callable[[], Iterable[Block]]) -> Iterator[Block]:
    """An input that has gone costs only the part of the page that needs it."""
    try:
        yield from blocks()
    except VltkError as error:
        say(f"report: a part of the page is missing. {error}")
        yield Note(str(error), is_warning=True)


def facts(values: Mapping[str, Any], title: str = "") -> Facts:
    return Facts(dict([pair for pair in flatten(values) if pair[1]][:MOST_FACTS]), title)


def counted(values: pa.ChunkedArray | pa.Array) -> Counter[Any]:
    names, counts = pc.value_counts(values.drop_null()).flatten()
    return Counter(dict(zip(names.to_pylist(), counts.to_pylist(), strict=True)))


def commonest(title: str, header: Sequence[str], values: pa.ChunkedArray | pa.Array) -> Table:
    found = pc.value_counts(values.drop_null())
    names, counts = found.take(pc.sort_indices(pc.negate(found.field("counts")))[:LONGEST_TABLE]).flatten()
    return bars(title, header, dict(zip(names.to_pylist(), counts.to_pylist(), strict=True)))


def bars(title: str, header: Sequence[str], counts: Mapping[Any, int]) -> Table:
    most = max(counts.values(), default=1)
    return Table(header, [[name, Bar(f"{count:,}", count / most)] for name, count in counts.items()], title)


def rows_of(tables: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for table in tables:
        for batch in table.to_batches(10_000):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
