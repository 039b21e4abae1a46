"""One holder at a time, on a disk or on a store. A dead holder's lock clears itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from vltk.errors import VltkError
from vltk.store.paths import is_remote
from vltk.store.remote import claims
from vltk.store.remote.path import StorePath

LOCK = ".lock"  # in the folder that it guards


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._claim = claims.new_claim(str(path)) if is_remote(path) else ""

    def guard(self, folder: Path) -> Path:
        """`folder`, such that nothing is written through it once this lock has passed to someone else."""
        return cast(Path, replace(cast(StorePath, folder), claim=self._claim)) if self._claim else folder

    def is_held(self) -> bool:
        with suppress(Timeout), self._holding(0):
            return False
        return True

    def _holding(self, timeout: float) -> AbstractContextManager[object]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return claims.holding(self._claim, timeout < 0) if self._claim else FileLock(self._path, timeout)

    @contextmanager
    def held(self, wait: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._holding(-1 if wait else 1))
            except Timeout:
                raise VltkError(
                    f"Another process is writing {self._path.parent}: wait for it, or stop it."
                ) from None
            yield
