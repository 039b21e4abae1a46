"""Seeing a fetch through: what is left to do, how it is shared among workers, and when to give up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from vltk.download.policy import Crew
from vltk.errors import VltkError
from vltk.jobs.local import run_jobs
from vltk.progress import ProgressBar, say
from vltk.sources.source import TRAIN, Listing, Row
from vltk.stages.fetch.copies import LENDS, Copy, Lenders
from vltk.stages.fetch.engines import crew_file, is_downloaded, receiver
from vltk.stages.fetch.examples import shared_locations
from vltk.stages.fetch.holdout import VAL, Holdout, draw
from vltk.stages.fetch.ledger import Ledger, stores_any
from vltk.stages.fetch.options import Options
from vltk.stages.fetch.places import Change, Places
from vltk.stages.fetch.plan import Plan, ordered_rows, pick_rows
from vltk.stages.fetch.records import key_of
from vltk.stages.fetch.shards import Job, Order, fetch_shards
from vltk.store.output import Output
from vltk.store.shards import SUCCESS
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
    options: Options
    lenders: Lenders
    places: Places | None  # where the source has changed since the first keys were given

    def __post_init__(self) -> None:
        self.plan = Plan.of(self.out)
        self.plan.was_updated = self.places is not None

    def complete(self, rows: int, is_whole_source: bool, workers: int) -> Path:
        self.plan.grow_to(rows, is_whole_source)
        self._describe()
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
        counts = ledger.counts(self.out.with_shards(self.plan.shards))
        path = self.out.finish(counts, shards=self.plan.shards)
        ledger.summarise(counts, self.options.recorder.noun)
        return path

    def _describe(self) -> None:
        details = self.out.manifest.details
        if self.listing.media != "image":
            details["media"] = self.listing.media
        if shared := next((row for row in islice(self._rows(), FEW_ROWS) if row.origins), None):
            details[LENDS] = self.lenders.terms(shared)

    def _plan_tries(self, before: Ledger) -> list[Tries]:
        mended, changes = self.places.mended() if self.places else (), self._changes(before)
        wanted = {*before.failed_with(self.options.policy.worth_retrying, mended), *changes}
        first_tries = {}
        for number, positions in self.plan.first_tries().items():
            if number in before.finished:
                wanted.update(before.untried(positions))  # it left them to a shard that has been deleted
            else:  # it is made again without the rows that later shards have settled
                first_tries[number] = before.unsettled(positions)
                wanted.difference_update(first_tries[number])
        again = sorted(wanted)
        follows = [
            *(change.shard for change in changes.values()),
            *(before.replaced.get(at, -1) for at in again),
        ]
        second_tries = self.plan.second_tries(again, before.finished, after=max(follows, default=-1))
        self.plan.save(self.out)
        return [first_tries, second_tries]

    def _changes(self, before: Ledger) -> dict[int, Change]:
        """Those that this run has yet to make."""
        changes = self.places.changes if self.places else {}
        return {at: change for at, change in changes.items() if before.replaced.get(at, 0) <= change.shard}

    def _orders(self, rounds: list[Tries], before: Ledger) -> Iterator[Order]:
        changes = self._changes(before)
        for number, rows in chain.from_iterable(pick_rows(self._rows(), tries) for tries in rounds):
            order = Order(self.out.shard(number), rows)
            for position, row in rows.items():
                if position in changes:
                    self._order_replacement(order, position)
                if copy := self.lenders.find(row):
                    order.copies[position] = copy
                if row.examples:
                    order.keys.update(
                        (at, key_of(self._positions[at]))
                        for at in shared_locations(row)
                        if at in self._positions
                    )
            yield order

    def _order_replacement(self, order: Order, position: int) -> None:
        assert self.places
        (shard, earlier), row = self.places.earlier(position), order.rows[position]
        request, extension = self.options.request, self.options.recorder.extension
        # Its hash would choose afresh, and a retouched photo must not cross from one split to the other.
        is_retouched = self.places.changes[position].has_new_file and self._holds_out and not row.group
        order.replaces[position] = (
            earlier["split"]
            if is_retouched and row.split == TRAIN and earlier["split"] in (TRAIN, VAL)
            else None
        )
        shapes_the_file = request.blur_column or request.verify_hash
        if extension and is_downloaded(self.listing) and earlier["status"] == SUCCESS and not shapes_the_file:
            order.copies[position] = Copy(shard, earlier, extension)

    def _to_be_read(self, rounds: list[Tries], before: Ledger) -> Iterator[str]:
        for order in self._orders(rounds, before):
            yield from (
                row.location
                for at, row in order.rows.items()
                if not (row.problem or order.known_outcome(at, self.options.recorder))
            )

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {row.location: position for position, row in enumerate(self._rows())}

    @property
    def _holds_out(self) -> bool:
        return TRAIN in self.splits.values() and not validation_split(self.splits.values())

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
        elif not is_downloaded(self.listing):
            job_count = len(sizes)
        else:  # every job ends by waiting for its slowest URL, so there are few
            job_count = workers * math.ceil(rows / workers / MOST_URLS_IN_A_JOB)
        if self.listing.before_reading:
            self.listing.before_reading(self._to_be_read(rounds, before))
        orders = self._orders(rounds, before)
        batches = iter(lambda: list(islice(orders, math.ceil(len(sizes) / max(job_count, 1)))), [])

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

        options = self.options
        with crew_file(self.out.path) as turns, ProgressBar("Fetching", rows, options.recorder.noun) as bar:
            crew = Crew(turns, workers, before.served_before_refusal())
            receive = receiver(self.listing, options.engine, options.policy, crew)
            jobs = (Job(batch, receive, options.recorder, holdout, must_hold_out) for batch in batches)
            for _ in run_jobs(fetch_shards, jobs, workers, advance):
                advance(0)

    def _holdout(self, before: Ledger) -> tuple[Holdout, bool]:
        """How to hold images out, and whether one job must see them all to be sure of holding out any."""
        if not self._holds_out:
            # An update may have brought the validation split, and what was held out before must stay so.
            return Holdout(also=frozenset(before.identities(VAL) if self.places else ())), False
        images = max(min(self.plan.rows, self.listing.images(self.splits)), 1)
        held_before = set(before.identities(VAL))
        holdout = Holdout.for_rows(images, held_before)
        if held_before:  # a retouched photo may have stayed in training against its draw
            kept = before.identities(TRAIN) if before.replaced else ()
            return replace(
                holdout, trained_on=frozenset(name for name in kept if draw(name) < holdout.share)
            ), False
        holdout = replace(holdout, trained_on=frozenset(before.identities(TRAIN)))
        if self.options.request.group_by or any(row.group for row in islice(self._rows(), FEW_ROWS)):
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
        if self.plan.blocks[-1].first_shard < published and not any(
            stores_any(shard) or shard.replaces() for shard in added
        ):
            for shard in added:
                shard.delete()
            self.plan.shards = published
            self.plan.save(self.out)
