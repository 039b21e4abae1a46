"""A worker's part: one foreign shard is read into a draft of its index, which later becomes a shard."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.jobs.local import report_progress
from vltk.media.images import BadImage, prepare_image
from vltk.media.recipe import Recipe
from vltk.sources import tars
from vltk.sources.cells import BadCell, as_text, as_texts
from vltk.sources.source import TRAIN
from vltk.sources.tables import TABLES
from vltk.sources.tar_samples import ID_FIELDS, as_type, first_of, own_split, read_said, split_of
from vltk.sources.times import as_seconds, as_span
from vltk.stages.fetch.holdout import Holdout
from vltk.stages.fetch.records import VIDEO_INDEX, valid
from vltk.store.files import sha256_of
from vltk.store.loans import Loan
from vltk.store.members import place_columns
from vltk.store.parquet import read_parquet, write_parquet
from vltk.store.paths import reference
from vltk.store.remote.service import StoreError
from vltk.store.shards import BORROWED, EXAMPLE_FIELDS, SUCCESS, Shard

MEDIA_MEMBER = {"image": "jpg", "video": "mp4"}
TEXTS = pa.list_(pa.string())
MEMBER = pa.struct({"extension": pa.string(), "offset": pa.int64(), "size": pa.int64()})
INDEX = [
    *((name, pa.string()) for name in ("key", "url", "caption", "status", "error_message")),
    *((name, pa.int32()) for name in ("width", "height", "original_width", "original_height")),
    *((name, pa.string()) for name in ("sha256", "source_id", "source_key", "split", "group", "failure")),
    (BORROWED, pa.string()),
    ("origins", TEXTS),
    ("members", pa.list_(MEMBER)),  # the picture or video first
]
TAKEN = {*dict(INDEX), "captions", "duration", "exif", "final_url", "row_hash"}
CUES = pa.list_(pa.struct(TABLES["subtitles"]))
TAKEN_BY = {"image": TAKEN, "video": {*TAKEN, *dict(VIDEO_INDEX), "subtitles"}}
ARROW_TYPES = {"bool": pa.bool_(), "float": pa.float64(), "str": pa.string()}
THUMBNAIL = Recipe(image_size=8)  # a decode proves a picture whole, and at this size costs least
SHA256 = re.compile(r"[0-9a-f]{64}")
DRAFTS, HASH_KEY = ".drafts", b"sha256"

Row = dict[str, Any]


@dataclass(frozen=True)
class Draft:
    foreign: Path
    stamp: str
    shard: Shard
    media: str
    field_types: Mapping[str, str]

    @property
    def path(self) -> Path:
        return self.shard.folder / DRAFTS / self.shard.index_path.name

    @property
    def schema(self) -> pa.Schema:
        columns = INDEX + VIDEO_INDEX * (self.media == "video")
        return pa.schema(columns + [(name, ARROW_TYPES[kind]) for name, kind in self.field_types.items()])

    def read(self, columns: list[str] | None = None) -> pa.Table:
        return read_parquet(self.path, columns)


def write_draft(draft: Draft) -> None:
    rows = [row | {"key": f"{draft.shard.number:05d}{at:07d}"} for at, row in enumerate(_rows(draft))]
    # Hashed now, while it is still in the page cache.
    metadata = {HASH_KEY: "" if draft.foreign.is_dir() else sha256_of(draft.foreign)}
    schema = draft.schema.append(pa.field("captions", TEXTS)).with_metadata(metadata)
    schema = schema.append(pa.field("subtitles", CUES)) if draft.media == "video" else schema
    write_parquet(pa.Table.from_pylist(rows, schema), draft.path)


def write_shard(draft: Draft, holdout: Holdout) -> None:
    member, table, examples = MEDIA_MEMBER[draft.media], draft.read(), []
    cues = []
    with draft.shard.writer(draft.schema, [member]) as writer:
        if sha256 := table.schema.metadata[HASH_KEY].decode():
            writer.loans = {_relative(draft.foreign, draft): Loan(draft.stamp, sha256)}
        for row in table.to_pylist():
            if row["status"] == SUCCESS:
                row["split"] = holdout.split(row["split"], row["group"] or row["sha256"])
                first = row["members"][0]
                row.update(zip(place_columns(member), (first["offset"], first["size"]), strict=True))
                examples += [
                    {
                        "id": f"{row['key']}-{at}",
                        "media": [row["key"]],
                        "split": row["split"],
                        "caption": text,
                    }
                    for at, text in enumerate(row["captions"])
                ]
                for at, cue in enumerate(row["subtitles"] if draft.media == "video" else ()):
                    cues.append(
                        cue | {"id": f"{row['key']}-{at}", "media": [row["key"]], "split": row["split"]}
                    )
            writer.add(row)
        if cues:
            writer.tables["subtitles"] = pa.Table.from_pylist(
                cues, pa.schema(EXAMPLE_FIELDS + TABLES["subtitles"])
            )
        if examples:
            schema = pa.schema([*EXAMPLE_FIELDS, ("caption", pa.string())])
            writer.tables["captions"] = pa.Table.from_pylist(examples, schema)


def _rows(draft: Draft) -> Iterator[Row]:
    members, damage = tars.list_members(draft.foreign)
    samples = tars.group_samples(members, draft.media, is_cut=bool(damage))
    split, borrowed = split_of(draft.foreign) or TRAIN, _relative(draft.foreign, draft)
    for sample in samples:
        row = _row(sample, draft, split, damage)
        if sample.media and row["status"] == SUCCESS:
            row[BORROWED] = (
                borrowed if sample.media.file == draft.foreign else _relative(sample.media.file, draft)
            )
        yield row
        report_progress()
    if damage and not any(sample.is_cut for sample in samples):
        yield {"source_id": valid(draft.foreign.name), "split": split} | _failed("truncated", damage)
    yield from _never_stored(draft, split, {sample.name for sample in samples})


def _relative(path: Path, draft: Draft) -> str:
    return reference(path, draft.shard.folder)


def _row(sample: tars.Sample, draft: Draft, split: str, damage: str | None) -> Row:
    try:
        (fields, captions), problem = read_said(sample), None
    except BadCell as error:
        (fields, captions), problem = ({}, []), _failed("bad_row", str(error))
    row = _described(sample.name, fields, captions, draft) | {
        "split": valid(own_split(sample, fields) or split)
    }
    if damage and sample.is_cut:
        return row | _failed("truncated", damage)
    if not sample.media:
        return row | _without_media(sample, fields, draft.media)
    if problem:
        return row | problem

    row |= (
        _measure_image(sample.media, fields)
        if draft.media == "image"
        else _measure_video(sample.media, row, fields)
    )
    row["members"] = [
        {"extension": valid(sample.extension(member)), "offset": member.offset, "size": member.size}
        for member in (sample.media, *sample.others)
    ]
    return row


def _described(name: str, fields: Mapping[str, Any], captions: list[str], draft: Draft) -> Row:
    url = as_text(fields.get("url"))  # a better id than img2dataset's key, which is a running number
    row = {field: as_type(fields.get(field), kind) for field, kind in draft.field_types.items()} | {
        "url": url or None,
        "caption": captions[0] if captions else None,
        "source_key": name,
        "source_id": as_text(first_of(fields, ID_FIELDS)) or (draft.media == "image" and url) or name,
    }
    return {column: valid(value) if isinstance(value, str) else value for column, value in row.items()} | {
        "captions": list(map(valid, captions)),
        "origins": list(map(valid, as_texts(fields.get("origins")))) or None,
    }


def _measure_image(member: tars.Member, fields: Mapping[str, Any]) -> Row:
    data = member.read()
    try:
        _, info = prepare_image(data, THUMBNAIL)
    except BadImage as error:
        return _failed(error.failure, str(error), "failed_to_resize")
    row: Row = {"status": SUCCESS, "width": info.original_width, "height": info.original_height}
    for side in ("width", "height"):
        said = fields.get(f"original_{side}")
        row[f"original_{side}"] = said if isinstance(said, int) and 0 < said < 2**31 else row[side]
    # img2dataset hashes what it downloaded, as fetch does, so both then hold out the same images.
    listed = as_text(fields.get("sha256")) if "original_width" in fields else ""
    return row | {"sha256": listed if SHA256.fullmatch(listed) else hashlib.sha256(data).hexdigest()}


def _measure_video(member: tars.Member, row: Row, fields: Mapping[str, Any]) -> Row:
    from vltk.media.containers import BadVideo, FileRange  # PyAV is slow to import
    from vltk.media.isolation import IsolatedVideo
    from vltk.media.videos import Video

    try:
        with IsolatedVideo(FileRange(member.file, member.offset, member.size)) as video:
            info = video.call(Video.check)
    except BadVideo as error:
        return _failed(error.failure, str(error))
    digest = hashlib.sha256()
    for block in member.blocks():
        digest.update(block)
    sizes = {
        "width": info.width,
        "height": info.height,
        "original_width": info.width,
        "original_height": info.height,
    }
    # The clips of one video share its URL, and are held out together.
    return sizes | {
        "status": SUCCESS,
        "duration": info.duration,
        "fps": info.rate,
        "has_sound": info.has_sound,
        **_timed(fields, info.duration),
        "sha256": digest.hexdigest(),
        "group": row["url"],
    }


def _timed(fields: Mapping[str, Any], duration: float) -> Row:
    """video2dataset records the span that it was asked for, but not the one that it cut."""
    from vltk.media.subtitles import Cue, within

    try:
        [(start, end)] = fields["clips"]
        span = as_span(start, end) or (0, duration)
        cues = [
            Cue(as_seconds(cue["start"]), as_seconds(cue["end"]), valid(" ".join(cue["lines"])))
            for cue in fields.get("clip_subtitles") or ()
        ]
    except (BadCell, LookupError, TypeError, ValueError):  # it is whole, or some other program's
        return {"start": 0, "end": duration, "subtitles": []}
    return {"span": list(span), "subtitles": [cue._asdict() for cue in within(cues, *span)]}


def _without_media(sample: tars.Sample, fields: Mapping[str, Any], media: str) -> Row:
    if as_text(fields.get("status")).startswith("failed"):
        return _failed_before(fields)
    found = ", ".join(sample.extension(member) for member in sample.others)
    return _failed("missing_file", f"it has no {media}, only {found}")


def _never_stored(draft: Draft, split: str, seen: set[str]) -> Iterator[Row]:
    """img2dataset lists the rows that it failed on beside each shard."""
    beside = draft.foreign.with_suffix(".parquet")
    try:
        listed = read_parquet(beside).filter(pc.starts_with(pc.field("status"), "failed"))
    except StoreError:
        raise
    except (VltkError, pa.ArrowException):  # there is none, or it is some other table
        return
    for fields in listed.to_pylist():
        if (name := as_text(fields.get("key"))) not in seen:
            row = _described(name, fields, as_texts(fields.get("caption")), draft)
            yield row | {"split": split} | _failed_before(fields)


def _failed_before(fields: Mapping[str, Any]) -> Row:
    status = valid(as_text(fields["status"]))
    return _failed(status, as_text(fields.get("error_message")) or status, status)


def _failed(failure: str, message: str, status: str = "failed_to_read") -> Row:
    return {"status": status, "failure": failure, "error_message": valid(message)}
