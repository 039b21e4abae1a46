"""Downloading many URLs on a thread of their own, while the caller works on those that have come."""

import asyncio
import queue
import resource
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import uvloop

from vltk.download.client import Client, open_client
from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.download.throttle import Throttle

WINDOW = 4096  # URLs under way or waiting for their host: enough to see past a slow one
OPEN_FILES = 10_240  # macOS starts at 256

Arrival = tuple[int, Body | Failed]


def download_all(urls: Sequence[str], policy: Policy, crew: Crew) -> Iterator[Arrival]:
    """Each URL's position, with its body or its failure, in the order in which they finish."""
    _allow_open_files()
    arrivals: queue.SimpleQueue[Arrival | BaseException] = queue.SimpleQueue()
    loop = uvloop.new_event_loop()
    throttle, stop = Throttle(policy.in_flight, arrivals.qsize), asyncio.Event()

    async def get(client: Client, position: int, window: asyncio.Semaphore) -> None:
        try:
            arrivals.put((position, await client.get(urls[position], position)))
        except Failed as error:
            arrivals.put((position, error.copy()))
        window.release()

    async def get_all() -> None:
        window = asyncio.Semaphore(WINDOW)
        try:
            async with open_client(policy, crew, throttle) as client, asyncio.TaskGroup() as tasks:
                tasks.create_task(throttle.adjust_for_ever())
                for position in range(len(urls)):
                    await window.acquire()
                    tasks.create_task(get(client, position, window))
        except ExceptionGroup as errors:
            arrivals.put(errors.exceptions[0])
        except Exception as error:  # noqa: BLE001 - raised again by the caller's thread
            arrivals.put(error)

    async def run_until_stopped() -> None:
        task = asyncio.create_task(get_all())
        await stop.wait()
        task.cancel()
        await asyncio.wait([task])

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(run_until_stopped())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        for _ in urls:
            arrival = arrivals.get()
            if isinstance(arrival, BaseException):
                raise arrival
            yield arrival
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(hard, OPEN_FILES), hard)
            )
