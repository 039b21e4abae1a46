"""Running jobs on spawned processes that never outlive their parent."""

import multiprocessing.connection
import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, islice
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.queues import Queue
from typing import Any, TypeVar

from vltk.errors import UsageError, VltkError

POLL_SECONDS = 0.2
MOST_WORKERS = 1024  # on one machine

Job = TypeVar("Job")
Result = TypeVar("Result")
Environments = Sequence[Mapping[str, str]]  # variables to set in the first worker, in the second, and so on

_on_progress: ContextVar[Callable[[int], None]] = ContextVar("on_progress")
_supply: "ContextVar[Queue[bytes]]" = ContextVar("supply")


def worker_count(requested: int | None = None, most: float = MOST_WORKERS) -> int:
    """`requested`, or else the number of cores that this process may use."""
    if requested is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if requested < 1:
        raise UsageError(f"There must be at least one worker, not {requested}.")
    if requested > most:
        raise UsageError(f"--workers must be at most {most:,}, not {requested:,}.")
    return requested


def report_progress(count: int = 1) -> None:
    """Called by a job, to move its stage's progress bar."""
    _on_progress.get()(count)


def report_progress_to(on_progress: Callable[[int], None]) -> None:
    """Called by a worker, before its first job."""
    _on_progress.set(on_progress)


def run_jobs(
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    on_progress: Callable[[int], None] = lambda count: None,
    environments: Environments = (),
) -> Iterator[Result]:
    """Yield `function(job)` for each job as it finishes. One worker means this process.

    Jobs are drawn only as they are needed. An error, or closing the iterator, ends every worker at once.
    """
    if workers <= 1:
        _on_progress.set(on_progress)
        yield from map(function, jobs)
        return

    waiting = iter(jobs)
    running: set[Future[Result]] = set()
    with _open_pool(workers, on_progress, environments) as (pool, watch):
        while running := running | {
            pool.submit(function, job) for job in islice(waiting, workers + 1 - len(running))
        }:
            finished, running = wait(running, POLL_SECONDS, FIRST_COMPLETED)
            watch()
            yield from (future.result() for future in finished)


def share_jobs(
    function: Callable[[Iterator[Job]], None],
    jobs: Iterable[Job],
    workers: int,
    on_progress: Callable[[int], None],
    environments: Environments = (),
) -> None:
    """As `run_jobs`, but each worker calls `function` once, and that draws jobs until there are no more.

    So a worker can begin a job while its last is still waiting for something. Each is given its first.
    """
    waiting = iter(jobs)
    if workers <= 1:
        _on_progress.set(on_progress)
        function(waiting)
        return

    supply: Queue[bytes] = multiprocessing.get_context("spawn").Queue(1)
    supply.cancel_join_thread()  # after an error, nobody will read what is in it
    with _open_pool(workers, on_progress, environments, supply) as (pool, watch):
        running = {pool.submit(_draw_jobs, function, job) for job in islice(waiting, workers)}

        def check(seconds: float) -> bool:
            """Whether every worker has finished."""
            finished, unfinished = wait(running, seconds, FIRST_EXCEPTION)
            watch()
            for future in finished:
                future.result()
            return not unfinished

        # Pickled here, since the queue's own thread would drop a job that cannot be. An empty one is the end.
        for parcel in chain(map(pickle.dumps, waiting), [b""] * len(running)):
            while not check(0):
                with suppress(queue.Full):
                    supply.put(parcel, timeout=POLL_SECONDS)
                    break
        while not check(POLL_SECONDS):
            pass


def _draw_jobs(function: Callable[[Iterator[Job]], None], first: Job) -> None:
    function(chain([first], map(pickle.loads, iter(_supply.get().get, b""))))


@contextmanager
def _open_pool(
    workers: int, on_progress: Callable[[int], None], environments: Environments, supply: Any = None
) -> Iterator[tuple[ProcessPoolExecutor, Callable[[], None]]]:
    """The pool, and a function to call often, which passes progress on and notices a dead worker."""
    context = _Spawner(environments)
    counter, reported = context.Value("q", 0), 0
    # Workers exit when this pipe closes, which also happens if this process is killed.
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (counter, lifeline, supply))

    def watch() -> None:
        nonlocal reported
        # The pool itself can miss the death of the worker that it started last, and then waits for ever.
        if multiprocessing.connection.wait([worker.sentinel for worker in context.started], 0):
            raise BrokenProcessPool
        count = counter.get_obj().value  # without the lock, which a killed worker may hold
        on_progress(count - reported)
        reported = count

    try:
        yield pool, watch
    except BrokenProcessPool as error:
        raise VltkError(
            "A worker process died: run the command again, with fewer --workers if memory ran out "
            "(a Python script must call vltk under `if __name__ == '__main__':`)."
        ) from error
    finally:
        held_end.close()
        pool.shutdown(cancel_futures=True)


class _Worker(SpawnProcess):
    """Its variables hold from its first import on: CUDA reads them once, whenever a library first asks."""

    environment: Mapping[str, str]

    def start(self) -> None:
        before = {name: os.environ[name] for name in self.environment if name in os.environ}
        os.environ.update(self.environment)
        try:
            super().start()
        finally:
            for name in self.environment.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


class _Spawner(SpawnContext):
    """Remembers the processes that a pool starts through it."""

    def __init__(self, environments: Environments) -> None:
        self.started: list[_Worker] = []
        self._environments = list(environments)

    def Process(self, *arguments: Any, **options: Any) -> SpawnProcess:  # type: ignore[override]
        self.started.append(_Worker(*arguments, **options))
        self.started[-1].environment = self._environments.pop(0) if self._environments else {}
        return self.started[-1]


def _start_worker(counter: Any, lifeline: Any, supply: Any) -> None:
    def add(count: int) -> None:
        with counter.get_lock():
            counter.value += count

    def exit_with_parent() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _on_progress.set(add)
    _supply.set(supply)
