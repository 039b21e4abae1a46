"""A worker's part of `fetch`: from rows to finished shards."""

import json
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import pyarrow as pa

from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.jobs.local import report_progress
from vltk.sources.source import TRAIN, Row, Unreadable
from vltk.stages.fetch.holdout import Holdout, draw
from vltk.stages.fetch.records import MEMBERS, TABLES, Outcome, Recorder, examples_of, valid
from vltk.store.shards import EXAMPLE_FIELDS, Shard, read_range

SPOOL_IN_MEMORY = 8_000_000  # bytes a shard


@dataclass(frozen=True)
class Job:
    """Several shards download side by side, so that one slow URL holds up its own shard and nothing else."""

    folder: Path
    shards: dict[int, dict[int, Row]]  # by shard number, then by position
    read: Callable[[str], bytes] | None
    recorder: Recorder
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
    drafts = [Draft(Shard(job.folder, number), rows, job.recorder) for number, rows in job.shards.items()]
    yield from (draft for draft in drafts if draft.is_whole())
    places = [(draft, position) for draft in drafts for position in draft.rows]
    for at, received in _receive([draft.rows[position] for draft, position in places], job):
        draft, position = places[at]
        draft.add(position, received)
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

    def __init__(self, shard: Shard, rows: dict[int, Row], recorder: Recorder) -> None:
        self.shard, self.rows, self._recorder = shard, rows, recorder
        self._outcomes: dict[int, Outcome] = {}
        self._places: dict[int, tuple[int, int]] = {}
        self._spool: Any = SpooledTemporaryFile(SPOOL_IN_MEMORY, dir=str(shard.folder))  # noqa: SIM115

    def is_whole(self) -> bool:
        return len(self._outcomes) == len(self.rows)

    def add(self, position: int, received: Body | Failed) -> None:
        jpeg, self._outcomes[position] = self._recorder.prepare(self.rows[position], received)
        if jpeg:
            self._places[position] = self._spool.tell(), self._spool.write(jpeg)

    def training_identities(self) -> list[str]:
        return [self._identity(position) for position in self._places if self.rows[position].split == TRAIN]

    def write(self, holdout: Holdout) -> None:
        examples: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
        self.shard.delete()  # what an earlier try left of it must not pass for part of this one
        with self._spool, self.shard.writer(self._recorder.schema, MEMBERS) as writer:
            for position, row in self.rows.items():
                outcome, key = self._outcomes[position], f"{position:09d}"
                if position not in self._places:
                    writer.add(self._recorder.record(key, row, row.split, outcome))
                    continue
                split = holdout.split(row.split, self._identity(position))
                record = self._recorder.record(key, row, split, outcome)
                captions = list(map(valid, row.captions))
                members = {
                    "jpg": read_range(self._spool, *self._places[position]),
                    "txt": (record["caption"] or "").encode(),
                    "json": json.dumps(record | {"captions": captions}).encode(),
                }
                writer.add(record, members)
                for name, columns in examples_of(row, outcome).items():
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
        return valid(self.rows[position].group) or self._outcomes[position]["sha256"]
