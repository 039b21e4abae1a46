"""How the files of a listing reach a worker."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir
from typing import IO

from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.errors import UsageError, VltkError, unknown
from vltk.sources.locations import SITE
from vltk.sources.source import Listing, Read, Unreadable

OWN, SITES = "vltk", "yt-dlp"
VIDEOS_A_CALL = 128  # few, so that no worker takes the work of the others
URLS_A_CALL = 50_000  # of another engine, which ends each by waiting for its slowest
ENGINES = {OWN: "vltk.download.many", "img2dataset": "vltk.download.img2dataset"}  # each has `download_all`

# Each location's number with what came of it, in any order.
Arrivals = Generator[tuple[int, Body | Failed], None, None]
Receiver = Callable[[Iterator[str]], Arrivals]  # sent to the workers


def check_engine(engine: str, media: str) -> None:
    engines = [OWN, SITES] if media == "video" else list(ENGINES)
    if engine not in engines:
        raise unknown("--engine", engine, engines)
    if engine != OWN and not find_spec(engine.replace("-", "_")):
        raise VltkError(
            f"{engine} is not installed: install vltk with its `{engine}` extra, or leave --engine out."
        )


def check_sites() -> None:
    if not find_spec("yt_dlp"):
        raise VltkError(
            f"These videos are on a site such as YouTube, which needs {SITES}: install vltk with its "
            f"`{SITES}` extra."
        )


def workers_for(engine: str, listing: Listing, per_host: int, wanted: int) -> int:
    """Only vltk's own workers take turns at a host. Another engine's each get a share of the limit."""
    if engine == OWN:
        return wanted
    if not is_downloaded(listing):
        raise UsageError("--engine is for lists of URLs, and this source has none: leave it out.")
    return min(wanted, per_host)


def shared_among(machines: int, policy: Policy) -> Policy:
    """Machines cannot take turns at a host, so each gets a share of the limit."""
    if machines > policy.per_host:
        raise UsageError(
            f"{machines} parts or machines would ask a host for {machines} files at once, and --per-host "
            f"allows {policy.per_host}: use fewer, or pass --per-host {machines} if the hosts can bear it."
        )
    return replace(policy, per_host=policy.per_host // machines)


def is_downloaded(listing: Listing) -> bool:
    return listing.read is None and listing.media != "text"


def receiver(listing: Listing, engine: str, policy: Policy, crew: Crew, language: str | None) -> Receiver:
    """`language` is that of the subtitles to ask a site for."""
    if is_downloaded(listing) and listing.media == "video":
        return partial(_download_videos, engine, policy, crew, language)
    if is_downloaded(listing):
        return partial(_download, engine, policy, crew)
    return partial(_read_each, listing.read) if listing.read else _read_nothing


@contextmanager
def crew_file(dataset: Path) -> Iterator[Path]:
    """On a local disk, where locks are quick. A killed run's is cleared by the next to write `dataset`."""
    prefix = f"vltk-hosts-{hashlib.sha256(os.fsencode(dataset)).hexdigest()[:12]}-"
    for leftover in Path(gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError):  # another user's
            leftover.unlink()
    with NamedTemporaryFile(prefix=prefix) as file:
        yield Path(file.name)


def _download(engine: str, policy: Policy, crew: Crew, urls: Iterator[str]) -> Arrivals:
    download_all = import_module(ENGINES[engine]).download_all  # both are slow to import
    if engine == OWN:
        yield from download_all(urls, policy, crew)
        return
    for start in count(0, URLS_A_CALL):
        if not (batch := list(islice(urls, URLS_A_CALL))):
            return
        yield from ((start + at, received) for at, received in download_all(batch, policy, crew))


def _download_videos(
    engine: str, policy: Policy, crew: Crew, language: str | None, urls: Iterator[str]
) -> Arrivals:
    from vltk.download.many import download_all

    with ExitStack() as stack:
        sites, waiting = None, enumerate(urls)
        for first in waiting:
            if engine == SITES or SITE.match(first[1]):
                pages, files = [first], []
            else:
                batch = [first, *islice(waiting, VIDEOS_A_CALL - 1)]
                pages = [(at, url) for at, url in batch if SITE.match(url)]
                files = [(at, url) for at, url in batch if not SITE.match(url)]
            if files:
                arrivals = download_all([url for _, url in files], policy, crew)
                with closing(arrivals):
                    yield from ((files[number][0], received) for number, received in arrivals)
            for at, url in pages:
                if sites is None:
                    check_sites()
                    sites = import_module("vltk.download.sites").Sites(policy, crew, language)
                    stack.callback(sites.close)
                yield at, sites.get(url)


def body_of(file: bytes | IO[bytes]) -> Body:
    return Body(file) if isinstance(file, bytes) else Body(b"", file=file)


def _read_each(read: Read, locations: Iterator[str]) -> Arrivals:
    for at, location in enumerate(locations):
        try:
            yield at, body_of(read(location))
        except Unreadable as error:
            yield at, Failed("unreadable", str(error))


def _read_nothing(locations: Iterator[str]) -> Arrivals:
    return ((at, Body(b"")) for at, _ in enumerate(locations))
