"""Running a model on several images at once, one core to each.

This is faster than sharing every operation between the cores, and an image's arithmetic is then the
same however many cores there are.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch

from vltk.allocator import reuse_freed_memory, use_huge_pages

Task = TypeVar("Task")
Result = TypeVar("Result")

# Maps come in as many sizes as images do. Reusing larger ones would fragment the heap by gigabytes.
LARGEST_REUSED_MAP_BYTES = 12 << 20


@contextmanager
def core_pool(cores: int) -> Iterator[ThreadPoolExecutor]:
    reuse_freed_memory(LARGEST_REUSED_MAP_BYTES)
    use_huge_pages()
    usual_threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=use_one_core)
    try:
        # Threads that silence warnings at overlapping times can leave them silenced; this undoes that.
        with warnings.catch_warnings():
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(usual_threads)


def use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call sets it up, and would undo what follows
    torch.set_num_threads(1)


def map_on_cores(function: Callable[[Task], Result], tasks: Iterable[Task], cores: int) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order. Tasks are drawn only as they are needed."""
    running: deque[Future[Result]] = deque()
    with core_pool(cores) as pool:
        for task in tasks:
            running.append(pool.submit(function, task))
            if len(running) > 2 * cores:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def consume_in_batches(
    consume: Callable[[list[Task]], None],
    sources: Iterable[Iterator[Task]],
    size: int,
    pool: ThreadPoolExecutor,
) -> Iterator[None]:
    """Draw from all the sources and consume what they give, both on the pool. It yields as tasks end.

    The pool works in order, and a source's next draw waits behind its last items, so few are ever held.
    """

    def draw(source: Iterator[Task]) -> list[Task]:
        return list(islice(source, size))

    drawing: dict[Future[Any], Iterator[Task]] = {}
    consuming: set[Future[Any]] = set()
    drawn: list[Task] = []
    ready = list(sources)
    while ready or drawing or consuming:
        drawing |= {pool.submit(draw, source): source for source in ready}
        ready = []
        for future in wait([*drawing, *consuming], return_when=FIRST_COMPLETED).done:
            items, source = future.result(), drawing.pop(future, None)
            consuming.discard(future)
            if source and items:
                drawn += items
                ready.append(source)
        while len(drawn) >= (size if ready or drawing else 1):
            consuming.add(pool.submit(consume, drawn[:size]))
            del drawn[:size]
        yield
