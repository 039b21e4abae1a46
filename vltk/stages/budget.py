"""What a stage expects to need, said before it starts."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from vltk.errors import VltkError
from vltk.progress import format_bytes, format_seconds, say
from vltk.store.paths import is_remote, store_of

USABLE_SHARE = 0.9  # of the free space: estimates are rough
# Rough working speeds in FLOP/s, for estimates alone. The CPU's is for one core.
FLOP_RATES = {
    "cpu": {"bf16": 400e9, "fp32": 150e9},
    "cuda": {"bf16": 30e12, "fp32": 10e12},
    "mps": {"bf16": 1.5e12, "fp32": 1.5e12},
}


@dataclass(frozen=True)
class Estimate:
    work: str
    output: Path
    disk_bytes: float
    seconds: float

    @property
    def stage(self) -> str:
        return self.work.partition(":")[0]


_listener: ContextVar[Callable[[Estimate], bool] | None] = ContextVar("listener", default=None)


@contextmanager
def overheard(listener: Callable[[Estimate], bool]) -> Iterator[None]:
    """For a stage that runs others. An estimate that `listener` accepts is neither printed nor checked.

    A stage writes nothing before it announces, so a listener that raises has stopped it in time.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(
    work: str, output: Path, *, disk_bytes: float, seconds: float, rows: int | None = None, rows_done: int = 0
) -> None:
    """Print the estimate for the work that is left, and refuse it if the disk cannot hold it.

    Where the disk use grows with `rows` source rows, after `rows_done`, a refusal names a --limit that fits.
    """
    if (listener := _listener.get()) and listener(Estimate(work, output, disk_bytes, seconds)):
        return
    need, duration = format_bytes(disk_bytes), format_seconds(max(seconds, 1))
    if is_remote(output):
        say(f"{work}: about {need} on {store_of(output)} and {duration}.")
        return
    nearest = next(folder for folder in (output, *output.parents) if folder.exists())
    free = shutil.disk_usage(nearest).free
    say(f"{work}: about {need} of disk ({format_bytes(free)} free) and {duration}.")
    if disk_bytes <= USABLE_SHARE * free:
        return
    cure = "free some space, or choose another disk with -o"
    if rows and (fitting := int(rows * USABLE_SHARE**2 * free / disk_bytes)):
        cure = f"fetch with --limit {rows_done + fitting}, {cure}"
    raise VltkError(f"This needs about {need} but only {format_bytes(free)} is free at {nearest}: {cure}.")


def flop_rate(device_type: str, precision: str, cores: int) -> float:
    return FLOP_RATES[device_type][precision] * (cores if device_type == "cpu" else 1)
