"""Streaming the rows of a list, whatever its format."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vltk.errors import UsageError, VltkError
from vltk.sources.cells import BadCell
from vltk.sources.columns import Record, Sample
from vltk.sources.delimited import SAMPLE_LINES, BadRecord, delimited_records
from vltk.sources.json_lists import json_records
from vltk.sources.source import Request, Row
from vltk.sources.text import LONGEST_DOCUMENT, TooLarge, whole

OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}
JSON_START = re.compile(r'[\s\ufeff]*(\{(?=\s*["}])|\[(?=\s*[\[\]{"]))')


def read_rows(path: Path, request: Request, *, urls: bool) -> Iterator[Row]:
    """A row for each record of a list whose images are `urls`, or else files."""
    with explaining(path, request):
        records = read_records(path, request)
        first = list(islice(records, SAMPLE_LINES))
        sample = [record for _, record in first if not isinstance(record, BadRecord)]
        if not sample:
            raise VltkError(f"{path} has no rows to fetch: check that it is the right file.")
        columns = Sample(sample, str(path)).columns(request, urls=urls)
        for number, record in chain(first, records):
            try:
                if isinstance(record, BadRecord):
                    raise BadCell(record.reason)
                if not (row := columns.row(record)).location:
                    raise BadCell(f"it names no {request.media or 'image'}")
            except BadCell as error:
                row = Row(f"{path.name}:{number}", problem=("bad_row", str(error)))
            yield row


def is_of_videos(path: Path, request: Request, *, urls: bool) -> bool:
    """As --media says, or else the list's first rows."""
    if request.media:
        return request.media == "video"
    with explaining(path, request):
        records = [record for _, record in islice(read_records(path, request), SAMPLE_LINES)]
    sample = Sample([record for record in records if not isinstance(record, BadRecord)], str(path))
    return sample.is_of_videos(request, urls=urls)


def read_text(path: Path, request: Request, most: int = LONGEST_DOCUMENT) -> str:
    with explaining(path, request), open_text(path, request) as text:
        return whole(text, most)


def read_json(path: Path, request: Request) -> Any:
    with explaining(path, request):
        return json.loads(read_text(path, request))


def read_records(
    path: Path, request: Request, names: Sequence[str] = ()
) -> Iterator[tuple[int, Record | BadRecord]]:
    """`names` are more of those by which a header is known."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        yield from enumerate(_parquet_records(path), 1)
        return
    if magic == b"PK\x03\x04":
        raise VltkError(f"{path} is a zip archive or a spreadsheet: unpack it, or save it as CSV.")
    with open_text(path, request) as text:
        start = text.read(4096)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    opening = None if suffixes & {".csv", ".tsv"} else JSON_START.match(start)
    if opening or (start.strip() and suffixes & {".json", ".jsonl"}):
        yield from json_records(partial(open_text, path, request), bool(opening and opening[1] == "["))
        return
    hints = [request.url_column, request.caption_column, request.id_column, request.group_by]
    hints += [request.start_column, request.end_column, *names]
    with open_text(path, request) as text:
        yield from delimited_records(text, [hint for hint in hints if hint and not hint.isdigit()])


def _parquet_records(path: Path) -> Iterator[Record]:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(4096, use_threads=False):
            columns = [_plain_values(column) for column in batch.columns]
            yield from (
                dict(zip(batch.schema.names, cells, strict=True)) for cells in zip(*columns, strict=True)
            )


def _plain_values(column: pa.Array) -> list[Any]:
    """Times become text, since Python's own types cannot hold pandas' nanoseconds."""
    if pa.types.is_duration(column.type):  # which would be a count of its unit
        return pc.divide(
            column.cast(pa.duration("ns")).cast(pa.int64()).cast("f8", safe=False), 1e9
        ).to_pylist()
    return (column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist()


def open_text(path: Path, request: Request) -> TextIO:
    opener = OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        return io.TextIOWrapper(opener(path), encoding=request.encoding or "utf-8-sig")
    except LookupError:
        raise UsageError(f"Unknown --encoding {request.encoding!r}: try cp1252, latin-1 or utf-16.") from None


@contextmanager
def explaining(path: Path, request: Request) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise VltkError(
            f"{path} is not {request.encoding or 'UTF-8'} text: if it is text at all, name its encoding "
            "with --encoding (cp1252 and utf-16 are common)."
        ) from None
    except TooLarge as error:
        raise VltkError(f"{path} is too large to read, since {error}.") from None
    except RecursionError:
        raise VltkError(f"{path} is nested too deeply to read: check that it is the right file.") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        raise VltkError(f"{path} is not valid JSON ({error.msg}, near {near!r}): repair it.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None):
            raise
        raise VltkError(f"{path} is damaged or cut short ({error}): get a whole copy.") from None
