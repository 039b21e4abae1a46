"""From a dataset's declaration and its reader to a source.

A reader yields one split's rows, any number for each photo, with the photo's id (or its URL) as the location.
A photo's first row gives its id, origins and place in the order, so it must not depend on the limit.
Videos are read as photos are, and a row with a span is a clip.
"""

import csv
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from gzip import BadGzipFile
from itertools import takewhile
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import ijson
from PIL import Image

from vltk.errors import VltkError, cause_of
from vltk.sources.catalogue.holdings import Entry, File, Holdings, OwnCopy, Reader
from vltk.sources.catalogue.photos import Collection, Finder, stem
from vltk.sources.downloads import Download, Obtain
from vltk.sources.gather import gather
from vltk.sources.source import NO_SUBTITLES, TRAIN, Listing, Request, Row, Source, Unreadable
from vltk.store.splits import resolve_splits

PHOTO_BYTES = 300_000  # on average, in the collection with the largest
# What reading a file in another layout, or a damaged one, raises.
NOT_AS_PUBLISHED = (
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, EOFError, Unreadable),
    *(
        BadGzipFile,
        ParseError,
        ijson.JSONError,
        csv.Error,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        zlib.error,
    ),
)


def not_as_published(files: Holdings, dataset: str, error: Exception) -> VltkError:
    return VltkError(
        f"{files.last_opened} is damaged, or not laid out as {dataset} publishes it ({cause_of(error)}): "
        "replace it with a whole copy."
    )


class Split(NamedTuple):
    images: int  # as published
    file: File  # the user has the split if they have this
    archives: Sequence[Download] = ()  # of its photos


class Pick:
    """The photos of one split that are fetched: the first that are there, up to the limit."""

    def __init__(
        self, split: str, file: File, limit: int | None, find: Callable[[str], list[Entry]] | None
    ) -> None:
        self.split, self.file, self._limit, self._find = split, file, limit, find
        self.chosen: dict[str, Entry | None] = {}  # None for a URL
        self.lacking: dict[str, Row] = {}
        self.is_local, self.may_be_empty = find is not None, False

    @property
    def is_full(self) -> bool:
        return self._limit is not None and len(self.chosen) >= self._limit

    def wants(self, *photos: str) -> bool:
        """Photos that belong together are taken together, or not at all."""
        if not (new := [photo for photo in photos if photo not in self.chosen]):
            return True
        if self.is_full:
            return False
        if self._find is None:
            self.chosen |= dict.fromkeys(new)
            return True
        found = {photo: self._find(photo) for photo in new}
        for photo, entries in found.items():
            if not entries:
                self.lacking[photo] = Row(photo, photo, problem=("missing_file", "there is no such file"))
            elif len(entries) > 1:
                problem = f"it could be {entries[0].location} or {entries[1].location}"
                self.lacking[photo] = Row(photo, photo, problem=("bad_row", problem))
        if any(photo in self.lacking for photo in new):
            return False
        self.chosen |= {photo: entries[0] for photo, entries in found.items()}
        return True

    def until_full(self, records: Iterable[Any]) -> Iterator[Any]:
        """For a file with one record for each photo."""
        return takewhile(lambda _: not self.is_full, records)

    def size_of(self, photo: str) -> list[int]:
        """For boxes that come without the size of their picture. A bad file fails later, as its row."""
        entry = self.chosen[photo]
        try:
            return list(Image.open(io.BytesIO(entry.place.read(entry.name) if entry else b"")).size)
        except (OSError, Unreadable, Image.DecompressionBombError):
            return [1, 1]

    def location_of(self, photo: str) -> str:
        return entry.location if (entry := self.chosen[photo]) else photo


