"""Flickr8k (Hodosh, Young and Hockenmaier, 2013), from its two zip files or a folder of their contents."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from vltk.errors import UsageError, VltkError
from vltk.sources.catalogue.photos import flickr_origin
from vltk.sources.files import Archive, Folder, Matcher
from vltk.sources.gather import gather
from vltk.sources.lists import read_rows, read_text
from vltk.sources.locations import IMAGE_NAME
from vltk.sources.source import Download, Listing, Obtain, Request, Row, Source, Unreadable

MIRROR = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
ZIPS = {  # each with its MD5
    "Flickr8k_text.zip": "bf6c1abcb8e4a833b7f922104de18627",
    "Flickr8k_Dataset.zip": "f18a1e2920de5bd84dae7cf08ec78978",
}
ZIP_NAME = re.compile(r"flicke?r[-_ ]?8k", re.IGNORECASE)
WANTED = f"give --from a folder with {' and '.join(ZIPS)}, or with what they hold"
ZIP_BYTES = 1_120_000_000
COUNTS = {"train": 6000, "dev": 1000, "test": 1000}
CAPTION_FILES = ("Flickr8k.token.txt", "captions.txt")  # the second is Kaggle's, which has no splits
SPLIT_FILES = {split: f"Flickr_8k.{split}Images.txt" for split in COUNTS}


def source(request: Request) -> Source:
    identity = request.identity("flickr8k", "from_", "encoding") | {"source": "flickr8k"}
    if request.from_ is None:

        def download(limit: int | None, obtain: Obtain) -> Listing:
            zips = [obtain(Download(f"{MIRROR}/{name}", f"flickr8k/{name}", ZIPS[name])) for name in ZIPS]
            return _listing(list(map(Archive, zips)), request, limit)

        return Source("flickr8k", identity, download, published_counts=COUNTS, download_bytes=ZIP_BYTES)

    path = request.from_.resolve()
    if not path.is_dir() and request.from_.suffix.lower() != ".zip":
        raise UsageError(f"{request.from_} is neither a folder nor a zip file: {WANTED}.")
    folder = Folder(path if path.is_dir() else path.parent)
    zips = [zip_ for zip_ in sorted(folder.path.glob("*.zip")) if ZIP_NAME.match(zip_.name)]
    places: list[Folder | Archive] = [folder if path.is_dir() else Archive(path), *map(Archive, zips)]
    names = [name for name in folder.names() if _is_used(name)] if path.is_dir() else [path.name]
    identity["files"] = folder.fingerprint(sorted({*names, *(zip_.name for zip_ in zips)}))
    return Source("flickr8k", identity, lambda limit, obtain: _listing(places, request, limit))


def _is_used(name: str) -> bool:
    return bool(IMAGE_NAME.search(name)) or name.endswith((*CAPTION_FILES, *SPLIT_FILES.values()))


def _listing(places: Sequence[Folder | Archive], request: Request, limit: int | None) -> Listing:
    contents = {place: list(filter(_is_used, place.names())) for place in places}
    photos = max(contents, key=lambda place: sum(bool(IMAGE_NAME.search(name)) for name in contents[place]))
    matcher = Matcher(contents[photos])
    with TemporaryDirectory() as scratch:
        texts = _copy_texts(contents, Path(scratch))
        captions = next((texts[name] for name in CAPTION_FILES if name in texts), None)
        if captions is None or not matcher.unclaimed:
            raise VltkError(
                f"{request.from_ or MIRROR} has no {'photos' if captions else CAPTION_FILES[0]}: {WANTED}."
            )
        splits = {
            name.casefold(): split
            for split, file in SPLIT_FILES.items()
            if file in texts
            for name in read_text(texts[file], request).split()
        }
        for split, file in SPLIT_FILES.items():
            if file in texts and split not in splits.values():
                raise VltkError(f"{file} in {request.from_} names no photo: get a whole copy.")
        listing = gather(map(matcher.locate, _rows(captions, splits, request)), limit)
    listing.read, listing.notes = photos.read, matcher.notes()
    return listing


def _copy_texts(contents: dict[Folder | Archive, list[str]], scratch: Path) -> dict[str, Path]:
    """The text files by name, on disk even if they came in a zip."""
    texts: dict[str, Path] = {}
    for place, names in contents.items():
        for name in names:
            if (file := name.rpartition("/")[2]).endswith(".txt") and file not in texts:
                texts[file] = scratch / file
                try:
                    texts[file].write_bytes(place.read(name))
                except Unreadable as error:
                    raise VltkError(f"{name} in {place.path} cannot be read ({error}): replace it.") from None
    return texts


def _rows(captions: Path, splits: dict[str, str], request: Request) -> Iterator[Row]:
    """The 91 photos that are in none of the official splits are left out."""
    for row in read_rows(captions, request, urls=False):
        name = row.location.partition("#")[0]
        split = splits.get(name.casefold(), "")
        if row.problem or split or not splits:
            yield row._replace(source_id=name.removesuffix(".jpg"), split=split, origins=flickr_origin(name))
