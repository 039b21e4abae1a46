"""One writer at a time, on a store that has no locks.

A writer puts a claim under a name of its own, and then lists the claims. Of two that do so at once, at least
one sees the other, and withdraws. The holder renews its claim. One that has gone silent is marked as ousted,
and since every write first looks for that mark, a writer that was only asleep stops when it wakes.
"""

import random
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock, Timeout

from vltk.store.remote import service
from vltk.store.remote.path import OUSTED
from vltk.store.remote.service import Entry, StoreError

RENEW_SECONDS = 3
LEASE_SECONDS = 60
ALIVE = "alive.lock"  # in a claim's local folder. The system frees it when its process dies


def new_claim(lock: str) -> str:
    return f"{lock}.claims/{socket.gethostname()}-{uuid.uuid4().hex}"


def local_folder(claim: str) -> Path:
    """Where its writer keeps files before they are uploaded."""
    return Path(gettempdir(), f"vltk-{claim.rpartition('/')[2]}")


@contextmanager
def holding(claim: str, wait: bool) -> Iterator[None]:
    """Raises filelock's `Timeout` if a living writer has the lock, unless told to `wait` for it."""
    folder, released = local_folder(claim), threading.Event()

    def renew() -> None:
        for beat in count(1):
            if released.wait(RENEW_SECONDS):
                return
            with suppress(StoreError, OSError):
                service.write(claim, str(beat).encode())

    folder.mkdir(0o700, exist_ok=True)
    with FileLock(folder / ALIVE):
        renewer = threading.Thread(target=renew, daemon=True)
        try:
            _acquire(claim, wait)
            renewer.start()
            yield
        finally:
            released.set()
            if renewer.is_alive():
                renewer.join()
            with suppress(StoreError):  # the folder then stays, to show that the claim is dead
                service.remove(claim)
                shutil.rmtree(folder, ignore_errors=True)


def _acquire(claim: str, wait: bool) -> None:
    watched: dict[str, tuple[str, float]] = {}  # each rival's version, and since when it has had it
    for attempt in count():
        service.write(claim, b"0")
        claims = service.listing(claim.rpartition("/")[0])
        if claim not in claims:
            raise StoreError(f"{claim} was written, but its store does not list it: choose another store.")
        before, watched = watched, {}
        for rival, entry in _rivals(claim, claims):
            version, since = before.get(rival, (entry.version, time.monotonic()))
            has_renewed = version != entry.version
            since = time.monotonic() if has_renewed else since
            # Each difference is between times of one clock.
            silence = max(claims[claim].st_mtime - entry.st_mtime, time.monotonic() - since)
            if _has_died_here(rival):
                service.remove(rival)
                shutil.rmtree(local_folder(rival), ignore_errors=True)
            elif silence > LEASE_SECONDS:
                service.write(rival + OUSTED, b"ousted")
                service.remove(rival)
            elif has_renewed and not wait:
                raise Timeout(rival)
            else:
                watched[rival] = entry.version, since
        if not watched:
            return
        service.remove(claim)
        if attempt == 1 and not wait:
            from vltk.progress import say  # rich is slow to import, and readers never need it

            host = min(watched).rpartition("/")[2].rpartition("-")[0]
            say(f"A writer on {host} was here lately: waiting up to {LEASE_SECONDS} s for a sign of life.")
        time.sleep(random.uniform(0.1, 0.4) * RENEW_SECONDS)


def _rivals(claim: str, claims: dict[str, Entry]) -> Iterator[tuple[str, Entry]]:
    for url, entry in claims.items():
        if url != claim and not url.endswith((OUSTED, ".partial")) and url + OUSTED not in claims:
            yield url, entry


def _has_died_here(claim: str) -> bool:
    lock = local_folder(claim) / ALIVE
    is_local = claim.rpartition("/")[2].rpartition("-")[0] == socket.gethostname()
    with suppress(OSError):  # it is held, or is another user's
        if is_local and lock.parent.is_dir():
            with FileLock(lock, timeout=0):
                return True
    return False
