"""Running jobs on a Ray cluster. Only the driver holds the artifact, and hands each job to one worker."""

import logging
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vltk.errors import VltkError
from vltk.jobs.local import POLL_SECONDS, Job, Result, report_progress_to, worker_count
from vltk.jobs.runner import OnProgress, Runner, Staff
from vltk.progress import say
from vltk.store.manifest import MANIFEST

TRIES = 3  # of a job whose worker dies
PATIENCE_SECONDS = 30  # for a first worker to start, before saying why nothing happens; and for one to stop


@contextmanager
def connection() -> Iterator[None]:
    """To a cluster that is already running. A program's own connection is used, and left open."""
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise VltkError(
            f"No Ray cluster could be joined ({cause}): run this on one of its machines after `ray start`, "
            "with RAY_ADDRESS=HOST:PORT if there are several clusters."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


class Node(NamedTuple):
    id: str
    host: str
    cores: int
    gpus: int

    def room_for(self, staff: Staff) -> int:
        return min(self.cores // staff.cores_each, self.gpus if staff.has_gpu else self.cores)


def living_nodes() -> list[Node]:
    nodes = [
        Node(n["NodeID"], n["NodeManagerHostname"], *(int(n["Resources"].get(r, 0)) for r in ("CPU", "GPU")))
        for n in ray.nodes()
        if n["Alive"]
    ]
    return [node for node in nodes if node.cores]


class RayRunner(Runner):
    """It keeps to the nodes that were there at the start, among which a host's limit has been divided."""

    def __init__(self, workers: int | None) -> None:
        self._nodes = living_nodes()
        if not self._nodes:
            raise VltkError("The Ray cluster has no cores: add a machine with `ray start --address`.")
        offered = sum(node.cores for node in self._nodes)
        self.cores = offered if workers is None else min(worker_count(workers, math.inf), offered)
        self._nodes = sorted(self._nodes, key=lambda node: (-node.gpus, -node.cores))[: self.cores]
        self.machines = len(self._nodes)

    def each(
        self,
        function: Callable[[Job], object],
        jobs: Iterable[Job],
        staff: Staff,
        on_progress: OnProgress,
        folder: Path,
    ) -> None:
        Dispatch(partial(_call_on_each, function), iter(jobs), staff, folder, self._nodes, TRIES).run(
            on_progress
        )

    def share(
        self,
        function: Callable[[Iterator[Job]], None],
        jobs: Iterable[Job],
        staff: Staff,
        on_progress: OnProgress,
        folder: Path,
    ) -> None:
        # Which of its jobs a dead worker had finished is for the stage to find out.
        Dispatch(function, iter(jobs), staff, folder, self._nodes, tries=1).run(on_progress)

    def on_gpu(self, function: Callable[[], Result]) -> Result:
        if not self.gpus(0):
            return function()
        try:
            return ray.get(ray.remote(num_gpus=1, num_cpus=0)(_call).remote(function))
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            raise VltkError(f"A Ray worker died ({type(error).__name__}): run the command again.") from error

    def gpus(self, seen_here: int) -> int:
        return sum(node.gpus for node in self._nodes)

    def most_cores_each(self, has_gpu: bool) -> int:
        shares = (node.cores // (node.gpus if has_gpu else 1) for node in self._nodes if node.gpus >= has_gpu)
        return max(min(shares, default=1), 1)


def _call(function: Callable[[], Result]) -> Result:
    return function()


def _call_on_each(function: Callable[[Job], object], jobs: Iterator[Job]) -> None:
    for job in jobs:
        function(job)


class Worker:
    """An actor. One of its threads works, while the other answers the driver."""

    def __init__(self) -> None:
        self._parcels: queue.Queue[list[Any]] = queue.Queue()  # a job each, and none at the end
        self._is_hungry, self._counts = threading.Event(), deque[int]()

    def work(self, function: Callable[[Iterator[Any]], None], folder: Path, host: str, cwd: Path) -> None:
        if not (folder / MANIFEST).is_file():
            raise VltkError(f"{host} cannot see {folder}: choose a shared disk or a store with -o.")
        with suppress(OSError):  # only a source that was named by a relative path needs it
            os.chdir(cwd)
        report_progress_to(self._counts.append)
        function(chain.from_iterable(iter(self._draw, [])))

    def _draw(self) -> list[Any]:
        self._is_hungry.set()
        return self._parcels.get()

    def exchange(self, parcel: list[Any] | None) -> tuple[int, bool]:
        """Its progress since it was last asked, and whether it wants a job."""
        if parcel is not None:
            self._is_hungry.clear()
            self._parcels.put(parcel)
        is_hungry = self._is_hungry.wait(0 if parcel == [] else POLL_SECONDS)
        return sum(self._counts.popleft() for _ in range(len(self._counts))), is_hungry


@dataclass(eq=False)
class Hand:
    """What the driver knows of a worker."""

    actor: Any
    node: Node
    working: Any  # a reference, which is ready when the worker has finished or died
    answer: Any
    parcel: tuple[list[Any], int] = ([], 0)  # its last job, and how often that has been begun
    reported: int = 0  # of that job


@dataclass
class Dispatch:
    function: Callable[[Iterator[Any]], None]
    jobs: Iterator[Any]
    staff: Staff
    folder: Path
    nodes: list[Node]
    tries: int

    def __post_init__(self) -> None:
        self._hands: list[Hand] = []
        self._returned: list[tuple[list[Any], int]] = []
        self._spare_deaths = (self.tries - 1) * self.staff.workers  # of workers that held no job

    def run(self, on_progress: OnProgress) -> None:
        first = list(islice(self.jobs, self.staff.workers))
        self.jobs = chain(first, self.jobs)
        complain_at = time.monotonic() + PATIENCE_SECONDS
        try:
            for node in self._places()[: len(first)]:
                self._hire(node)
            while self._hands:
                by_answer = {hand.answer: hand for hand in self._hands}
                ray.wait(list(by_answer), timeout=POLL_SECONDS)
                ready, _ = ray.wait(list(by_answer), num_returns=len(by_answer), timeout=0)
                on_progress(
                    sum(self._hear(hand) for hand in map(by_answer.get, ready) if hand in self._hands)
                )
                if self._returned and not self._hands:  # the others had been told that there was no more
                    self._hire(self._places()[0])
                if ready:
                    complain_at = float("inf")
                elif time.monotonic() > complain_at:
                    complain_at = float("inf")
                    say("Waiting for Ray to start a worker: `ray status` shows what holds its cores.")
        finally:
            for hand in self._hands:
                ray.kill(hand.actor)
            # None may still be writing when the artifact is let go.
            if working := [hand.working for hand in self._hands]:
                ray.wait(working, num_returns=len(working), timeout=PATIENCE_SECONDS)

    def _places(self) -> list[Node]:
        """A node for each worker that fits, taking the nodes in turn."""
        rooms = ([node] * node.room_for(self.staff) for node in living_nodes() if node in self.nodes)
        if not (places := [node for row in zip_longest(*rooms) for node in row if node]):
            raise VltkError("The Ray cluster has lost its machines: restart them, and run the command again.")
        return places

    def _hire(self, node: Node) -> None:
        actor = (
            ray.remote(Worker)
            .options(
                num_cpus=self.staff.cores_each,
                num_gpus=int(self.staff.has_gpu),
                max_concurrency=2,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            )
            .remote()
        )
        working = actor.work.remote(self.function, self.folder, node.host, Path.cwd())
        self._hands.append(Hand(actor, node, working, actor.exchange.remote(None)))

    def _hear(self, hand: Hand) -> int:
        """Deal with a worker's answer, and return the progress in it."""
        try:
            count, is_hungry = ray.get(hand.answer)
            if ray.wait([hand.working], timeout=0)[0]:
                ray.get(hand.working)
                count += ray.get(hand.actor.exchange.remote([]))[0]
                self._release(hand)
                return count
        except RayTaskError as error:
            if isinstance(error.cause, VltkError | OSError | RuntimeError):  # which may have a sentence
                raise error.cause from error
            raise
        except RayError as error:
            self._replace(hand, error)
            return -hand.reported
        hand.reported += count
        if is_hungry:
            parcel, begun = self._returned.pop() if self._returned else (list(islice(self.jobs, 1)), 0)
            hand.parcel, hand.reported = (parcel, begun + 1), 0
        hand.answer = hand.actor.exchange.remote(hand.parcel[0] if is_hungry else None)
        if is_hungry and not hand.parcel[0]:  # those that a busy cluster never started are not waited for
            for idle in [other for other in self._hands if not other.parcel[1]]:
                self._release(idle)
        return count

    def _release(self, hand: Hand) -> None:
        ray.kill(hand.actor)
        self._hands.remove(hand)

    def _replace(self, hand: Hand, error: RayError) -> None:
        self._release(hand)
        parcel, begun = hand.parcel
        self._spare_deaths -= not parcel
        if begun >= self.tries or self._spare_deaths < 0:
            raise VltkError(
                f"A Ray worker on {hand.node.host} died ({type(error).__name__}): run the command again, "
                "with fewer --workers if memory ran out."
            ) from BrokenExecutor(error)
        say(f"A Ray worker on {hand.node.host} died, so its shard is being tried again.")
        if parcel:
            self._returned.append(hand.parcel)
        free = self._places()
        for other in self._hands:
            with suppress(ValueError):
                free.remove(other.node)
        if free:
            self._hire(free[0])
