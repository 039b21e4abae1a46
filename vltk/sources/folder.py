"""A folder of images as a source, with a captions file or a `.txt` beside each image."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

from vltk.errors import UsageError, VltkError
from vltk.sources import url_list
from vltk.sources.coco import box_rows
from vltk.sources.columns import IMAGE_NAME
from vltk.sources.files import Folder, Matcher
from vltk.sources.gather import gather
from vltk.sources.lists import read_rows, read_text
from vltk.sources.source import LIST_OPTIONS, TRAIN, Listing, Obtain, Request, Row, Source
from vltk.store.splits import VALIDATION_NAMES

# COCO adds a year.
SPLIT_FOLDER = re.compile(rf"/({TRAIN}|test|{'|'.join(VALIDATION_NAMES)})\d*/", re.IGNORECASE)


def source(path: Path, request: Request) -> Source:
    folder = Folder(path.resolve())
    names = folder.names()
    images = list(filter(IMAGE_NAME.search, names))
    if not images and (request.captions or request.boxes):
        raise VltkError(f"{path} has no images: name a folder that has.")
    if not images:
        return url_list.source(url_list.lists_among(path, names), request, folder.path.name)
    if request.captions:
        identity = request.identity("a folder", "captions", "boxes", *LIST_OPTIONS)
    else:
        identity = request.identity("a folder without --captions", "boxes", "encoding", "group_by")
        if request.group_by not in (None, "folder"):
            raise UsageError("Without --captions there are no columns: only `--group-by folder` applies.")
    texts = {} if request.captions else _texts_beside(images, names)

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        matcher = Matcher(names)
        boxes = box_rows(request.boxes, request) if request.boxes else ()
        if request.captions:
            rows = chain(read_rows(request.captions, request, urls=False), boxes)
        else:
            rows = chain(_rows_beside(folder, images, texts, request), boxes)
        listing = gather(_split_by_folder(map(matcher.locate, rows), images), limit)
        listing.read, listing.notes = folder.read, matcher.notes()
        if not (request.captions or request.boxes) and (
            bare := [name for name in images if name not in texts]
        ):
            listing.notes.append(
                f"Without captions, having no .txt beside them and no --captions: {len(bare):,} images, "
                f"such as {bare[0]}."
            )
        return listing

    identity |= {"source": "folder", "files": folder.fingerprint([*images, *texts.values()])}
    return Source(folder.path.name, identity, open_)


def _texts_beside(images: list[str], names: list[str]) -> dict[str, str]:
    """For `a.jpg`, either `a.txt` or `a.jpg.txt`."""
    by_stem = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    found = {name: by_stem.get(name) or by_stem.get(name.rpartition(".")[0]) for name in images}
    return {image: text for image, text in found.items() if text}


def _split_by_folder(rows: Iterator[Row], images: list[str]) -> Iterator[Row]:
    """Images kept apart in `train/`, `val/` or `test/` must stay apart, however deep those lie."""
    splits = {
        folder: found[1].lower()
        for folder in {name.rpartition("/")[0] for name in images}
        if (found := SPLIT_FOLDER.search(f"/{folder}/"))
    }
    if TRAIN not in splits.values():
        return rows
    return (
        row._replace(split=row.split or splits.get(row.location.rpartition("/")[0], TRAIN)) for row in rows
    )


def _rows_beside(folder: Folder, images: list[str], texts: dict[str, str], request: Request) -> Iterator[Row]:
    for name in images:
        lines = read_text(folder.path / texts[name], request).split("\n") if name in texts else []
        group = str(PurePosixPath(name).parent) if request.group_by else ""
        yield Row(name, group=group, captions=[line.strip() for line in lines if line.strip()])
