"""How the files of a listing reach a worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.sources.source import Listing, Unreadable
from vltk.store.files import PARTIAL_SUFFIX

Arrivals = Iterator[tuple[int, Body | Failed]]  # each location's number with what came of it, in any order
Receiver = Callable[[Sequence[str]], Arrivals]  # sent to the workers


def is_downloaded(listing: Listing) -> bool:
    return listing.read is None and listing.media != "text"


@contextmanager
def receiver(listing: Listing, engine: str, policy: Policy, crew: Crew) -> Iterator[Receiver]:
    if listing.read:
        yield partial(_read_each, listing.read)
    elif listing.media == "text":
        yield _read_nothing
    else:
        try:
            yield partial(_download, policy, crew)
        finally:
            crew.file.unlink(missing_ok=True)


def crew_file(folder: Path) -> Path:
    """Named like a part-written file, so that the next run clears away what a killed one leaves."""
    return folder / f".hosts{PARTIAL_SUFFIX}"


def _download(policy: Policy, crew: Crew, urls: Sequence[str]) -> Arrivals:
    from vltk.download.many import download_all  # aiohttp is slow to import

    return download_all(urls, policy, crew)


def _read_each(read: Callable[[str], bytes], locations: Sequence[str]) -> Arrivals:
    for at, location in enumerate(locations):
        try:
            yield at, Body(read(location))
        except Unreadable as error:
            yield at, Failed("unreadable", str(error))


def _read_nothing(locations: Sequence[str]) -> Arrivals:
    return ((at, Body(b"")) for at in range(len(locations)))