@dataclass(frozen=True)
class Named:
    name: str
    splits: Mapping[str, Split]
    rows: Callable[[Holdings, Pick], Iterable[Row]]
    photos: Collection | None = None
    by_url: bool = False  # rows give URLs, which are used unless --from has the photos
    unsplit: File | None = None  # annotations that people have without a split's name on them
    how_to_obtain: str = ""  # its annotations, where they cannot be downloaded
    has_clips: bool = False
    subtitles: str = NO_SUBTITLES  # the language to take from a site, or from beside the user's videos

    @property
    def collection(self) -> Collection:
        return self.photos or Collection()

    def source(self, request: Request) -> Source:
        return source_of([self], request)

    def listing(self, request: Request, files: Holdings, limit: int | None) -> Listing:
        finder = Finder(self.photos, files) if self.photos else None
        if self.by_url and not (finder and finder.has_own):
            finder = None
        elif request.from_ and not (finder and finder.has_own):
            raise self.no_photos(request)
        picks = [
            Pick(
                name,
                split.file,
                limit,
                self._find(finder, split, request) if finder else None,
            )
            for name, split in self._splits_to_read(request, files).items()
        ]
        rows, is_video = self._all_rows(files, picks), self.collection.media == "video"
        if is_video and finder:
            rows = self._with_own_subtitles(rows, files, request)
        listing = replace(gather(rows, limit), media=self.collection.media)
        if empty := [pick for pick in picks if not pick.chosen]:
            if len(empty) == len(picks) and any(pick.lacking for pick in picks):
                raise self.no_photos(request, next(row for pick in picks for row in pick.lacking.values()))
            names = ", ".join(pick.split for pick in empty)
            files.notes.append(
                f"Left out, because none of their {self.collection.noun} are there: the splits {names}."
            )
        if finder:
            listing.read = Reader(files.places).open if is_video else Reader(files.places)
        listing.notes = files.notes
        if finder and not request.from_:
            listing.before_reading = files.download_photos
        return listing

    def _with_own_subtitles(self, rows: Iterator[Row], files: Holdings, request: Request) -> Iterator[Row]:
        from vltk.sources.subtitles import subtitles_beside, with_subtitles  # PyAV is slow to import

        request = replace(request, subtitles=request.subtitles or self.subtitles)
        names = (entry.location for entry in (*files.own_photos, *files.own_files))
        return with_subtitles(rows, subtitles_beside(names, request), Reader(files.places), request)

    def no_photos(self, request: Request, example: Row | None = None) -> VltkError:
        cure, noun = self.collection.how_to_obtain, self.collection.noun
        cure = f"{cure}, and give --from their folder or archive" if cure else "add them, or leave out --from"
        if request.from_ is None:
            return VltkError(f"The {noun} of {self.name} cannot be downloaded: {cure}.")
        first = f" (for {example.location}, {example.problem[1]})" if example and example.problem else ""
        return VltkError(f"{request.from_} has none of the {noun} of {self.name}{first}: {cure}.")

    def _find(self, finder: Finder, split: Split, request: Request) -> Callable[[str], list[Entry]]:
        archives = () if request.from_ else split.archives
        names_urls = self.by_url and self.collection.media == "image"
        return lambda photo: finder.find(stem(photo) if names_urls else photo, archives)

    def _splits_to_read(self, request: Request, files: Holdings) -> dict[str, Split]:
        """Those that the user has, or else all. Training goes last, and so loses a photo that is shared."""
        names = [name for name, split in self.splits.items() if files.owns(split.file)]
        if not names and self.unsplit and files.owns(self.unsplit):
            files.downloads_extras = False
            files.notes.append(f"No file in {request.from_} is named for a split, so all rows are of one.")
            return {"": Split(0, self.unsplit)}
        files.downloads_extras = not names
        if request.split:
            names = resolve_splits(request.split, self.splits)
        elif names and (absent := [name for name in self.splits if name not in names]):
            files.notes.append(
                f"Left out, because {request.from_} lacks them: the splits {', '.join(absent)}."
            )
        return {
            name: self.splits[name] for name in sorted(names or self.splits, key=lambda n: (n == TRAIN, n))
        }

    def _all_rows(self, files: Holdings, picks: Sequence[Pick]) -> Iterator[Row]:
        for at, pick in enumerate(picks):
            try:
                for row in self.rows(files, pick):
                    if pick.wants(row.location):
                        is_shared = any(row.location in earlier.chosen for earlier in picks[:at])
                        yield _placed(row, pick, is_shared, self.collection.url_of)
                if not (pick.chosen or pick.lacking or self._may_be_empty(pick, picks)):
                    raise ValueError(f"it has no rows for the split {pick.split or TRAIN}")
            except NOT_AS_PUBLISHED as error:
                raise not_as_published(files, self.name, error) from None
            if pick.chosen:
                yield from (row._replace(split=pick.split) for row in pick.lacking.values())

    def _may_be_empty(self, pick: Pick, picks: Sequence[Pick]) -> bool:
        """People keep parts of a video dataset, in a file that has all its splits."""
        others = [other for other in picks if other is not pick and other.file == pick.file]
        has_hope = any(other.chosen or other.lacking for other in others) or (
            others and pick is not picks[-1]
        )
        return pick.may_be_empty or (self.collection.media == "video" and bool(has_hope))


