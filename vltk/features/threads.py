"""Running a model on several images at once, one core to each.

This is faster than sharing every operation between the cores, and an image's arithmetic is then the
same however many cores there are.
"""

import ctypes
import platform
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def map_on_cores(function: Callable[[Task], Result], tasks: Iterable[Task], cores: int) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order. Tasks are drawn only as they are needed."""
    reuse_freed_memory()
    usual_threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
    running: deque[Future[Result]] = deque()
    try:
        # Threads that silence warnings at overlapping times can leave them silenced; this undoes that.
        with warnings.catch_warnings():
            for task in tasks:
                running.append(pool.submit(function, task))
                if len(running) > 2 * cores:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(usual_threads)


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large map to the system, which must then zero it page by page.

    Without this, the page faults of an early layer take several times as long as its arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for setting, megabytes in ((M_MMAP_THRESHOLD, 256), (M_TRIM_THRESHOLD, 512), (M_TOP_PAD, 64)):
            mallopt(setting, megabytes << 20)
