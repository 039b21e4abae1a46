"""A worker's part of `fetch`: from rows to finished shards."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import pyarrow as pa

from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.jobs.local import report_progress
from vltk.media.images import BadImage, prepare_jpeg
from vltk.sources.source import TRAIN, Boxes, Row, Unreadable
from vltk.stages.fetch.holdout import Holdout, draw
from vltk.store.shards import EXAMPLE_FIELDS, SUCCESS, Shard, read_range

MEMBERS = ("jpg", "txt", "json")
INDEX = pa.schema(
    [(name, pa.string()) for name in ("key", "url", "caption", "status", "error_message")]
    + [(name, pa.int32()) for name in ("width", "height", "original_width", "original_height")]
    + [(name, pa.string()) for name in ("sha256", "source_id", "split", "group", "failure", "final_url")]
)
INDEX_COLUMNS = INDEX.names
TEXTS = pa.list_(pa.string())
TABLES = {
    "captions": [("caption", pa.string())],
    "qa": [("question", pa.string()), ("answers", TEXTS)],
    "boxes": [("boxes", pa.list_(pa.list_(pa.float32()))), ("labels", TEXTS), ("attributes", TEXTS)],
}
SPOOL_IN_MEMORY = 8_000_000  # bytes a shard


@dataclass(frozen=True)
class Job:
    """Several shards download side by side, so that one slow URL holds up its own shard and nothing else."""

    folder: Path
    shards: dict[int, dict[int, Row]]  # by shard number, then by position
    read: Callable[[str], bytes] | None
    image_size: int
    holdout: Holdout
    must_hold_out: bool
    policy: Policy
    crew: Crew


def fetch_shards(job: Job) -> None:
    drafts = _drafts(job)
    with closing(drafts):
        if not job.must_hold_out:
            for draft in drafts:
                draft.write(job.holdout)
            return
        # The shard with the image that is held out goes first: a run that resumes then finds it there.
        whole = sorted(drafts, key=lambda draft: min(map(draw, draft.training_identities()), default=1))
        holdout = job.holdout.with_one_of(name for draft in whole for name in draft.training_identities())
        for draft in whole:
            draft.write(holdout)


def _drafts(job: Job) -> Generator["Draft", None, None]:
    """Each shard, as soon as its last row has come."""
    drafts = [Draft(Shard(job.folder, number), rows) for number, rows in job.shards.items()]
    yield from (draft for draft in drafts if draft.is_whole())
    places = [(draft, position) for draft in drafts for position in draft.rows]
    for at, received in _receive([draft.rows[position] for draft, position in places], job):
        draft, position = places[at]
        draft.add(position, received, job.image_size)
        if draft.is_whole():
            yield draft
        report_progress()


def _receive(rows: list[Row], job: Job) -> Iterator[tuple[int, Body | Failed]]:
    yield from ((at, Failed(*row.problem)) for at, row in enumerate(rows) if row.problem)
    sound = [at for at, row in enumerate(rows) if not row.problem]
    if job.read is None:
        from vltk.download.many import download_all  # aiohttp is slow to import

        for at, received in download_all([rows[at].location for at in sound], job.policy, job.crew):
            yield sound[at], received
        return
    for at in sound:
        try:
            yield at, Body(job.read(rows[at].location))
        except Unreadable as error:
            yield at, Failed("unreadable", str(error))


class Draft:
    """A shard whose rows arrive in any order. It is written in key order, so timing leaves no trace in it."""

    def __init__(self, shard: Shard, rows: dict[int, Row]) -> None:
        self.shard, self.rows = shard, rows
        self._outcomes: dict[int, dict[str, Any]] = {}
        self._places: dict[int, tuple[int, int]] = {}
        self._spool: Any = SpooledTemporaryFile(SPOOL_IN_MEMORY, dir=str(shard.folder))  # noqa: SIM115

    def is_whole(self) -> bool:
        return len(self._outcomes) == len(self.rows)

    def add(self, position: int, received: Body | Failed, image_size: int) -> None:
        if isinstance(received, Failed):
            self._outcomes[position] = _failure("failed_to_download", received)
            return
        try:
            jpeg, info = prepare_jpeg(received.data, image_size)
        except BadImage as error:
            outcome = _failure("failed_to_resize", error)
        else:
            outcome = {"status": SUCCESS, **asdict(info)}
            self._places[position] = self._spool.tell(), self._spool.write(jpeg)
        self._outcomes[position] = outcome | {
            "sha256": hashlib.sha256(received.data).hexdigest(),
            "final_url": received.final_url,
        }

    def training_identities(self) -> list[str]:
        return [self._identity(position) for position in self._places if self.rows[position].split == TRAIN]

    def write(self, holdout: Holdout) -> None:
        examples: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
        self.shard.delete()  # what an earlier try left of it must not pass for part of this one
        with self._spool, self.shard.writer(INDEX, MEMBERS) as writer:
            for position, row in self.rows.items():
                outcome, key = self._outcomes[position], f"{position:09d}"
                if position not in self._places:
                    writer.add(_record(key, row, outcome))
                    continue
                row = row._replace(split=holdout.split(row.split, self._identity(position)))
                record = _record(key, row, outcome)
                captions = list(map(_valid, row.captions))
                members = {
                    "jpg": read_range(self._spool, *self._places[position]),
                    "txt": (record["caption"] or "").encode(),
                    "json": json.dumps(record | {"captions": captions}).encode(),
                }
                writer.add(record, members)
                for name, columns in _examples(row, outcome).items():
                    examples[name] += [
                        {"id": f"{key}-{at}", "media": [key], "split": record["split"], **example}
                        for at, example in enumerate(columns)
                    ]
            for name, found in examples.items():
                if found:
                    writer.tables[name] = pa.Table.from_pylist(
                        found, pa.schema(EXAMPLE_FIELDS + TABLES[name])
                    )
        self._outcomes, self._places = {}, {}

    def _identity(self, position: int) -> str:
        return _valid(self.rows[position].group) or self._outcomes[position]["sha256"]


def _failure(status: str, error: Failed | BadImage) -> dict[str, Any]:
    """img2dataset's status, and our own class."""
    return {"status": status, "failure": error.failure, "error_message": _valid(str(error))}


def _record(key: str, row: Row, outcome: dict[str, Any]) -> dict[str, Any]:
    known = outcome | {
        "key": key,
        "url": _valid(row.location),
        "caption": _valid(row.captions[0]) if row.captions else None,
        "source_id": _valid(row.source_id or row.location),
        "split": row.split,
        "group": _valid(row.group) or None,
    }
    return {name: known.get(name) for name in INDEX_COLUMNS}


def _examples(row: Row, outcome: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    return {
        "captions": [{"caption": _valid(caption)} for caption in row.captions],
        "qa": [
            {"question": _valid(text), "answers": list(map(_valid, answers))}
            for text, answers in row.questions
        ],
        "boxes": [{**row.boxes, "boxes": _upright_boxes(row.boxes, outcome)}] if row.boxes else [],
    }


def _upright_boxes(boxes: Boxes, outcome: dict[str, Any]) -> list[list[float]]:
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


def _valid(text: str) -> str:
    """JSON escapes and file names can hold lone surrogates, which Parquet cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
