"""A folder of images with a folder for each class, perhaps within `train/` and `val/`."""

from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from unicodedata import normalize

from vltk.errors import UsageError
from vltk.sources import folder
from vltk.sources.cells import near_twins
from vltk.sources.files import Folder
from vltk.sources.locations import IMAGE_NAME
from vltk.sources.source import Listing, Obtain, Request, Row, Source

TABLE = "classification"


def labels_of(images: list[str]) -> dict[str, str]:
    """The first folder of each path that tells images apart and is no split. An image may have none."""
    folders = {
        name: [
            normalize("NFC", part)
            for part in name.split("/")[:-1]
            if not folder.SPLIT_FOLDER.fullmatch(f"/{part}/")
        ]
        for name in images
    }
    levels = zip(*filter(None, folders.values()), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {name: parts[depth] for name, parts in folders.items() if len(parts) > depth}


def source(path: Path, request: Request) -> Source:
    labels = labels_of(list(filter(IMAGE_NAME.search, Folder(path.resolve()).names())))
    if len(set(labels.values())) < 2:
        raise UsageError(
            f"{path} has no folder for each class, as in cat/1.jpg and dog/2.jpg: sort its images so, or "
            "name a file of images and labels with --captions."
        )
    images = folder.source(path, replace(request, media="image"))

    def labelled(row: Row) -> Row:
        return row._replace(examples=[(TABLE, {"id": row.location, "label": labels.get(row.location)})])

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        listing = images.open(limit, obtain)
        notes = [note for note in listing.notes if not note.startswith(folder.WITHOUT_CAPTIONS)]
        notes += near_twins(dict.fromkeys(labels.values()))
        return replace(listing, rows=lambda split: map(labelled, listing.rows(split)), notes=notes)

    return replace(images, identity=images.identity | {"task": TABLE}, open=open_)
