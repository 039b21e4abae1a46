"""`fetch`: from a named dataset, a URL list or a folder to a dataset artifact."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import NamedTemporaryFile

from vltk.download.cache import obtain
from vltk.download.policy import PRIVATE_ADDRESS, TEMPORARY, Crew, Policy
from vltk.errors import UsageError, VltkError
from vltk.jobs.local import run_jobs, worker_count
from vltk.progress import ProgressBar, say
from vltk.sources import find_source
from vltk.sources.source import TRAIN, Listing, Request, Row, Source
from vltk.stages import fetch_report as report
from vltk.stages.budget import announce
from vltk.stages.fetch_holdout import Holdout
from vltk.stages.fetch_plan import Ledger, Plan, ordered_rows, pick_rows
from vltk.stages.fetch_shards import Job, fetch_shards
from vltk.store.artifact import PathLike
from vltk.store.output import Output
from vltk.store.shards import SUCCESS, Shard
from vltk.store.splits import resolve_splits, validation_split

ROWS_WORTH_A_PROCESS = 50
MOST_URLS_IN_A_JOB = 50_000
FEW_ROWS = 100  # with more, chance holds something out
# A first run stops when this many rows have been tried and less than this share of them was stored.
ROWS_TO_JUDGE_BY, LEAST_SHARE_STORED = 200, 0.02


def fetch(
    source: PathLike = "shapes",
    *,
    from_: PathLike | None = None,
    captions: PathLike | None = None,
    boxes: PathLike | None = None,
    split: str | None = None,
    limit: int | None = None,
    image_size: int = 512,
    seed: int | None = None,
    encoding: str | None = None,
    url_column: str | None = None,
    caption_column: str | None = None,
    id_column: str | None = None,
    group_by: str | None = None,
    allow_private: bool = False,
    timeout: float = Policy.timeout,
    per_host: int = Policy.per_host,
    output: PathLike | None = None,
    workers: int | None = None,
    dry_run: bool = False,
) -> Path:
    """Fetch `source` and return the dataset's folder. The options are those of `vltk fetch`.

    Calling it again finishes an interrupted run, follows a raised `limit` and retries temporary failures.
    """
    for name, value in {
        "limit": limit,
        "image-size": image_size,
        "timeout": timeout,
        "per-host": per_host,
    }.items():
        if value is not None and not value > 0:
            raise UsageError(f"--{name} must be more than 0, not {value}.")
    files = (None if path is None else Path(path).expanduser() for path in (from_, captions, boxes))
    request = Request(split, *files, seed, encoding, url_column, caption_column, id_column, group_by)
    found = find_source(source if isinstance(source, str) else str(Path(source).absolute()), request)
    limit = limit or found.default_limit
    out = _output(found, image_size, limit, output)
    policy = Policy(allow_private, timeout, per_host)
    return Run(found, request, limit, image_size, policy, out, worker_count(workers)).complete(dry_run)


def _output(source: Source, image_size: int, limit: int | None, folder: PathLike | None) -> Output:
    """The limit is no part of a dataset's identity, unless that dataset has already grown past it."""
    options = source.identity | {"image_size": image_size}
    out = Output("dataset", source.name, options, folder=folder)
    held = _plan(out).rows
    if limit is None or held <= limit:
        return out
    if folder is not None:
        raise UsageError(f"{out.path} already has {held:,} rows, more than {limit:,}: choose another -o.")
    say(f"{out.path} already has {held:,} rows, so the first {limit:,} get a folder of their own.")
    return Output("dataset", f"{source.name}-{limit}", options)


def _plan(out: Output) -> Plan:
    return Plan(**out.manifest.details.get("plan", {}))


