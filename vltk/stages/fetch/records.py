"""What is kept of one row: its picture, its row of the index and its examples in the tables."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from vltk.download.policy import Body, Failed
from vltk.errors import UsageError, VltkError
from vltk.media.images import BadImage, prepare_jpeg
from vltk.media.recipe import WHOLE, Recipe
from vltk.sources.cells import HASH_BY_LENGTH
from vltk.sources.source import Boxes, Row
from vltk.store.shards import SUCCESS, Shard, place_columns

MEMBERS = ("jpg", "txt", "json")
INDEX = (
    [(name, pa.string()) for name in ("key", "url", "caption", "status", "error_message")]
    + [(name, pa.int32()) for name in ("width", "height", "original_width", "original_height")]
    + [(name, pa.string()) for name in ("sha256", "source_id", "split", "group", "failure")]
    + [(name, pa.string()) for name in ("final_url", "row_hash")]
)
TEXTS = pa.list_(pa.string())
TABLES = {
    "captions": [("caption", pa.string())],
    "qa": [("question", pa.string()), ("answers", TEXTS)],
    "boxes": [("boxes", pa.list_(pa.list_(pa.float32()))), ("labels", TEXTS), ("attributes", TEXTS)],
}
ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}

Outcome = dict[str, Any]  # what became of a row: columns of the index, and the rest of its `ImageInfo`


@dataclass(frozen=True)
class Recorder:
    recipe: Recipe
    other_hash: str | None = None  # besides SHA-256
    keep_mismatches: bool = False
    extra_types: Mapping[str, type] = field(default_factory=dict)

    @cached_property
    def schema(self) -> pa.Schema:
        columns = INDEX + [(self.other_hash, pa.string())] * bool(self.other_hash)
        columns += [("hash_matches", pa.bool_())] * self.keep_mismatches
        return pa.schema(columns + [(name, ARROW_TYPES[kind]) for name, kind in self.extra_types.items()])

    @cached_property
    def _names(self) -> list[str]:
        return self.schema.names

    def check_extra_names(self, names: Iterable[str]) -> None:
        taken = {*self._names, "captions", *(name for member in MEMBERS for name in place_columns(member))}
        for name in taken.intersection(names):
            raise UsageError(
                f"The index has its own {name!r}: rename that column of the list, or leave it out of "
                "--save-additional-columns."
            )

    def refuse_other_types(self, earlier: Shard) -> None:
        for column in earlier.index(list(self.extra_types)).schema:
            if (now := self.schema.field(column.name).type) != column.type:
                raise VltkError(
                    f"The column {column.name!r} holds {now} now, but {column.type} in {earlier.folder}: "
                    "make a new dataset, without --update."
                )

    def prepare(self, row: Row, received: Body | Failed) -> tuple[bytes | None, Outcome]:
        """The JPEG to store, if there is one."""
        if isinstance(received, Failed):
            return None, _failure("failed_to_download", received)
        listed = HASH_BY_LENGTH.get(len(row.hash))
        hashes = {
            name: hashlib.new(name, received.data).hexdigest()
            for name in {"sha256", self.other_hash, listed}
            if name
        }
        matches = hashes[listed] == row.hash if listed else None
        outcome = {**hashes, "hash_matches": matches, "final_url": received.final_url}
        if matches is False and not self.keep_mismatches:
            error = Failed("hash_mismatch", f"its {listed} is not the list's")
            return None, outcome | _failure("failed_to_download", error)
        try:
            jpeg, info = prepare_jpeg(received.data, self.recipe, row.blur)
        except BadImage as error:
            return None, outcome | _failure("failed_to_resize", error)
        return jpeg, outcome | {"status": SUCCESS, **asdict(info)}

    def record(self, key: str, row: Row, split: str, outcome: Outcome) -> dict[str, Any]:
        known = outcome | {
            "key": key,
            "url": valid(row.location),
            "caption": valid(row.captions[0]) if row.captions else None,
            "source_id": valid(row.source_id or row.location),
            "split": valid(split),
            "row_hash": row_hash(row),
            "group": valid(row.group) or None,
        }
        for name, kind in self.extra_types.items():
            value = (row.extra or {}).get(name)
            known[name] = value if value is None else valid(str(value)) if kind is str else kind(value)
        return {name: known.get(name) for name in self._names}


def row_hash(row: Row) -> str:
    """Of all that the source says about an image, by which an update notices a change."""
    said = {name: value for name, value in row._asdict().items() if value}
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()[:16]


def _failure(status: str, error: Failed | BadImage) -> Outcome:
    """img2dataset's status, and our own class."""
    return {"status": status, "failure": error.failure, "error_message": valid(str(error))}


def examples_of(row: Row, outcome: Outcome) -> dict[str, list[dict[str, Any]]]:
    return {
        "captions": [{"caption": valid(caption)} for caption in row.captions],
        "qa": [
            {"question": valid(text), "answers": list(map(valid, answers))} for text, answers in row.questions
        ],
        "boxes": [_stored_boxes(row.boxes, outcome)] if row.boxes else [],
    }


def _stored_boxes(given: Boxes, outcome: Outcome) -> dict[str, Any]:
    """Boxes follow their picture into a crop or a border. One that is cropped away goes, with its label."""
    boxes = dict(enumerate(_upright_boxes(given, outcome)))
    if outcome["window"] != WHOLE:
        left, top, right, bottom = outcome["window"]
        axes = [(left, right - left), (top, bottom - top)] * 2
        moved = {
            at: [min(max((x - start) / length, 0), 1) for x, (start, length) in zip(box, axes, strict=True)]
            for at, box in boxes.items()
        }
        boxes = {at: box for at, box in moved.items() if box[0] < box[2] and box[1] < box[3]}
    attributes = given["attributes"]
    return {
        "boxes": list(boxes.values()),
        "labels": [valid(given["labels"][at]) for at in boxes],
        "attributes": attributes and [attributes[at] for at in boxes],
    }


def _upright_boxes(boxes: Boxes, outcome: Outcome) -> list[list[float]]:
    """Boxes that were drawn on the picture as its file lies, and not as it is shown, are turned with it."""
    orientation, (width, height) = outcome["orientation"], boxes["drawn_on"]
    if orientation < 5 or (width - height) * (outcome["original_width"] - outcome["original_height"]) >= 0:
        return boxes["boxes"]
    turned = []
    for y0, x0, y1, x1 in boxes["boxes"]:
        if orientation in (6, 7):
            x0, x1 = 1 - x1, 1 - x0
        if orientation in (7, 8):
            y0, y1 = 1 - y1, 1 - y0
        turned.append([x0, y0, x1, y1])
    return turned


def valid(text: str) -> str:
    """JSON escapes and file names can hold lone surrogates, which Parquet cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
