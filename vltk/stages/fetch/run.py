"""Seeing a fetch through: what is left to do, how it is shared among workers, and when to give up."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice, repeat
from pathlib import Path

from vltk.download.policy import Crew
from vltk.errors import VltkError
from vltk.jobs.runner import Runner, Staff
from vltk.progress import ProgressBar, say
from vltk.sources.source import TRAIN, UNORDERED_IDS, Listing, Row
from vltk.stages.fetch.copies import LENDS, Lenders
from vltk.stages.fetch.engines import crew_file, is_downloaded, receiver
from vltk.stages.fetch.holdout import VAL, Holdout, draw
from vltk.stages.fetch.ledger import Ledger, stores_any
from vltk.stages.fetch.options import Options
from vltk.stages.fetch.orders import Order, Orders
from vltk.stages.fetch.places import Change, Places
from vltk.stages.fetch.plan import Plan, ordered_rows
from vltk.stages.fetch.shards import Job, fetch_shards
from vltk.store.output import Output
from vltk.store.paths import is_remote
from vltk.store.scratch import scratch_folder
from vltk.store.splits import validation_split

FIRST_URLS = 5000  # more than a worker draws at once, so that none takes a slower starter's share
FEW_ROWS = 100  # with more, chance holds something out
ROWS_TO_JUDGE_BY = 200
SECONDS_BETWEEN_LOOKS = 1  # for a shard on a store, where each look is a round trip

Tries = Mapping[int, Sequence[int]]  # positions, by shard number


@dataclass
class Run:
    out: Output
    listing: Listing
    splits: Mapping[str, str]
    options: Options
    lenders: Lenders
    places: Places | None  # where the source has changed since the first keys were given
    runner: Runner

    def __post_init__(self) -> None:
        self.plan = Plan.of(self.out)
        self.plan.was_updated = self.places is not None

    def complete(self, rows: int, is_whole_source: bool, workers: int) -> Path:
        clips = self._all_rows() if self.listing.has_clips else None
        self.plan.grow_to(rows, is_whole_source, self.options.recorder.most_shard_rows, clips)
        self._describe()
        ledger = self._ledger()
        is_first_run = not any(map(self.out.owns, ledger.finished))
        if not self.out.manifest.revisions:
            ledger = self._start_afresh(ledger)
        if self.out.part:
            self.plan.save(self.out)
            self._persist(self._own_first_tries, ledger, workers, is_first_run, is_shared=True)
            self.plan, ledger = Plan.of(self.out), self._ledger()
            if self.out.leaves_to_others(len(self.plan.first_tries().keys() - ledger.finished.keys())):
                return self.out.path
        self._persist(self._plan_tries, ledger, workers, is_first_run)
        self._drop_fruitless_retries()

        ledger = self._ledger()
        if not ledger.stored:
            raise ledger.error(self.options.recorder.noun, stopped_early=False)
        counts = ledger.counts(self.out.with_shards(self.plan.shards))
        path = self.out.finish(counts, shards=self.plan.shards)
        ledger.summarise(counts, self.options.recorder.noun)
        return path

    def _persist(
        self,
        plan_tries: Callable[[Ledger], list[Tries]],
        ledger: Ledger,
        workers: int,
        may_give_up: bool,
        is_shared: bool = False,
    ) -> None:
        """A dead worker's shards are tried again, for as long as that brings more of them to an end."""
        while True:
            try:
                return self._fetch(plan_tries(ledger), ledger, workers, may_give_up, is_shared)
            except VltkError as error:
                before, ledger = ledger, self._ledger()
                gained = filter(self.out.owns, ledger.finished.keys() - before.finished.keys())
                if not isinstance(error.__cause__, BrokenExecutor) or not list(gained):
                    raise
                say("A worker process died, so the unfinished shards are being tried again.")

    def _own_first_tries(self, before: Ledger) -> list[Tries]:
        """All that are left, where one job must see every image to hold any out."""
        is_all = self._holdout(before)[1]
        return [
            {
                number: before.unsettled(positions)
                for number, positions in self.plan.first_tries().items()
                if number not in before.finished and (is_all or self.out.owns(number))
            }
        ]

    def _describe(self) -> None:
        details = self.out.manifest.details
        if self.listing.media != "image":
            details["media"] = self.listing.media
        if not self.listing.has_ordered_ids:
            details[UNORDERED_IDS] = True
        if self.lenders.source.collection:
            details[LENDS] = self.lenders.terms

    def _plan_tries(self, before: Ledger) -> list[Tries]:
        mended, changes = self.places.mended() if self.places else (), self._changes(before)
        classes = () if self.out.part else self.options.worth_retrying  # they may have failed a moment ago
        wanted = {*before.failed_with(classes, mended), *changes}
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
        second_tries = self.plan.second_tries(
            again, before.finished, max(follows, default=-1), self.options.recorder.most_shard_rows
        )
        self.plan.save(self.out)
        return [first_tries, second_tries]

    def _changes(self, before: Ledger) -> dict[int, Change]:
        """Those that this run has yet to make."""
        changes = self.places.changes if self.places else {}
        return {at: change for at, change in changes.items() if before.replaced.get(at, 0) <= change.shard}

    def _orders(self, rounds: list[Tries], before: Ledger) -> Iterator[Order]:
        request = self.options.request
        urls_decide_files = is_downloaded(self.listing) and not (
            request.blur_column or request.verify_hash or self.listing.media == "video"
        )
        orders = Orders(
            self.out.shard, self._rows, self.lenders, self.places, self._holds_out, urls_decide_files
        )
        return orders.of(rounds, self._changes(before))

    @property
    def _holds_out(self) -> bool:
        return TRAIN in self.splits.values() and not validation_split(self.splits.values())

    def _rows(self) -> Iterator[Row]:
        return islice(self._all_rows(), self.plan.rows)

    def _all_rows(self) -> Iterator[Row]:
        return self.places.rows() if self.places else ordered_rows(self.listing, self.splits)

    def _ledger(self) -> Ledger:
        return Ledger(map(self.out.shard, range(self.plan.shards)), self.plan.rows)

    def _start_afresh(self, before: Ledger) -> Ledger:
        """When nearly all failed, the fault was not in the rows, and the user may have mended it since."""
        is_all_tried = self.out.is_alone and self.plan.first_tries().keys() <= before.finished.keys()
        own = [shard for number, shard in before.finished.items() if is_all_tried or self.out.owns(number)]
        if not (before if len(own) == len(before.finished) else Ledger(own, self.plan.rows)).is_hopeless:
            return before
        for shard in own:
            if not stores_any(shard):
                shard.delete()
        return self._ledger()

    def _fetch(
        self, rounds: list[Tries], before: Ledger, workers: int, may_give_up: bool, is_shared: bool
    ) -> None:
        sizes = [len(positions) for tries in rounds for positions in tries.values()]
        rows, options = sum(sizes), self.options
        holdout, must_hold_out = self._holdout(before)
        workers = (
            1
            if must_hold_out
            else max(min(workers, math.ceil(rows / options.recorder.rows_worth_a_process)), 1)
        )
        first_shards = 1
        if is_downloaded(self.listing) and rows:
            first_shards = math.ceil(len(sizes) * min(1 / workers, FIRST_URLS / rows))
        if self.listing.before_reading:
            needs = (order.locations_to_read(options.recorder) for order in self._orders(rounds, before))
            self.listing.before_reading(chain.from_iterable(needs))
        orders = self._orders(rounds, before)
        sizes_of_batches = chain([first_shards] * workers, repeat(1))
        batches = iter(lambda: list(islice(orders, next(sizes_of_batches))), [])

        # Failures arrive sooner than images, so a run is judged only once its first shards are whole.
        judged = may_give_up and rows >= ROWS_TO_JUDGE_BY
        starts = zip(rounds[0], accumulate(sizes, initial=0), strict=False)
        awaited = [number for number, start in starts if judged and start < ROWS_TO_JUDGE_BY]

        next_look = 0.0

        def advance(count: int) -> None:
            nonlocal next_look
            bar.advance(count)
            if time.monotonic() < next_look:
                return
            next_look = time.monotonic() + is_remote(self.out.path) * SECONDS_BETWEEN_LOOKS
            while awaited and self.out.shard(awaited[-1]).is_finished():
                awaited.pop()
                if not awaited and (ledger := self._ledger()).is_hopeless:
                    raise ledger.error(options.recorder.noun, stopped_early=True)

        with (
            self.out.side_by_side() if is_shared and not must_hold_out else nullcontext(),
            scratch_folder(self.out.own_folder) as scratch,
            crew_file(self.out.own_folder) as turns,
            ProgressBar("Fetching", rows, options.recorder.noun) as bar,
        ):
            crew = Crew(turns, math.ceil(workers / self.runner.machines), before.served_before_refusal())
            policy = (
                replace(options.policy, spool=scratch) if self.listing.media == "video" else options.policy
            )
            receive = receiver(self.listing, options.engine, policy, crew, options.site_subtitles)
            job = Job(receive, options.recorder, holdout, must_hold_out, scratch, turns)
            self.runner.share(partial(fetch_shards, job), batches, Staff(workers), advance, self.out.path)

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
            drawn = frozenset(identity for identity in kept if draw(identity) < holdout.share)
            return replace(holdout, trained_on=drawn), False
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
        is_fruitful = any(stores_any(shard) or shard.replaces() for shard in added)
        if self.plan.blocks[-1].first_shard < published and not is_fruitful:
            for shard in added:
                shard.delete()
            self.plan.shards = published
            self.plan.save(self.out)
