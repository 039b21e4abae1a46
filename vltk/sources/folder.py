"""A folder of images or of videos as a source, with a captions file or a `.txt` beside each."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.sources import url_list
from vltk.sources.cells import as_texts
from vltk.sources.coco import box_rows
from vltk.sources.files import Folder, Matcher
from vltk.sources.gather import gather
from vltk.sources.lists import is_of_videos, read_rows, read_text
from vltk.sources.locations import IMAGE_NAME, VIDEO_NAME
from vltk.sources.source import LIST_OPTIONS, TRAIN, VIDEO_LIST_OPTIONS, Listing, Obtain, Request, Row, Source
from vltk.sources.tar_samples import SPLIT_IN_NAME
from vltk.sources.text import LONGEST_RECORD
from vltk.store.splits import VALIDATION_NAMES

WITHOUT_CAPTIONS = "Without captions"
CONTENTS = "images?|imgs?|photos|videos?|clips|data|set|split"
SPLIT_FOLDER = re.compile(  # COCO adds a year
    rf"/(?:(?:{CONTENTS})[-_ ])?(?P<split>{TRAIN}|test|{'|'.join(VALIDATION_NAMES)})(?:ing)?\d*"
    rf"(?:[-_ ]?(?:{CONTENTS}))?/",
    re.IGNORECASE,
)
BARE_SPLIT_FOLDER = re.compile(rf"/(?P<split>{TRAIN}|test|{'|'.join(VALIDATION_NAMES)})\d*/", re.IGNORECASE)


def source(path: Path, request: Request) -> Source:
    folder = Folder(path.resolve())
    names = folder.names()
    images, videos = (list(filter(ending.search, names)) for ending in (IMAGE_NAME, VIDEO_NAME))
    if videos and _wants_videos(images, request):
        return _of_videos(folder, names, videos, replace(request, media="video"))
    if request.media == "video" and (images or request.captions):
        raise VltkError(f"{path} has no videos: name a folder that has, or leave out --media.")
    if not images and (request.captions or request.boxes):
        raise VltkError(f"{path} has no images: name a folder that has.")
    if not images:
        return url_list.source(url_list.lists_among(path, names), request, folder.path.name)
    identity = _identity(request, "a folder of images", ("boxes",), LIST_OPTIONS) | _inferred(images)
    texts = {} if request.captions else _texts_beside(images, names)

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        matcher = Matcher(names)
        boxes = box_rows(request.boxes, request) if request.boxes else ()
        if request.captions:
            rows = chain(read_rows(request.captions, request, urls=False), boxes)
        else:
            rows = chain(_rows_beside(folder, images, texts, request), boxes)
        listing = gather(_split_by_folder(map(matcher.locate, rows), images), limit)
        listing.read, listing.notes = (
            folder.read,
            [*matcher.notes(), *_overlooked_splits(images, listing, request)],
        )
        if not (request.captions or request.boxes) and (
            bare := [name for name in images if name not in texts]
        ):
            listing.notes.append(
                f"{WITHOUT_CAPTIONS}, having no .txt beside them and no --captions: {len(bare):,} images, "
                f"such as {bare[0]}."
            )
        if videos and not request.media:
            listing.notes.append(f"Left out: {len(videos):,} videos. --media video fetches those instead.")
        return listing

    identity |= {"source": "folder", "files": folder.fingerprint([*images, *texts.values()])}
    return Source(folder.path.name, identity, open_)


def _wants_videos(images: list[str], request: Request) -> bool:
    """Beside photos, only if the user says so, or the captions do."""
    if request.media or not images:
        return request.media != "image"
    return bool(request.captions and is_of_videos(request.captions, request, urls=False))


def _of_videos(folder: Folder, names: list[str], videos: list[str], request: Request) -> Source:
    from vltk.sources.subtitles import subtitles_beside, with_subtitles  # PyAV is slow to import

    identity = _identity(
        request, "a folder of videos", ("subtitles", "subtitle_encoding"), VIDEO_LIST_OPTIONS
    )
    texts = {} if request.captions else _texts_beside(videos, names)
    subtitles = subtitles_beside(names, request)

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        matcher = Matcher(videos, "video")
        if request.captions:
            rows = read_rows(request.captions, request, urls=False)
        else:
            rows = _rows_beside(folder, videos, texts, request)
        rows = with_subtitles(map(matcher.locate, rows), subtitles, folder.read, request)
        listing = gather(_split_by_folder(rows, videos), limit)
        notes = [*matcher.notes(), *_overlooked_splits(videos, listing, request)]
        bare = [name for name in videos if name not in texts and name not in subtitles]
        if bare and not request.captions:
            notes.append(
                f"Without text, having no .txt or subtitles beside them and no --captions: {len(bare):,} "
                f"videos, such as {bare[0]}."
            )
        return replace(listing, read=folder.open, notes=notes, media="video")

    files = folder.fingerprint([*videos, *texts.values(), *subtitles.values()])
    return Source(folder.path.name, identity | {"source": "folder", "files": files}, open_, media="video")


def _identity(request: Request, what: str, own: tuple[str, ...], of_lists: tuple[str, ...]) -> dict[str, Any]:
    if request.captions:
        return request.identity(what, "captions", *own, *of_lists)
    identity = request.identity(f"{what} without --captions", *own, "encoding", "group_by")
    if request.group_by not in (None, "folder"):
        raise UsageError("Without --captions there are no columns: only `--group-by folder` applies.")
    return identity


def _texts_beside(images: list[str], names: list[str]) -> dict[str, str]:
    """For `a.jpg`, either `a.txt` or `a.jpg.txt`."""
    by_stem = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    found = {name: by_stem.get(name) or by_stem.get(name.rpartition(".")[0]) for name in images}
    return {image: text for image, text in found.items() if text}


def _folder_splits(names: list[str], pattern: re.Pattern[str] = SPLIT_FOLDER) -> dict[str, str]:
    """Images kept apart in `train/`, `val/` or `test/` must stay apart, however deep those lie."""
    splits = {
        folder: found["split"].lower()
        for folder in {name.rpartition("/")[0] for name in names}
        if (found := BARE_SPLIT_FOLDER.search(f"/{folder}/") or pattern.search(f"/{folder}/"))
    }
    return splits if TRAIN in splits.values() else {}


def _inferred(names: list[str]) -> dict[str, Any]:
    """Splits that the folders do not name outright are among the dataset's options."""
    splits = _folder_splits(names)
    return (
        {} if splits == _folder_splits(names, BARE_SPLIT_FOLDER) else {"splits": sorted({*splits.values()})}
    )