@dataclass
class Run:
    source: Source
    request: Request
    limit: int | None
    image_size: int
    policy: Policy
    out: Output
    workers: int

    def complete(self, dry_run: bool) -> Path:
        plan = _plan(self.out)
        has_all_rows = plan.is_whole_source or plan.rows == self.limit
        if (
            has_all_rows
            and self.out.is_complete
            and not self._retryable & set(self.out.manifest.counts["failures"])
        ):
            say(f"Already fetched: {self.out.manifest.counts['images']:,} images.")
            return self.out.path if dry_run else self.out.reuse()

        # The estimate comes before any download, so a dataset that needs one is judged by its published size.
        if published := self.source.published_counts:
            rows = self._row_count(published, self._splits(published, names_splits=True))
            self._announce(rows, report.web_cost(self.image_size), self.source.download_bytes)
            if dry_run:
                return self.out.path
        listing = self.source.open(self.limit, obtain)
        splits = self._splits(listing.counts, listing.names_splits)
        rows = self._row_count(listing.counts, splits)
        if not rows:
            raise VltkError(f"{self.source.name} has no rows to fetch: check that it is the right source.")
        for note in listing.notes:
            say(note)
        if not published:
            trial = ordered_rows(listing, splits)
            size = self.image_size
            self._announce(
                rows, report.local_cost(trial, listing.read, size) if listing.read else report.web_cost(size)
            )
        if dry_run:
            return self.out.path
        with self.out.writing():
            return self._write(listing, splits, rows)

    @property
    def _retryable(self) -> set[str]:
        return {*TEMPORARY, "unreadable", *([PRIVATE_ADDRESS] if self.policy.allow_private else [])}

    def _splits(self, counts: Mapping[str, int], names_splits: bool) -> dict[str, str]:
        """The source's splits that are wanted, each with its name in the dataset."""
        wanted = self.request.split
        if wanted and not names_splits:
            if "+" in wanted:
                raise UsageError(f"{self.source.name} has no splits: give --split one name for all its rows.")
            return {TRAIN: wanted}
        return {name: name for name in (sorted(resolve_splits(wanted, counts)) if wanted else sorted(counts))}

    def _row_count(self, counts: Mapping[str, int], splits: Mapping[str, str]) -> int:
        available = sum(counts.get(split, 0) for split in splits)
        return min(available, self.limit or available)

    def _shards(self, plan: Plan) -> list[Shard]:
        return [self.out.shard(number) for number in range(plan.shards)]

    def _announce(self, rows: int, cost: report.Cost, download_bytes: int = 0) -> None:
        plan = _plan(self.out)
        done = sum(
            len(part) for number, part in plan.first_tries().items() if self.out.shard(number).is_finished()
        )
        failures = self.out.manifest.counts.get("failures", {})
        left = max(rows - done, 0) + sum(failures.get(name, 0) for name in self._retryable)
        announce(
            f"Fetching {left:,} images of {self.source.name}",
            self.out.path,
            disk_bytes=left * cost.disk_bytes + (0 if plan.rows else download_bytes),
            seconds=left * cost.seconds / self.workers,
            rows=left,
            rows_done=done,
        )

    def _write(self, listing: Listing, splits: Mapping[str, str], rows: int) -> Path:
        plan = _plan(self.out)
        plan.grow_to(rows)
        plan.is_whole_source = self.limit is None or rows < self.limit
        before = Ledger(self._shards(plan), plan.rows)
        first_tries: dict[int, Sequence[int]] = {
            # A shard that was deleted is made again, without the rows that a second try has stored since.
            number: [at for at in part if not before.is_stored(at)] if before.finished else part
            for number, part in plan.first_tries().items()
            if number not in before.finished
        }
        second_tries = plan.second_tries(before.failed_with(self._retryable), before.finished)
        self._save(plan)

        drafts = chain.from_iterable(
            pick_rows(ordered_rows(listing, splits), tries) for tries in (first_tries, second_tries)
        )
        sizes = [len(part) for part in (*first_tries.values(), *second_tries.values())]
        holdout, must_hold_out = self._holdout(listing, splits, plan, before)
        workers = 1 if must_hold_out else min(self.workers, math.ceil(sum(sizes) / ROWS_WORTH_A_PROCESS) or 1)
        if must_hold_out:
            shards_a_job = len(sizes)
        elif listing.read:
            shards_a_job = 1
        else:
            shards_a_job = math.ceil(
                len(sizes) / workers / (math.ceil(sum(sizes) / workers / MOST_URLS_IN_A_JOB) or 1)
            )

        judge = Judge(self._shards(plan), plan, is_first_run=not before.finished)
        with (
            NamedTemporaryFile(prefix="vltk-hosts-") as turns,
            ProgressBar("Fetching", sum(sizes), "images") as bar,
        ):

            def advance(count: int) -> None:
                bar.advance(count)
                judge.check()

            crew = Crew(Path(turns.name), workers)
            jobs = (
                Job(
                    self.out.path,
                    part,
                    listing.read,
                    self.image_size,
                    holdout,
                    must_hold_out,
                    self.policy,
                    crew,
                )
                for part in _batches(drafts, shards_a_job)
            )
            for _ in run_jobs(fetch_shards, jobs, workers, advance):
                judge.check()
        return self._finish(plan)

    def _holdout(
        self, listing: Listing, splits: Mapping[str, str], plan: Plan, before: Ledger
    ) -> tuple[Holdout, bool]:
        """How to hold images out, and whether one job must see them all to be sure of holding out any."""
        if validation_split(splits.values()) or TRAIN not in splits.values():
            return Holdout(), False
        holdout = Holdout.for_rows(plan.rows, before.held_out)
        if before.held_out or self.out.manifest.revisions:
            return holdout, False
        if self.request.group_by:
            rows = islice(ordered_rows(listing, splits), plan.rows)
            holdout = holdout.with_one_of(row.group for row in rows if row.group and row.split == TRAIN)
        return holdout, plan.rows <= FEW_ROWS and not holdout.also

    def _finish(self, plan: Plan) -> Path:
        # Second tries that gained nothing must not make a revision, which later stages would take for news.
        published = max(self.out.manifest.revisions, default=plan.shards)
        added = self._shards(plan)[published:]
        if plan.blocks[-1].first_shard < published and not any(map(_stores_any, added)):
            for shard in added:
                shard.index_path.unlink()
                shard.tar_path.unlink()
            plan.shards = published
            self._save(plan)
        ledger = Ledger(self._shards(plan), plan.rows)
        if not ledger.stored:
            raise report.too_many_failures(ledger, stopped_early=False)
        counts = report.counts(ledger, self._shards(plan))
        path = self.out.finish(counts, shards=plan.shards)
        report.summarise(counts, ledger)
        return path

    def _save(self, plan: Plan) -> None:
        self.out.manifest.details["plan"] = asdict(plan)
        self.out.save()


class Judge:
    """Stops a first run in which nearly all fails. It goes by whole shards, since failures arrive first."""

    def __init__(self, shards: list[Shard], plan: Plan, is_first_run: bool) -> None:
        self._shards, self._rows = shards, plan.rows
        first = [
            shards[number] for number, part in plan.first_tries().items() if part.start < ROWS_TO_JUDGE_BY
        ]
        self._awaited = first if is_first_run and plan.rows >= ROWS_TO_JUDGE_BY else []

    def check(self) -> None:
        while self._awaited and self._awaited[-1].is_finished():
            self._awaited.pop()
            if not self._awaited:
                ledger = Ledger(self._shards, self._rows)
                if ledger.stored < LEAST_SHARE_STORED * (ledger.stored + sum(ledger.failures.values())):
                    raise report.too_many_failures(ledger, stopped_early=True)


def _stores_any(shard: Shard) -> bool:
    return SUCCESS in shard.index(["status"])["status"].to_pylist()


def _batches(shards: Iterator[tuple[int, dict[int, Row]]], size: int) -> Iterator[dict[int, dict[int, Row]]]:
    while batch := dict(islice(shards, size)):
        yield batch
