"""Keeping as many requests under way as will keep the caller busy, and no more.

Each one beyond that costs a connection, perhaps a TLS handshake, and the memory of a body that only waits.
"""

import asyncio
import heapq
import itertools
from collections.abc import Callable

TICK_SECONDS = 0.01
SHORT_BACKLOG, LONG_BACKLOG = 4, 24  # bodies that wait for the caller
# Requests a tick. A cut shows only once the answers are due, so a quick one would go too far.
GROWTH, SHRINKAGE = 8, 0.2


class Throttle:
    """Requests under way and bodies waiting share one width, so requests start as fast as bodies are used."""

    def __init__(self, most: int, backlog: Callable[[], int]) -> None:
        self._most, self._backlog = most, backlog
        self._width: float = min(LONG_BACKLOG, most)
        self._active = 0
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._tickets = itertools.count()

    async def acquire(self, rank: int) -> None:
        """The lowest rank goes first. Only the end of the whole download may cancel this."""
        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._tickets), admitted))
        self._admit()
        await admitted

    def release(self) -> None:
        self._active -= 1
        self._admit()

    async def adjust_for_ever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._backlog() > LONG_BACKLOG:
                self._width = max(self._width - SHRINKAGE, 1)
            elif self._backlog() < SHORT_BACKLOG and self._waiting:
                self._width = min(self._width + GROWTH, self._most)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._active + self._backlog() < self._width:
            *_, admitted = heapq.heappop(self._waiting)
            if not admitted.cancelled():
                self._active += 1
                admitted.set_result(None)
