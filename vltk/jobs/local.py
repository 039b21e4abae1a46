"""Running jobs on spawned processes that never outlive their parent."""

import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextvars import ContextVar
from itertools import islice
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, TypeVar

from vltk.errors import UsageError, VltkError

Job = TypeVar("Job")
Result = TypeVar("Result")

_on_progress: ContextVar[Callable[[int], None]] = ContextVar("on_progress")


def worker_count(requested: int | None = None) -> int:
    """`requested`, or else the number of cores that this process may use."""
    if requested is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if requested < 1:
        raise UsageError(f"There must be at least one worker, not {requested}.")
    return requested


def report_progress(count: int = 1) -> None:
    """Called by a job, to move its stage's progress bar."""
    _on_progress.get()(count)


def run_jobs(
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    on_progress: Callable[[int], None] = lambda count: None,
) -> Iterator[Result]:
    """Yield `function(job)` for each job as it finishes. One worker means this process.

    Jobs are drawn only as they are needed. An error, or closing the iterator, ends every worker at once.
    """
    if workers <= 1:
        _on_progress.set(on_progress)
        yield from map(function, jobs)
        return

    context = _Spawner()
    counter = context.Value("q", 0)
    # Workers exit when this pipe closes, which also happens if this process is killed.
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (counter, lifeline))
    waiting, reported = iter(jobs), 0
    running: set[Future[Result]] = set()
    try:
        while running := running | {
            pool.submit(function, job) for job in islice(waiting, workers + 1 - len(running))
        }:
            finished, running = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
            # The pool itself can miss the death of the worker that it started last, and then waits for ever.
            if multiprocessing.connection.wait([worker.sentinel for worker in context.started], 0):
                raise BrokenProcessPool
            count = counter.get_obj().value  # without the lock, which a killed worker may hold
            on_progress(count - reported)
            reported = count
            yield from (future.result() for future in finished)
    except BrokenProcessPool as error:
        raise VltkError(
            "A worker process died: run the command again, with fewer --workers if memory ran out "
            "(a Python script must call vltk under `if __name__ == '__main__':`)."
        ) from error
    finally:
        held_end.close()
        pool.shutdown(cancel_futures=True)


class _Spawner(SpawnContext):
    """Remembers the processes that a pool starts through it."""

    def __init__(self) -> None:
        self.started: list[SpawnProcess] = []

    def Process(self, *arguments: Any, **options: Any) -> SpawnProcess:  # type: ignore[override]
        self.started.append(SpawnProcess(*arguments, **options))
        return self.started[-1]


def _start_worker(counter: Any, lifeline: Any) -> None:
    def add(count: int) -> None:
        with counter.get_lock():
            counter.value += count

    def exit_with_parent() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _on_progress.set(add)
