"""Conceptual Captions. Google's own lists are gone, so the default is their copy on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vltk.errors import VltkError
from vltk.sources.downloads import hub
from vltk.sources.files import Folder
from vltk.sources.gather import gather
from vltk.sources.lists import read_rows
from vltk.sources.source import LIST_OPTIONS, Download, Listing, Obtain, Request, Row, Source, checksum
from vltk.store.splits import resolve_splits

MIRROR = "datasets/google-research-datasets/conceptual_captions/resolve/refs%2Fconvert%2Fparquet/unlabeled"
PARTS = {"train": ("0000.parquet", "0001.parquet"), "validation": ("0000.parquet",)}
COUNTS = {"train": 3_318_333, "validation": 15_840}
LIST_BYTES = 570_000_000  # as TSV; Parquet is smaller
LIST_NAME = re.compile(r"(train|val).*\.(parquet|tsv(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)


def source(request: Request) -> Source:
    identity = request.identity("cc3m", "from_", *LIST_OPTIONS) | {"source": "cc3m"}
    if request.from_ is None:
        return Source(
            "cc3m",
            identity,
            lambda limit, obtain: gather(_mirror_rows(request, limit, obtain), limit),
            published_counts=COUNTS,
            download_bytes=LIST_BYTES,
        )
    lists = _lists_in(request.from_) if request.from_.is_dir() else {request.from_: ""}

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        return gather((row for path, split in lists.items() for row in _rows(path, split, request)), limit)

    return Source(
        "cc3m", identity | {"list": " ".join(checksum(path) + lists[path] for path in lists)}, open_
    )


def _rows(path: Path, split: str, request: Request) -> Iterator[Row]:
    rows = read_rows(path, request, urls=True)
    return (row._replace(split=split) for row in rows) if split else rows


def _mirror_rows(request: Request, limit: int | None, obtain: Obtain) -> Iterator[Row]:
    """Parts are downloaded only when they are reached. Validation leads, so it wins a URL in both."""
    enough = limit and 5 * limit + COUNTS["validation"]  # with room for URLs that repeat
    for split in sorted(resolve_splits(request.split, PARTS) if request.split else PARTS, reverse=True):
        parts = (
            Download(f"{hub()}/{MIRROR}/{split}/{part}", f"cc3m/{split}-{part}") for part in PARTS[split]
        )
        yield from islice((row for part in parts for row in _rows(obtain(part), split, request)), enough)


def _lists_in(folder: Path) -> dict[Path, str]:
    """The lists in a folder, each with the split that its name or its folder's name gives."""
    names = [name for name in Folder(folder).names() if LIST_NAME.search(name)]
    # As from the mirror, validation leads.
    lists = {folder / name: "validation" for name in names if "train" not in name.lower()}
    lists |= {folder / name: "train" for name in names if "train" in name.lower()}
    if not lists:
        raise VltkError(f"{folder} has no .tsv or .parquet named for its split: give --from the list itself.")
    return lists
