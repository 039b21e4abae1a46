"""A worker's part of `fetch`: from rows to finished shards."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, count, groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import pyarrow as pa

from vltk.download.policy import Body, Failed
from vltk.jobs.local import report_progress
from vltk.sources.source import TRAIN
from vltk.stages.fetch.copies import Copy
from vltk.stages.fetch.engines import Receiver
from vltk.stages.fetch.examples import Tables
from vltk.stages.fetch.holdout import Holdout, draw
from vltk.stages.fetch.orders import Order
from vltk.stages.fetch.records import OPTIONAL, Outcome, Recorder, hash_of, key_of, valid
from vltk.store.members import Blocks, ShardWriter, read_range
from vltk.store.paths import reference
from vltk.store.shards import BORROWED, SUCCESS

SPOOL_IN_MEMORY = 8_000_000  # bytes a shard
BLOCK = 1 << 20


@dataclass(frozen=True)
class Job:
    """What holds for all the shards of a run."""

    receive: Receiver
    recorder: Recorder
    holdout: Holdout
    must_hold_out: bool
    scratch: Path
    crew_file: Path


def fetch_shards(job: Job, batches: Iterator[list[Order]]) -> None:
    for folder in (job.scratch, job.crew_file.parent):  # another machine needs its own
        folder.mkdir(0o700, parents=True, exist_ok=True)
    job.crew_file.touch(0o600)
    orders = chain.from_iterable(batches)
    if not job.must_hold_out:
        _fill(job, orders, lambda draft: draft.write(job.holdout))
        return
    whole: list[Draft] = []
    _fill(job, orders, whole.append)
    # The shard with the image that is held out goes first: a run that resumes then finds it there.
    whole.sort(key=lambda draft: min(map(draw, draft.training_identities()), default=1))
    holdout = job.holdout.with_one_of(name for draft in whole for name in draft.training_identities())
    for draft in whole:
        draft.write(holdout)


def _fill(job: Job, orders: Iterable[Order], on_whole: Callable[["Draft"], None]) -> None:
    """Several shards download side by side, so that one slow URL holds up its own shard and nothing else."""
    wanted: dict[int, tuple[Draft, list[int]]] = {}
    numbers = count()

    def locations() -> Iterator[str]:
        for order in orders:
            draft = Draft(order, job.recorder, job.scratch)
            missing = [position for position in order.rows if not draft.settle(position)]
            if not missing:
                on_whole(draft)
            for location, positions in groupby(missing, draft.location_of):  # the clips of a video
                wanted[next(numbers)] = draft, list(positions)
                yield location

    with closing(job.receive(locations())) as arrivals:
        for at, received in arrivals:
            draft, positions = wanted.pop(at)
            draft.add(positions, received)
            if draft.is_whole():
                on_whole(draft)


class Draft:
    """A shard whose rows arrive in any order. It is written in key order, so timing leaves no trace in it."""

    def __init__(self, order: Order, recorder: Recorder, scratch: Path) -> None:
        self.rows, self._order, self._recorder, self._scratch = order.rows, order, recorder, scratch
        self._outcomes: dict[int, Outcome] = {}
        self._files: dict[int, tuple[int, int] | Copy] = {}  # a pair is an offset and size in the spool
        self._spool: Any = SpooledTemporaryFile(SPOOL_IN_MEMORY, dir=str(scratch))  # noqa: SIM115

    def is_whole(self) -> bool:
        return len(self._outcomes) == len(self.rows)

    def location_of(self, position: int) -> str:
        return self.rows[position].location

    def settle(self, position: int) -> bool:
        """Deal with a row for which nothing need be fetched, if it is one."""
        if problem := self.rows[position].problem:
            self.add([position], Failed(*problem))
        elif outcome := self._order.known_outcome(position, self._recorder):
            self._files[position], self._outcomes[position] = self._order.copies[position], outcome
            report_progress()
        return position in self._outcomes

    def add(self, positions: list[int], received: Body | Failed) -> None:
        """The rows that share one file."""
        rows, copy = [self.rows[at] for at in positions], self._order.copies.get(positions[0])
        if copy and isinstance(received, Body) and hash_of(received, "sha256") == copy.row["sha256"]:
            for position, row in zip(positions, rows, strict=True):
                outcome = (
                    self._recorder.outcome_from(row, copy.row) or self._recorder.prepare(row, received)[1]
                )
                self._files[position], self._outcomes[position] = copy, outcome
                report_progress()
            return
        prepared = self._recorder.prepare_all(rows, received, self._scratch)
        for position, (file, outcome) in zip(positions, prepared, strict=True):
            self._outcomes[position], start = outcome, self._spool.tell()
            if isinstance(file, Path):
                with file.open("rb") as opened:
                    shutil.copyfileobj(opened, self._spool, BLOCK)
            elif file:
                self._spool.write(file)
            if file:
                self._files[position] = start, self._spool.tell() - start
            report_progress()

    def training_identities(self) -> list[str]:
        return [
            self._identity(position)
            for position, outcome in self._outcomes.items()
            if outcome["status"] == SUCCESS and self.rows[position].split == TRAIN
        ]

    def write(self, holdout: Holdout) -> None:
        shard, recorder = self._order.shard, self._recorder
        tables = Tables(recorder, self._order.keys)
        uses = {
            "origins": any(row.origins for row in self.rows.values()),
            BORROWED: any(isinstance(file, Copy) and file.is_borrowed for file in self._files.values()),
        }
        schema = pa.schema([*recorder.schema, *((name, OPTIONAL[name]) for name in uses if uses[name])])
        shard.delete()  # what an earlier try left of it must not pass for part of this one
        with self._spool, shard.writer(schema, recorder.members) as writer:
            for position, row in self.rows.items():
                outcome, key = self._outcomes[position], key_of(position)
                if outcome["status"] != SUCCESS:
                    writer.add(recorder.record(key, row, row.split, outcome))
                    continue
                split = self._order.replaces.get(position) or holdout.split(
                    row.split, self._identity(position)
                )
                self._store(writer, recorder.record(key, row, split, outcome), position)
                tables.add(key, row, split, outcome)
            writer.tables = tables.parts()
            writer.replaces = list(map(key_of, self._order.replaces))
            writer.recipe = json.dumps(recorder.identity(), sort_keys=True) if uses["origins"] else ""
        self._outcomes, self._files = {}, {}

    def _store(self, writer: ShardWriter, record: dict[str, Any], position: int) -> None:
        row, file = self.rows[position], self._files.get(position)
        extension = self._outcomes[position].get("extension", self._recorder.extension)
        if not (file and extension):
            writer.add(record)
        elif isinstance(file, Copy) and file.is_borrowed:
            tar = reference(file.tar, self._order.shard.folder)
            writer.add(record | {BORROWED: tar} | file.place)
        else:
            members: dict[str, bytes | Blocks] = {
                extension: file.read() if isinstance(file, Copy) else self._spooled(*file),
                "txt": (record["caption"] or "").encode(),
                "json": json.dumps(record | {"captions": list(map(valid, row.captions))}).encode(),
            }
            writer.add(record, members)

    def _spooled(self, offset: int, size: int) -> Blocks:
        starts = range(0, size, BLOCK)
        return Blocks(size, (read_range(self._spool, offset + at, min(BLOCK, size - at)) for at in starts))

    def _identity(self, position: int) -> str:
        return valid(self.rows[position].group) or self._outcomes[position]["sha256"]
