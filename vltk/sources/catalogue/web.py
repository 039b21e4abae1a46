"""Photos from the web with their alt text: SBU, CC12M, COYO, DataComp, and a copy of CC3M's photos."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vltk.errors import VltkError
from vltk.sources.catalogue.holdings import File, Holdings, Reader, published
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import flickr_origin
from vltk.sources.downloads import Download, Obtain, Place, hub
from vltk.sources.files import Folder, Tar
from vltk.sources.gather import gather
from vltk.sources.lists import read_rows
from vltk.sources.source import LIST_OPTIONS, TRAIN, Listing, Request, Row, Source
from vltk.store.splits import resolve_splits

LIST_NAME = re.compile(r"\.(parquet|tsv(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)


def _enough(rows: Iterable[Row], limit: int | None) -> Iterator[Row]:
    """Stops with the last image of the limit, so that no later part of the list is downloaded."""
    locations = set()
    for row in rows:
        yield row
        if limit and not row.problem:
            locations.add(hash(row.location))
            if len(locations) == limit:
                return


@dataclass(frozen=True)
class UrlList:
    """A list in parts, which are read in the order of their names."""

    name: str
    images: int
    parts: Callable[[Obtain], Sequence[Download]]
    part_bytes: float  # of them all
    blur_column: str | None = None

    def source(self, request: Request) -> Source:
        if request.from_:
            return own_lists(self.name, request, self.blur_column)
        identity = request.identity(self.name, *LIST_OPTIONS) | {"source": self.name}

        def open_(limit: int | None, obtain: Obtain) -> Listing:
            return _listing(map(obtain, self.parts(obtain)), request, self.blur_column, limit)

        counts = {TRAIN: self.images}
        return Source(
            self.name,
            identity,
            open_,
            None,
            counts,
            download_bytes=int(self.part_bytes),
            partial_downloads=True,
        )


def own_lists(name: str, request: Request, blur_column: str | None = None) -> Source:
    assert request.from_
    identity = request.identity(name, "from_", *LIST_OPTIONS) | {"source": name}
    path = request.from_.absolute()
    folder = Folder(path if path.is_dir() else path.parent)
    if not (names := list(filter(LIST_NAME.search, folder.names())) if path.is_dir() else [path.name]):
        raise VltkError(f"{request.from_} has no .tsv or .parquet file: give --from the list of {name}.")
    return Source(
        name,
        identity | {"files": folder.fingerprint(names)},  # a checksum of 100 GB would take too long
        lambda limit, obtain: _listing([folder.path / n for n in names], request, blur_column, limit),
    )


def _listing(parts: Iterable[Path], request: Request, blur_column: str | None, limit: int | None) -> Listing:
    request = replace(request, blur_column=request.blur_column or blur_column)
    return gather(
        _enough((row for part in parts for row in read_rows(part, request, urls=True)), limit), limit
    )


@dataclass(frozen=True)
class Mirror:
    """pixparse's copy of the photos that were still there in 2023, as WebDataset tars."""

    name: str
    dataset: str
    splits: Mapping[str, tuple[int, int]]  # the images and the tars of each
    size: float

    def source(self, request: Request) -> Source:
        identity = request.identity(self.name) | {"source": f"{self.dataset}-wds"}

        def open_(limit: int | None, obtain: Obtain) -> Listing:
            places: dict[str, Place] = {}
            splits = resolve_splits(request.split, self.splits) if request.split else self.splits
            rows = (row for split in splits for row in _enough(self._rows(split, obtain, places), limit))
            listing = gather(rows, limit)
            listing.read = Reader(places)
            return listing

        counts = {split: images for split, (images, _) in self.splits.items()}
        return Source(self.name, identity, open_, None, counts, int(self.size), partial_downloads=True)

    def _rows(self, split: str, obtain: Obtain, places: dict[str, Place]) -> Iterator[Row]:
        for number in range(self.splits[split][1]):
            name, repository = f"{self.dataset}-{split}-{number:04d}.tar", f"{self.dataset}-wds"
            download = published(f"{hub()}/datasets/pixparse/{repository}/resolve/main/{name}", repository)
            tar = places[f"{name}/"] = Tar(obtain(download))
            members = dict.fromkeys(tar.names())
            for key in (member.removesuffix(".jpg") for member in members if member.endswith(".jpg")):
                caption = tar.read(f"{key}.txt").decode(errors="replace") if f"{key}.txt" in members else ""
                yield Row(f"{name}/{key}.jpg", key, split, captions=[caption.strip()] if caption else [])


def _coyo_parts(obtain: Obtain) -> list[Download]:
    name = "part-{:05d}-17da4908-939c-46e5-91d0-15f256041956-c000.snappy.parquet"
    folder = f"{hub()}/datasets/kakaobrain/coyo-700m/resolve/main/data"
    return [published(f"{folder}/{name.format(number)}", "coyo") for number in range(128)]


def _datacomp(name: str, repository: str, images: int) -> UrlList:
    def parts(obtain: Obtain) -> list[Download]:
        about = obtain(Download(f"{hub()}/api/datasets/mlfoundations/{repository}", f"{name}/about.json"))
        try:
            files = sorted(file["rfilename"] for file in json.loads(about.read_bytes())["siblings"])
        except (ValueError, LookupError, TypeError):
            raise VltkError(f"{about} does not list the parts of {name}: delete it, and try again.") from None
        folder = f"{hub()}/datasets/mlfoundations/{repository}/resolve/main"
        return [published(f"{folder}/{file}", name) for file in files if re.fullmatch(r"\w+\.parquet", file)]

    return UrlList(name, images, parts, 250 * images, blur_column="face_bboxes")


def _sbu_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    columns = (files.items(pick.file, column) for column in ("image_urls", "captions"))
    for url, caption in pick.until_full(zip(*columns, strict=True)):
        yield Row(url, captions=[caption.strip()], origins=flickr_origin(url))


def cc12m(request: Request) -> Source:
    """Google's list can no longer be downloaded."""
    if request.from_:
        return own_lists("cc12m", request)
    return Mirror("cc12m", "cc12m", {TRAIN: (10_968_539, 2176)}, 1.2e12).source(request)


_SBU = published(
    "https://www.cs.rice.edu/~vo9/sbucaptions/sbu-captions-all.tar.gz",
    "sbu",
    50e6,
    "3d145fb58fea5bf5680e71c82e93d336c1a06d726dbea7f7702d49f5bf2ff532",
)
SBU = Named("sbu", {TRAIN: Split(1_000_000, File("sbu-captions-all.json", _SBU))}, _sbu_rows, by_url=True)
CC3M_WDS = Mirror("cc3m-wds", "cc3m", {TRAIN: (2_905_954, 576), "validation": (13_443, 16)}, 290e9)
COYO = UrlList("coyo", 746_972_269, _coyo_parts, 135e9)
DATACOMP = _datacomp("datacomp", "datacomp_small", 12_800_000)
DATACOMP_1B = _datacomp("datacomp-1b", "datacomp_1b", 1_387_173_656)