def _placed(row: Row, pick: Pick, is_shared: bool, url_of: Callable[[str], str] | None) -> Row:
    for _, example in row.examples:
        if "media" in example:
            example["media"] = [pick.location_of(photo) for photo in example["media"]]
        if is_shared:
            example["split"] = pick.split
    location = url_of(row.location) if url_of and not pick.is_local else pick.location_of(row.location)
    return row._replace(location=location, split=pick.split)


def source_of(editions: Sequence[Named], request: Request) -> Source:
    """The first edition, unless --from has the annotations of another alone."""
    dataset = editions[0]
    photos = dataset.collection
    identity = request.identity(
        dataset.name, "from_", *["subtitles", "subtitle_encoding"] * (photos.media == "video")
    )
    identity |= {"source": dataset.name}
    own = OwnCopy(request.from_, photos.media) if request.from_ else None

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        files = Holdings(own, obtain, is_limited=limit is not None)
        owned = (named for named in editions if any(files.owns(s.file) for s in named.splits.values()))
        if (edition := next(owned, dataset)) is not dataset:
            files.notes.append(
                f"{request.from_} has the annotations of {edition.name}, so its splits are used."
            )
        return edition.listing(request, files, limit)

    source = Source(dataset.name, identity, open_, collection=photos.name, media=photos.media)
    source = replace(source, has_clips=dataset.has_clips, subtitles=dataset.subtitles)
    if own:
        return replace(source, identity=identity | {"files": own.fingerprint()})
    if photos.how_to_obtain:
        raise dataset.no_photos(request)
    if cure := dataset.how_to_obtain:
        raise VltkError(
            f"The annotations of {dataset.name} cannot be downloaded: {cure}, and give it to --from."
        )
    names = resolve_splits(request.split, dataset.splits) if request.split else list(dataset.splits)
    return replace(
        source,
        published_counts={name: split.images for name, split in dataset.splits.items()},
        download_bytes=_download_bytes([dataset.splits[name] for name in names], photos.typical_bytes),
        is_on_sites=photos.url_of is not None,
        typical_bytes=photos.typical_bytes,
        partial_downloads=True,
    )


def _download_bytes(splits: Sequence[Split], typical_bytes: float) -> int:
    def still_needed(downloads: Iterable[Download | None]) -> float:
        return sum(download.size for download in set(downloads) if download and not download.path.exists())

    archives = still_needed(archive for split in splits for archive in split.archives)
    # An archive is downloaded whole only for at least half of its photos.
    photos = min(archives, 2 * (typical_bytes or PHOTO_BYTES) * sum(split.images for split in splits))
    return int(still_needed(split.file.download for split in splits) + photos)