def _split_by_folder(rows: Iterator[Row], images: list[str]) -> Iterator[Row]:
    if not (splits := _folder_splits(images)):
        return rows
    return (
        row._replace(split=row.split or splits.get(row.location.rpartition("/")[0], TRAIN)) for row in rows
    )


def _overlooked_splits(names: list[str], listing: Listing, request: Request) -> Iterator[str]:
    """`test_hard/` beside `train/` may be meant as a split, but so loose a rule would take `test_tubes/`."""
    words = {
        folder: found[1].removesuffix("ing")
        for folder in {name.rpartition("/")[0] for name in names}
        if (found := SPLIT_IN_NAME.search(folder.lower()))
    }
    others = [folder for folder, word in words.items() if word != TRAIN and word not in listing.counts]
    is_settled = request.split or (request.captions and len(listing.counts) > 1)
    if others and TRAIN in words.values() and not is_settled:
        yield (
            f"{min(others)}/ is no split, and will be trained on: to keep it apart, name the folders "
            "train, val and test."
        )


def _rows_beside(folder: Folder, images: list[str], texts: dict[str, str], request: Request) -> Iterator[Row]:
    for name in images:
        text = read_text(folder.path / texts[name], request, LONGEST_RECORD) if name in texts else ""
        group = str(PurePosixPath(name).parent) if request.group_by else ""
        yield Row(name, group=group, captions=as_texts(text.split("\n")))
