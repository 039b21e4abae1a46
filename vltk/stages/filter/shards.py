"""The workers' parts of `filter`: hashing one shard's pictures, and writing what is kept of one."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.jobs.local import report_progress
from vltk.media.images import BadImage
from vltk.media.perceptual import COLOUR_BYTES, look_of
from vltk.stages.filter.notes import SCORE, Notes
from vltk.stages.filter.rules import CAPTIONS
from vltk.store.members import ShardWriter, open_tar, place_columns, read_range
from vltk.store.parquet import write_parquet
from vltk.store.paths import as_path
from vltk.store.shards import BORROWED, FILTERED, REPLACED, SUCCESS, Shard

OUTDATED = {"failure": REPLACED, "error_message": "a later shard has a newer row for it"}
HASHES = pa.schema({"key": pa.string(), "phash": pa.uint64(), "colours": pa.binary(COLOUR_BYTES)})
NAME_BYTES, HEADER_BYTES = 100, 512  # of a tar's header
LONGEST_EXTENSION = 20  # characters, which leave room for the key in any encoding

Row = dict[str, Any]


@dataclass(frozen=True)
class Hashing:
    source: Shard
    keys: pa.ChunkedArray
    target: Path


@dataclass(frozen=True)
class Writing:
    source: Shard
    target: Shard
    media: str  # the member that has it, as the index names it
    is_scored: bool


def hash_shard(job: Hashing) -> None:
    index = job.source.stored(["key", BORROWED, *place_columns("jpg")])
    rows = index.filter(pc.is_in(index["key"], job.keys)).to_pylist()
    for row, tar in _with_tars(job.source, rows):
        with suppress(BadImage):  # it can still be matched by its content
            row |= look_of(read_range(tar, row["jpg_offset"], row["jpg_size"]))._asdict()
        report_progress()
    write_parquet(pa.Table.from_pylist(rows, HASHES), job.target)


def write_shard(job: Writing) -> None:
    verdicts, dropped_captions = Notes(job.target.folder).read_verdicts(job.source)
    index = job.source.index()
    rows, placed = index.to_pylist(), _placed(index.column_names, job.media)
    for row in rows:
        verdict = verdicts.get(row["key"], OUTDATED)
        if row["status"] == SUCCESS and verdict["failure"]:
            row.update(verdict, status=FILTERED)
        elif row["status"] == SUCCESS and job.is_scored:
            row[SCORE] = verdict[SCORE]
    lost = [row["key"] for row in rows if row["status"] == FILTERED]
    lost += [key for key, verdict in verdicts.items() if verdict["failure"] is not None]
    tables = dict(_tables(job.source, pa.array(lost, pa.string()), dropped_captions))
    recaptioned = _captions_left(job.source, tables, dropped_captions)

    places = {column for name in placed for column in place_columns(name)}
    fields = [column for column in index.schema if column.name not in {*places, BORROWED}]
    fields += [pa.field(SCORE, pa.float32())] * (job.is_scored and SCORE not in index.column_names)
    job.target.delete()  # what an earlier try left of it must not pass for part of this one
    with job.target.writer(pa.schema(fields), placed, job.source) as writer:
        writer.tables = tables
        for row in rows:
            if row["status"] != SUCCESS:
                writer.add(row | dict.fromkeys([*places, BORROWED, "members"]))
        for row, tar in _with_tars(job.source, [row for row in rows if row["status"] == SUCCESS]):
            members = _members(row, tar, placed)
            if captions := recaptioned.get(row["key"]):
                row["caption"] = captions[0]
            _bring_text_up_to_date(members, row, captions, places)
            _add(writer, row | dict.fromkeys([*places, BORROWED]), members, job.media)
            report_progress()


def _with_tars(shard: Shard, rows: Iterable[Row]) -> Iterator[tuple[Row, BinaryIO]]:
    shard.require_loans()
    for borrowed, neighbours in groupby(rows, lambda row: row.get(BORROWED)):
        with open_tar(shard.tar_of(borrowed)) as tar:
            yield from ((row, tar) for row in neighbours)


def _placed(columns: list[str], media: str) -> list[str]:
    """The members whose places the index has, the picture or video first."""
    names = [name.removesuffix("_offset") for name in columns if name.endswith("_offset")]
    return list(dict.fromkeys([media, *(name for name in names if f"{name}_size" in columns), "txt", "json"]))


def _tables(shard: Shard, lost: pa.Array, dropped_captions: list[int]) -> Iterator[tuple[str, pa.Table]]:
    """An example goes with any one of its media."""
    for name in shard.table_names():
        table = shard.table(name)
        media, is_kept = table["media"].combine_chunks(), np.ones(len(table), bool)
        is_kept[pc.list_parent_indices(media).filter(pc.is_in(media.flatten(), lost)).to_numpy()] = False
        if name == CAPTIONS:
            is_kept[dropped_captions] = False
        if is_kept.any():
            yield name, table.filter(is_kept)


def _captions_left(shard: Shard, tables: dict[str, pa.Table], dropped: list[int]) -> dict[str, list[str]]:
    """For the samples that have lost some."""
    left = defaultdict(list)
    if dropped and CAPTIONS in tables:
        keys = pc.list_flatten(shard.table(CAPTIONS, ["media"])["media"].take(dropped))
        theirs = tables[CAPTIONS].filter(pc.is_in(pc.list_element(tables[CAPTIONS]["media"], 0), keys))
        for example in theirs.to_pylist():
            left[example["media"][0]].append(example["caption"])
    return left


def _members(row: Row, tar: BinaryIO, placed: list[str]) -> dict[str, bytes]:
    """By their own extensions, which the index's columns do not tell. The picture or video comes first."""
    members: dict[str, bytes] = {}
    for member in row.get("members") or ():
        extension, offset = member["extension"], member["offset"]
        # Only a loose file starts at 0, and its fellows lie beside it.
        beside = as_path(tar.name).with_suffix(f".{extension}") if members and not offset else None
        data = beside.read_bytes() if beside else read_range(tar, offset, member["size"])
        members.setdefault(extension[-LONGEST_EXTENSION:], data)
    for name in () if members else placed:
        offset, size = map(row.get, place_columns(name))
        if offset is not None and size is not None:
            file_name = read_range(tar, offset - HEADER_BYTES, NAME_BYTES).rstrip(b"\0").decode()
            members[file_name.partition(".")[2]] = read_range(tar, offset, size)
    return members


def _bring_text_up_to_date(
    members: dict[str, bytes], row: Row, captions: list[str] | None, places: set[str]
) -> None:
    """Other tools read these copies, so a dropped caption must not live on there."""
    if captions or (row.get("caption") and "txt" not in members):
        members["txt"] = row["caption"].encode()
    if "json" not in members:
        record = {name: value for name, value in row.items() if name not in {*places, BORROWED, "members"}}
        members["json"] = json.dumps(record).encode()
    if captions and isinstance(said := json.loads(members["json"].strip() or b"{}"), dict):
        members["json"] = json.dumps(said | {"caption": captions[0], "captions": captions}).encode()


def _add(writer: ShardWriter, row: Row, members: dict[str, bytes], media: str) -> None:
    """A foreign sample's extensions need not match the index's columns, so places are settled here."""
    row["members"] = []
    for extension, data in members.items():
        writer.add({"key": row["key"]}, {extension: data})
        offset, size = map(writer.rows.pop().get, place_columns(extension))
        columns = place_columns(extension if row["members"] else media)
        if row.get(columns[0]) is None:
            row.update(zip(columns, (offset, size), strict=True))
        row["members"].append({"extension": extension, "offset": offset, "size": size})
    writer.add(row)
