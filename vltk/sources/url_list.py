"""A list of URLs as a source."""

from pathlib import Path

from vltk.sources.gather import gather
from vltk.sources.lists import read_rows
from vltk.sources.source import LIST_OPTIONS, Request, Source, checksum


def source(path: Path, request: Request) -> Source:
    identity = request.identity("a URL list", *LIST_OPTIONS) | {"source": "list", "list": checksum(path)}
    return Source(
        path.name.partition(".")[0],
        identity,
        lambda limit, obtain: gather(read_rows(path, request, urls=True), limit),
    )
