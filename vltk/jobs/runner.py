"""Where a stage's jobs run: on this machine's processes, or on a cluster."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from vltk.errors import UsageError, unknown
from vltk.jobs.local import Job, Result, run_jobs, share_jobs, worker_count

RUNNERS = ("local", "ray")

OnProgress = Callable[[int], None]


class Staff(NamedTuple):
    """The workers that some jobs want."""

    workers: int
    cores_each: int = 1
    has_gpu: bool = False  # each then sees one of its own, as cuda:0


class Runner(ABC):
    """Jobs call `report_progress`, and write into `folder`. An error or Ctrl-C ends every worker."""

    cores: int
    machines: int = 1

    @abstractmethod
    def each(
        self,
        function: Callable[[Job], object],
        jobs: Iterable[Job],
        staff: Staff,
        on_progress: OnProgress,
        folder: Path,
    ) -> None:
        """Call `function` on every job, which must be safe to do again."""

    @abstractmethod
    def share(
        self,
        function: Callable[[Iterator[Job]], None],
        jobs: Iterable[Job],
        staff: Staff,
        on_progress: OnProgress,
        folder: Path,
    ) -> None:
        """Each worker calls `function` once, and that draws jobs until there are no more."""

    @abstractmethod
    def on_gpu(self, function: Callable[[], Result]) -> Result:
        """Call it where there is a GPU, if there is one anywhere."""

    @abstractmethod
    def gpus(self, seen_here: int) -> int:
        """How many the workers have."""

    @abstractmethod
    def most_cores_each(self, has_gpu: bool) -> int:
        """What one worker may ask for, and leave no machine or GPU unused."""


class LocalRunner(Runner):
    def __init__(self, workers: int | None) -> None:
        self.cores = worker_count(workers)

    def each(
        self,
        function: Callable[[Job], object],
        jobs: Iterable[Job],
        staff: Staff,
        on_progress: OnProgress,
        folder: Path,
    ) -> None:
        list(run_jobs(function, jobs, staff.workers, on_progress, _gpu_settings(staff)))

    def share(
        self,
        function: Callable[[Iterator[Job]], None],
        jobs: Iterable[Job],
        staff: Staff,
        on_progress: OnProgress,
        folder: Path,
    ) -> None:
        share_jobs(function, jobs, staff.workers, on_progress, _gpu_settings(staff))

    def on_gpu(self, function: Callable[[], Result]) -> Result:
        return function()

    def gpus(self, seen_here: int) -> int:
        return seen_here

    def most_cores_each(self, has_gpu: bool) -> int:
        return self.cores


def _gpu_settings(staff: Staff) -> list[dict[str, str]]:
    """A scheduler may have given this process only some of the machine's GPUs."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = allowed.split(",") if allowed else map(str, range(staff.workers))
    return [{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names if staff.has_gpu]


@contextmanager
def open_runner(name: str, workers: int | None) -> Iterator[Runner]:
    if name not in RUNNERS:
        raise unknown("--runner", name, RUNNERS)
    if name == "local":
        yield LocalRunner(workers)
        return
    if not find_spec("ray"):
        raise UsageError("Ray is not installed: install vltk with its `ray` extra, or leave --runner out.")
    from vltk.jobs.cluster import RayRunner, connection  # it builds on this module, and imports Ray

    with connection():
        yield RayRunner(workers)
