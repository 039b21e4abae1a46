"""Taking turns at a host, among all the workers of a run.

Workers share one sparse file. A host's hash gives it a place there for the time until which it asked to be
left alone, and a byte to lock for each request allowed at once. The system frees a dead worker's locks.
"""

import asyncio
import fcntl
import math
import os
import struct
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from vltk.download.policy import REFUSED, Crew, Failed, Policy
from vltk.download.throttle import Throttle

PLACES = 1 << 24  # two hosts that share one are only treated more gently
TIME = struct.Struct("d")
POLL_SECONDS = 0.01
MOST_STRIKES = 18  # timeouts and 429s in a row, after which a host's other rows wait for a later run
REST_SECONDS = 60


class Hosts:
    def __init__(self, crew: Crew, policy: Policy, throttle: Throttle) -> None:
        self._file = os.open(crew.file, os.O_RDWR | os.O_CREAT, 0o600)
        self._policy, self._throttle = policy, throttle
        self._share = math.ceil(policy.per_host / crew.size)  # so that no worker starves the others
        self._queues = WeakValueDictionary[str, asyncio.Semaphore]()  # of the hosts that rows wait for
        self._strikes: dict[str, int] = {}
        self._resting: dict[str, tuple[float, Failed]] = {}
        self._narrowed: dict[str, tuple[float, int]] = {}  # until when, and to how many requests at once
        self._held: set[int] = set()  # a process is never refused its own locks

    def close(self) -> None:
        os.close(self._file)

    @asynccontextmanager
    async def turn(self, host: str, rank: int) -> AsyncIterator[None]:
        """Wait until `host` may be sent one more request."""
        async with self._queues.setdefault(host, asyncio.Semaphore(self._share)):
            lock = await self._wait(host, rank)
            try:
                yield
            except Failed as error:
                self._count_strike(host, error)
                raise
            else:
                self._strikes.pop(host, None)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, lock)
                self._held.remove(lock)
                self._throttle.release()

    def pause(self, host: str, seconds: float) -> None:
        if seconds > self._pause_left(host):
            os.pwrite(self._file, TIME.pack(time.time() + seconds), self._place(host) * TIME.size)

    async def _wait(self, host: str, rank: int) -> int:
        """The host is asked last, since it may be paused while the throttle is waited for."""
        while True:
            await self._throttle.acquire(rank)
            pause = self._pause_left(host)
            refusal = self._refusal(host, pause)
            if not refusal and pause <= 0 and (lock := self._lock(host)) is not None:
                return lock
            self._throttle.release()
            if refusal:
                raise refusal
            await asyncio.sleep(max(pause, POLL_SECONDS))

    def _refusal(self, host: str, pause: float) -> Failed | None:
        """Why the host's rows are left for a later run."""
        if host in self._resting and time.monotonic() < self._resting[host][0]:
            return self._resting[host][1].copy()
        if pause == math.inf:
            return Failed(REFUSED, f"not tried, since {host} has begun to answer 403 to everything")
        if pause > self._policy.timeout:
            return Failed("rate_limited", f"{host} asked to be left alone for another {pause:,.0f} s")
        return None

    def _count_strike(self, host: str, error: Failed) -> None:
        strikes = self._strikes.pop(host, 0) + 1
        if error.failure == "rate_limited":
            self._narrowed[host] = time.monotonic() + REST_SECONDS, max(self._width(host) - 1, 1)
        if error.failure in ("timeout", "rate_limited"):
            self._strikes[host] = strikes
            if strikes >= MOST_STRIKES:
                reason = Failed(error.failure, f"not tried, after {strikes} such failures in a row at {host}")
                self._resting[host] = time.monotonic() + REST_SECONDS, reason

    def _width(self, host: str) -> int:
        until, width = self._narrowed.get(host, (0, 0))
        return width if time.monotonic() < until else self._policy.per_host

    def _lock(self, host: str) -> int | None:
        first = self._place(host) * self._policy.per_host
        for lock in range(first, first + self._width(host)):
            if lock not in self._held:
                try:
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, lock)
                except (BlockingIOError, PermissionError):
                    continue
                self._held.add(lock)
                return lock
        return None

    def _pause_left(self, host: str) -> float:
        stored = os.pread(self._file, TIME.size, self._place(host) * TIME.size)
        return TIME.unpack(stored)[0] - time.time() if stored else 0.0

    def _place(self, host: str) -> int:
        return zlib.crc32(host.encode()) % PLACES
