"""Starting a team of ranks on this machine, as torchrun would."""

import multiprocessing.connection
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, TypeVar

import torch.distributed as dist

from vltk.errors import VltkError
from vltk.store.output import current_command
from vltk.train.ranks import LostRank, Team
from vltk.train.stopping import STOP_SIGNALS, stop_requests

Result = TypeVar("Result")


def run_on(devices: int, work: Callable[[Team, dist.Store | None], Result]) -> Result:
    """In this process, unless several devices are asked for and torchrun has not started the ranks."""
    team = Team.of_this_process()
    return launch(work, devices) if devices > 1 and team.size == 1 else work(team, None)


def launch(work: Callable[[Team, dist.Store], Result], ranks: int) -> Result:
    """Run `work` in that many processes, and return the leader's result. If one fails, all end."""
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as scratch, stop_requests() as stop:
        processes: dict[Any, Any] = {}  # by the pipe to each
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = work, Team(rank, ranks, rank, ranks), Path(scratch), theirs, current_command.get()
            processes[ours] = context.Process(target=_run_rank, args=arguments)
            _start_deaf(processes[ours])
            theirs.close()
        outcomes: dict[Any, Any] = {}
        told = False
        try:
            while len(outcomes) < ranks:
                if stop.is_set() and not told:
                    told = True
                    for pipe in processes.keys() - outcomes.keys():
                        with suppress(ConnectionError):  # its death is noticed below
                            pipe.send(None)
                for pipe in multiprocessing.connection.wait(list(processes.keys() - outcomes.keys()), 0.2):
                    outcomes[pipe] = _outcome(pipe, processes[pipe])
                # A rank that only lost another is not the cause.
                for outcome in outcomes.values():
                    if isinstance(outcome, BaseException) and not isinstance(outcome, _Bystander):
                        raise outcome
            if isinstance(result := outcomes[next(iter(processes))], BaseException):
                raise result
            return result
        finally:
            for process in processes.values():
                process.kill()
                process.join()


class _Bystander(LostRank):
    pass


def _start_deaf(process: Any) -> None:
    """It inherits the mask, so a Ctrl-C waits until it has imported torch and can report that."""
    resource_tracker.ensure_running()  # whose start would clear the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _outcome(pipe: Any, process: Any) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        return LostRank(f"its exit status was {process.exitcode}")


def _run_rank(
    work: Callable[[Team, dist.Store], Any], team: Team, scratch: Path, pipe: Connection, command: str | None
) -> None:
    def obey() -> None:
        try:
            while True:
                pipe.recv()
                signal.raise_signal(signal.SIGTERM)
        except (EOFError, ConnectionError):  # the launcher was killed
            os._exit(1)

    os.setpgid(0, 0)  # signals for the whole job reach a rank once, through the launcher
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    current_command.set(command)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        Thread(target=obey, daemon=True).start()
        outcome = work(team, dist.FileStore(str(scratch / "store"), team.size))
    except LostRank as error:
        outcome = _Bystander(*error.args)
    except (VltkError, OSError, KeyboardInterrupt) as error:
        outcome = error
    except Exception:  # noqa: BLE001 - a bug, which keeps its traceback
        traceback.print_exc()
        os._exit(1)  # an orderly exit could wait for a collective that will never end
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe.send(outcome)
