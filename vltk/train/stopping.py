"""Ending a run early, between two steps: on a signal, or at a time or step that the user names."""

import math
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vltk.errors import UsageError, VltkError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
UNIT_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Stopped(VltkError):
    """The run reached its --stop-after, and is saved."""

    exit_status = 130


@dataclass(frozen=True)
class Allowance:
    """What one invocation may spend of a run."""

    seconds: float = math.inf
    steps: float = math.inf

    @classmethod
    def parse(cls, text: str | None) -> "Allowance":
        if text is None:
            return cls()
        typed = str(text).strip().lower()
        if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", typed):  # as Slurm writes a time limit
            days, hours, minutes, seconds = map(int, clock.groups("0"))
            return cls(seconds=((24 * days + hours) * 60 + minutes) * 60 + seconds)
        if amount := re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", typed):
            if amount[2] in ("step", "steps"):
                return cls(steps=float(amount[1]))
            if amount[2] in UNIT_SECONDS:
                return cls(seconds=float(amount[1]) * UNIT_SECONDS[amount[2]])
        raise UsageError(f"--stop-after needs a unit, as in 90m, 11.5h, 11:30:00 or 500steps, not {text!r}.")


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that the step can end and be saved. A second Ctrl-C is obeyed.

    A second SIGTERM is not: a scheduler sends one to every process, and torchrun then passes on its own.
    """
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only that thread may handle signals
        yield stop
        return

    def request(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    previous = {number: signal.signal(number, request) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
