"""The limits of a download, and the ways in which one fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from vltk import __version__

ROBOT_NAME = "vltk"
USER_AGENT = f"{ROBOT_NAME}/{__version__} (image dataset downloader; obeys robots.txt and X-Robots-Tag)"

PRIVATE_ADDRESS, REFUSED = "private_address", "refused"
# Failure classes that a later run tries again. An unknown name is one: being offline looks the same.
TEMPORARY = frozenset(
    {"dns", "connection", "tls", "timeout", "rate_limited", REFUSED, "server_error", "unreadable"}
)


@dataclass(frozen=True)
class Policy:
    allow_private: bool = False
    timeout: float = 30  # seconds for one try: connecting, every redirect and the body
    per_host: int = 6  # requests at once, over all workers: as many as a browser makes
    max_redirects: int = 20  # as in browsers and wget
    retries: int = 2
    verify_tls: bool = True
    max_bytes: int = 50_000_000
    backoff: float = 0.5  # seconds before the first retry; it doubles
    in_flight: int = 256  # the most requests at once in each worker
    patience: float = 120  # seconds for all of a row's tries, unless `timeout` and `retries` ask for more
    stall: float | None = None  # seconds of silence that end a try, for a `timeout` that is long
    spool: Path | None = None  # if given, bodies come as files, and large ones lie in this folder

    @property
    def worth_retrying(self) -> frozenset[str]:
        """The failures of an earlier run that this one tries again."""
        return TEMPORARY | {PRIVATE_ADDRESS} if self.allow_private else TEMPORARY


@dataclass(frozen=True)
class Crew:
    """The workers that share the per-host limits, and the scratch file through which they do."""

    file: Path
    size: int = 1
    served: Sequence[str] = ()  # URLs that an earlier run got, from hosts that then turned it away


class Body(NamedTuple):
    data: bytes
    final_url: str | None = None  # where redirects led, if there were any
    file: IO[bytes] | None = None  # under `Policy.spool`, in place of `data`; closing it frees its space
    subtitles: bytes = b""  # SRT or WebVTT, where a site has them for its video


class Failed(Exception):
    """A URL gave nothing. `failure` is its class, and `retry` says that trying again soon may help."""

    def __init__(self, failure: str, message: str, *, retry: bool = False, pause: float = 0) -> None:
        super().__init__(message)
        self.failure, self.retry = failure, retry
        self.pause = pause  # seconds for which the host asked to be left alone

    def copy(self) -> "Failed":
        """A remembered failure for another row: raising one object many times piles up its traceback."""
        return Failed(self.failure, str(self))
