"""Seeing a fetch through: what is left to do, how it is shared among workers, and when to give up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import NamedTemporaryFile

from vltk.download.policy import Crew, Policy
from vltk.errors import VltkError
from vltk.jobs.local import run_jobs
from vltk.progress import ProgressBar, say
from vltk.sources.source import TRAIN, Listing, Row
from vltk.stages.fetch.holdout import VAL, Holdout
from vltk.stages.fetch.ledger import Ledger, stores_any
from vltk.stages.fetch.places import Places
from vltk.stages.fetch.plan import Plan, ordered_rows, pick_rows
from vltk.stages.fetch.records import Recorder
from vltk.stages.fetch.shards import Job, fetch_shards
from vltk.store.output import Output
from vltk.store.splits import validation_split

ROWS_WORTH_A_PROCESS = 50
MOST_URLS_IN_A_JOB = 50_000
FEW_ROWS = 100  # with more, chance holds something out
ROWS_TO_JUDGE_BY = 200

Tries = Mapping[int, Sequence[int]]  # positions, by shard number


@dataclass
class Run:
    out: Output
    listing: Listing
    splits: Mapping[str, str]
    recorder: Recorder
    policy: Policy
    is_grouped: bool
    places: Places | None  # where the source has changed since the first keys were given

    def __post_init__(self) -> None:
        self.plan = Plan.of(self.out)
        self.plan.was_updated = self.places is not None

    def complete(self, rows: int, is_whole_source: bool, workers: int) -> Path:
        self.plan.grow_to(rows, is_whole_source)
        ledger = self._ledger()
        is_first_run = not ledger.finished
        if ledger.is_hopeless and not self.out.manifest.revisions:
            ledger = self._start_afresh(ledger)
        while True:
            try:
                self._fetch(self._plan_tries(ledger), ledger, workers, may_give_up=is_first_run)
                break
            except VltkError as error:
                before, ledger = ledger, self._ledger()
                if not isinstance(error.__cause__, BrokenExecutor) or ledger.finished == before.finished:
                    raise
                say("A worker process died, so the unfinished shards are being tried again.")
        self._drop_fruitless_retries()

        ledger = self._ledger()
        if not ledger.stored:
            raise ledger.error(stopped_early=False)
        path = self.out.finish(ledger.counts(), shards=self.plan.shards)
        ledger.summarise()
        return path

    def _plan_tries(self, before: Ledger) -> list[Tries]:
        first_tries = {
            # A shard that was deleted is made again, without the rows that a second try has stored since.
            number: before.not_stored(positions)
            for number, positions in self.plan.first_tries().items()
            if number not in before.finished
        }
        again = before.failed_with(self.policy.worth_retrying, self.places.mended() if self.places else ())
        second_tries = self.plan.second_tries(again, before.finished)
        self.plan.save(self.out)
        return [first_tries, second_tries]

    def _rows(self) -> Iterator[Row]:
        rows = self.places.rows() if self.places else ordered_rows(self.listing, self.splits)
        return islice(rows, self.plan.rows)

    def _ledger(self) -> Ledger:
        return Ledger(map(self.out.shard, range(self.plan.shards)), self.plan.rows)

    def _start_afresh(self, before: Ledger) -> Ledger:
        """When nearly all failed, the fault was not in the rows, and the user may have mended it since."""
        for shard in before.finished.values():
            if not stores_any(shard):
                shard.delete()
        return self._ledger()

    def _fetch(self, rounds: list[Tries], before: Ledger, workers: int, may_give_up: bool) -> None:
        sizes = [len(positions) for tries in rounds for positions in tries.values()]
        rows = sum(sizes)
        holdout, must_hold_out = self._holdout(before)
        workers = max(min(workers, math.ceil(rows / ROWS_WORTH_A_PROCESS)), 1)
        if must_hold_out:
            workers = job_count = 1
        elif self.listing.read:
            job_count = len(sizes)
        else:  # every job ends by waiting for its slowest URL, so there are few
            job_count = workers * math.ceil(rows / workers / MOST_URLS_IN_A_JOB)
        shards = chain.from_iterable(pick_rows(self._rows(), tries) for tries in rounds)
        batches = iter(lambda: dict(islice(shards, math.ceil(len(sizes) / max(job_count, 1)))), {})

        # Failures arrive sooner than images, so a run is judged only once its first shards are whole.
        judged = may_give_up and rows >= ROWS_TO_JUDGE_BY
        awaited = [
            number for number, part in rounds[0].items() if judged and part and part[0] < ROWS_TO_JUDGE_BY
        ]

        def advance(count: int) -> None:
            bar.advance(count)
            while awaited and self.out.shard(awaited[-1]).is_finished():
                awaited.pop()
                if not awaited and (ledger := self._ledger()).is_hopeless:
                    raise ledger.error(stopped_early=True)

        with (
            NamedTemporaryFile(prefix="vltk-hosts-") as turns,
            ProgressBar("Fetching", rows, "images") as bar,
        ):
            crew = Crew(Path(turns.name), workers, before.served_before_refusal())
            settings = (self.listing.read, self.recorder, holdout, must_hold_out, self.policy, crew)
            for _ in run_jobs(
                fetch_shards, (Job(self.out.path, b, *settings) for b in batches), workers, advance
            ):
                advance(0)

    def _holdout(self, before: Ledger) -> tuple[Holdout, bool]:
        """How to hold images out, and whether one job must see them all to be sure of holding out any."""
        if validation_split(self.splits.values()) or TRAIN not in self.splits.values():
            # An update may have brought the validation split, and what was held out before must stay so.
            return Holdout(also=frozenset(before.identities(VAL) if self.places else ())), False
        images = max(min(self.plan.rows, self.listing.images(self.splits)), 1)
        held_before = before.identities(VAL)
        holdout = Holdout.for_rows(images, held_before)
        if held_before:
            return holdout, False
        holdout = replace(holdout, trained_on=frozenset(before.identities(TRAIN)))
        if self.is_grouped:
            # From the first block if it can be, so that a resumed run chooses the same whatever its limit.
            for block in self.plan.blocks:
                rows = () if holdout.also else islice(self._rows(), block.stop)
                holdout = holdout.with_one_of(
                    r.group for r in rows if r.group and r.split == TRAIN and not r.problem
                )
        return holdout, images <= FEW_ROWS and not holdout.also

    def _drop_fruitless_retries(self) -> None:
        """They must not make a revision, which later stages would take for new data."""
        published = max(self.out.manifest.revisions, default=self.plan.shards)
        added = [self.out.shard(number) for number in range(published, self.plan.shards)]
        if self.plan.blocks[-1].first_shard < published and not any(map(stores_any, added)):
            for shard in added:
                shard.delete()
            self.plan.shards = published
            self.plan.save(self.out)
