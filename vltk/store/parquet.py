"""Parquet files, on a disk or a store."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from vltk.errors import VltkError
from vltk.store.files import atomic
from vltk.store.paths import is_remote


def write_parquet(table: pa.Table, path: Path) -> None:
    with atomic(path) as partial:
        pq.write_table(table, partial, compression="zstd")


def read_parquet(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(_readable(path)) as file:
            table = file.read(columns)
    except (pa.ArrowInvalid, OSError) as error:
        raise VltkError(f"{path} is missing or damaged: `vltk verify` lists what is wrong.") from error
    for name in columns or ():  # shards have only the optional columns that they use
        table = table if name in table.column_names else table.append_column(name, pa.nulls(len(table)))
    return table


def column_names(path: Path) -> list[str]:
    return pq.read_schema(_readable(path)).names


def _readable(path: Path) -> Path | pa.BufferReader:
    return pa.BufferReader(path.read_bytes()) if is_remote(path) else path


def concat(parts: Iterable[pa.Table]) -> pa.Table:
    """The shards' parts of an index or a table. A column that some lack is null there."""
    return pa.concat_tables(parts, promote_options="default")
