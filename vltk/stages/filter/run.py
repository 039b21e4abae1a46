"""Seeing a filter through: measuring the samples, judging them, and copying those that pass."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from vltk.errors import VltkError
from vltk.jobs.runner import Runner, Staff
from vltk.progress import ProgressBar
from vltk.stages.adopt.drafts import MEDIA_MEMBER
from vltk.stages.budget import announce
from vltk.stages.filter.copies import Excluded, own_hashings
from vltk.stages.filter.judge import judge
from vltk.stages.filter.notes import Notes
from vltk.stages.filter.rules import Rules, Screen, Verdicts
from vltk.stages.filter.shards import FILTERED, Hashing, Writing, hash_shard, write_shard
from vltk.stages.tally import Tally
from vltk.store.artifact import Artifact
from vltk.store.members import place_columns
from vltk.store.output import Output
from vltk.store.parts import Part
from vltk.store.shards import Shard

if TYPE_CHECKING:
    from vltk.stages.filter.scores import Scorer

Job = TypeVar("Job")

SAMPLE_OVERHEAD_BYTES = 3500  # three headers, the text and the JSON
HASHES_A_SECOND, BYTES_A_SECOND = 1200, 150e6  # on one core, for estimates
SECONDS_WORTH_A_PROCESS = 0.7


@dataclass
class Run:
    """No sample is judged until all are measured, and a part never waits for one that may not have begun.

    So parts share the measuring, and the last of them copies; where nothing is measured, they share that.
    """

    out: Output
    source: Artifact
    rules: Rules
    excluded: list[Excluded]
    media: str
    looks: bool  # whether pictures are compared by their hashes
    is_scored: bool
    runner: Runner
    part: Part | None
    scorer: "Scorer | None" = None

    def __post_init__(self) -> None:
        screen = Screen(self.rules, self.source)
        self.verdicts = {shard: screen(shard) for shard in self.source.shards[self._judged :]}

    @property
    def _judged(self) -> int:
        return self.out.manifest.details.get("judged", 0)

    @property
    def _notes(self) -> Notes:
        return Notes(self.out.path)

    def _owns(self, shard: Shard) -> bool:
        return self.part is None or self.part.owns(shard.number)

    def _hashings(self) -> list[Hashing]:
        """Those that nobody has done."""
        if not (self.looks and self.verdicts):
            return []
        jobs = list(own_hashings(self.source, self.verdicts, self._notes))
        jobs += [job for other in self.excluded for job in other.hashings(self._notes)]
        return [job for job in jobs if not job.target.exists()]

    def _unscored(self) -> dict[Shard, Verdicts]:
        """Those that parts can share: an excluded image is not scored, and only judging finds those."""
        wanted = self.verdicts if self.scorer and not self.excluded else {}
        return {
            shard: each for shard, each in wanted.items() if not self._notes.path("scores", shard).exists()
        }

    def announce(self) -> None:
        images = sum(len(job.keys) for job in self._hashings() if self._owns(job.source))
        samples, size = self._most_to_write(self.out.waiting(self.source.shards))
        own = {shard: each for shard, each in self.verdicts.items() if self._owns(shard)}
        announce(
            f"filter: {samples:,} samples at most",
            self.out.path,
            disk_bytes=size * (self.rules.keep_share or 1),
            seconds=(images / HASHES_A_SECOND + size / BYTES_A_SECOND) / self.runner.cores
            + (self.scorer.seconds(own) if self.scorer else 0),
        )

    def complete(self) -> Path:
        out, shards = self.out, self.source.shards
        with out.writing(self.part):
            out.manifest.details["media"] = self.media
            self._forget_judged()
            is_measured = self.looks or self.is_scored
            if is_measured and not self._measure():
                return out.path
            self._forget_judged()
            if self.verdicts:
                judge(out, self.source, self.verdicts, self.rules, self.excluded, self.scorer)
            if is_measured:
                self._copy(out.waiting(shards))
            else:
                with out.side_by_side():
                    self._copy(out.waiting(list(filter(self._owns, shards))))
                if self.part and out.leaves_to_others(len(out.waiting(shards))):
                    return out.path

            tally = Tally(out.with_shards(len(shards)), FILTERED)
            if not tally.stored:
                raise VltkError(f"No sample passes the filter ({tally.commonest}): loosen that rule.")
            tally.summarise("Kept", "Dropped for")
            return out.finish(tally.counts, shards=len(shards))

    def _forget_judged(self) -> None:
        """Another part may have judged since this one looked."""
        self.verdicts = {shard: each for shard, each in self.verdicts.items() if shard.number >= self._judged}

    def _measure(self) -> bool:
        """Whether this run is to go on and judge."""
        self.out.save()
        with self.out.side_by_side():
            jobs = [job for job in self._hashings() if self._owns(job.source)]
            images = sum(len(job.keys) for job in jobs)
            self._run(hash_shard, jobs, ProgressBar("hashing", images, "images"), images / HASHES_A_SECOND)
            if self.scorer and self.part:
                own = {shard: each for shard, each in self._unscored().items() if self._owns(shard)}
                self.scorer.score(own, self._notes)
        return not (
            self.part
            and self.out.leaves_to_others(len({*(job.source for job in self._hashings()), *self._unscored()}))
        )

    def _copy(self, waiting: list[Shard]) -> None:
        member = MEDIA_MEMBER[self.media]
        jobs = [Writing(shard, self.out.shard(shard.number), member, self.is_scored) for shard in waiting]
        kept = sum(int(self._notes.were_kept(shard, shard.stored(["key"])["key"]).sum()) for shard in waiting)
        seconds = self._most_to_write(waiting)[1] / BYTES_A_SECOND
        self._run(write_shard, jobs, ProgressBar("filter", kept, "samples"), seconds)

    def _most_to_write(self, waiting: list[Shard]) -> tuple[int, int]:
        """The samples and bytes that the rules applied so far have left."""
        samples = size = 0
        for shard in waiting:
            sizes = self.source.stored_in(shard, place_columns(MEDIA_MEMBER[self.media])[1:])[0].to_numpy()
            sizes = sizes[self.verdicts[shard].is_kept] if shard in self.verdicts else sizes
            samples, size = samples + len(sizes), size + int(sizes.sum())
        return samples, size + samples * SAMPLE_OVERHEAD_BYTES

    def _run(self, function: Callable[[Job], Any], jobs: list[Job], bar: ProgressBar, seconds: float) -> None:
        if jobs:
            workers = max(min(self.runner.cores, len(jobs), int(seconds / SECONDS_WORTH_A_PROCESS)), 1)
            with bar:
                self.runner.each(function, jobs, Staff(workers), bar.advance, self.out.path)
