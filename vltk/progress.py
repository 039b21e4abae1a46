"""Everything a stage tells the user. It all goes to stderr, because stdout carries the artifact's path."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

LOG_EVERY_SECONDS = 15


def _console(file: IO[str] | None = None) -> Console:
    # Captions and paths are text, never rich markup.
    return Console(file=file, stderr=True, markup=False, emoji=False, highlight=False)


_stderr = _console()


@contextmanager
def silence(wanted: bool) -> Iterator[None]:
    before, _stderr.quiet = _stderr.quiet, wanted
    try:
        yield
    finally:
        _stderr.quiet = before


def say(message: str) -> None:
    _stderr.print(message, soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, stdout: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = _console(sys.stdout if stdout else None)
    if not console.is_terminal:
        console.width = 1000  # a log or a pipe has no edge to wrap at
    console.quiet = _stderr.quiet
    console.print(table)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


class ProgressBar:
    """Count, rate and time left: a live bar on a terminal, and an occasional line in a log."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self.note = ""
        self._done_before = done
        self._started = self._logged = time.monotonic()
        text = [TextColumn(template, markup=False) for template in (title, "{task.description}")]
        self._live = Progress(
            text[0], BarColumn(20), text[1], console=_stderr, transient=True, redirect_stdout=False
        )
        self._task = self._live.add_task(self._status(), total=total, completed=done)

    def __enter__(self) -> Self:
        if _stderr.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if _stderr.is_terminal:
            self._live.stop()
        if exception[0] is None and self.done > self._done_before:
            say(f"{self.title}: {self._status(finished=True)}")

    def advance(self, count: int = 1) -> None:
        self.done += count
        if _stderr.is_terminal:
            self._live.update(self._task, total=self.total, completed=self.done, description=self._status())
        elif time.monotonic() - self._logged > LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            say(f"{self.title}: {self._status()}")

    def _status(self, finished: bool = False) -> str:
        elapsed = time.monotonic() - self._started
        rate = (self.done - self._done_before) / max(elapsed, 1e-9)
        parts = [f"{self.done:,}{f'/{self.total:,}' if self.total else ''} {self.unit}"]
        if rate:
            parts.append(f"{rate:,.{2 if rate < 1 else 1}f}/s")
        if finished:
            parts.append(f"in {format_seconds(elapsed)}")
        elif rate and self.total:
            parts.append(f"{format_seconds(max(self.total - self.done, 0) / rate)} left")
        return ", ".join([*parts, self.note] if self.note else parts)
