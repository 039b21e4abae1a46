"""Lists of URLs as a source."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.sources.braces import expanded
from vltk.sources.gather import gather
from vltk.sources.lists import is_of_videos, read_rows
from vltk.sources.source import (
    LIST_OPTIONS,
    VIDEO_LIST_OPTIONS,
    Listing,
    Media,
    Obtain,
    Request,
    Source,
    checksum,
)

LIST_ENDING = re.compile(r"\.(parquet|(tsv|csv|jsonl?|txt)(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)


def source(paths: Sequence[Path], request: Request, name: str = "") -> Source:
    """The lists are read in the order of their paths, however a shell or a user ordered them."""
    paths = sorted(set(map(Path.absolute, paths)))
    checksums = " ".join(map(checksum, paths))
    media: Media = "video" if all(is_of_videos(path, request, urls=True) for path in paths) else "image"
    request, options = replace(request, media=media), VIDEO_LIST_OPTIONS if media == "video" else LIST_OPTIONS
    identity = request.identity(f"a URL list of {media}s", *options) | {"source": "list", "list": checksums}

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        if len(paths) > 1:
            say(f"Reading {len(paths):,} lists, from {paths[0].name} to {paths[-1].name}.")
        rows = (row for path in paths for row in read_rows(path, request, urls=True))
        return replace(gather(rows, limit), media=media)

    return Source(
        (name or Path(os.path.commonpath(paths)).name).partition(".")[0], identity, open_, media=media
    )


def find_lists(names: Sequence[str]) -> list[Path]:
    """A pattern that was quoted gives the files that a shell would have."""
    paths: list[Path] = []
    for name in map(os.path.expanduser, names):
        if "://" in name:
            raise VltkError(f"{name} is not a local file: download the list, and name the copy.")
        for pattern in [glob.escape(name)] if Path(name).exists() else expanded(name):
            if not (found := glob.glob(pattern)):  # noqa: PTH207 - Path.glob takes no absolute pattern
                raise VltkError(f"{pattern} does not exist: name a URL list, a folder or a dataset.")
            paths += map(Path, found)
    if not paths or any(map(Path.is_dir, paths)):
        raise UsageError("Name one folder or dataset, or else URL lists alone.")
    return paths


def lists_among(folder: Path, names: Sequence[str]) -> list[Path]:
    """The lists in a folder without images. Of two kinds, one may well be notes or statistics."""
    endings = {name: found[0] for name in names if (found := LIST_ENDING.search(name))}
    if not endings:
        raise VltkError(f"{folder} has no images and no lists: name a folder that has, or a URL list.")
    if len(kinds := sorted(set(endings.values()))) > 1:
        raise UsageError(
            f"{folder} has no images, and {' and '.join(kinds)} files: if some are URL lists, name those, "
            f"as in {folder / f'*{kinds[0]}'}."
        )
    return [folder / name for name in endings]
