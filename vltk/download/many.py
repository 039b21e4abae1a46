"""Downloading many URLs on a thread of their own, while the caller works on those that have come."""

import asyncio
import queue
import resource
import threading
from collections import OrderedDict
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from itertools import islice

import uvloop

from vltk.download.client import Client, open_client
from vltk.download.hosts import Hosts
from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.download.throttle import Throttle

WINDOW = 4096  # URLs under way or waiting for their host: enough to see past a slow one
SPAN = 50_000  # how far past the oldest of them the newest may be: the caller keeps what lies between
BATCH = 64  # URLs handed to the other thread at once
URLS_A_CLIENT = 50_000  # then a new one starts, so that cached look-ups do not pile up or go stale
OPEN_FILES = 10_240  # macOS starts at 256

Arrival = tuple[int, Body | Failed]


def download_all(urls: Iterable[str], policy: Policy, crew: Crew) -> Generator[Arrival, None, None]:
    """Each URL's position, with its body or its failure, in the order in which they finish.

    URLs are drawn as they are needed, on the caller's thread.
    """
    _allow_open_files()
    orders: asyncio.Queue[tuple[int, str]] = asyncio.Queue()
    arrivals: queue.SimpleQueue[Arrival | BaseException] = queue.SimpleQueue()
    loop = uvloop.new_event_loop()
    throttle, stop = Throttle(policy.in_flight, arrivals.qsize), asyncio.Event()

    def order(batch: list[tuple[int, str]]) -> None:
        for entry in batch:
            orders.put_nowait(entry)

    async def get(client: Client, position: int, url: str) -> None:
        try:
            arrivals.put((position, await client.get(url, position)))
        except Failed as error:
            arrivals.put((position, error.copy()))

    async def take_a_shift(hosts: Hosts, shifts: asyncio.TaskGroup) -> None:
        async with open_client(policy, hosts, crew.served) as client, asyncio.TaskGroup() as tasks:
            for _ in range(URLS_A_CLIENT):
                position, url = await orders.get()
                tasks.create_task(get(client, position, url))
            shifts.create_task(take_a_shift(hosts, shifts))  # while this one waits for its slowest

    async def get_all() -> None:
        try:
            with closing(Hosts(crew, policy, throttle)) as hosts:
                async with asyncio.TaskGroup() as shifts:
                    shifts.create_task(take_a_shift(hosts, shifts))
                    await throttle.adjust_for_ever()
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
        waiting, drawn = enumerate(urls), 0
        under_way = OrderedDict[int, str]()
        while True:
            room = min(WINDOW - len(under_way), next(iter(under_way), drawn) + SPAN - drawn)
            if room >= BATCH and (batch := list(islice(waiting, room))):
                loop.call_soon_threadsafe(order, batch)
                under_way.update(batch)
                drawn += len(batch)
            if not under_way:
                return
            arrival = arrivals.get()
            while isinstance(arrival, BaseExceptionGroup):
                arrival = arrival.exceptions[0]
            if isinstance(arrival, BaseException):
                raise arrival
            del under_way[arrival[0]]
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
