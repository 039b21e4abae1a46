"""The collections of photos that several datasets share, and finding a photo in them by its id."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vltk.sources.catalogue.frame_folders import frame_folders
from vltk.sources.catalogue.holdings import Entry, Holdings, published
from vltk.sources.downloads import Download
from vltk.sources.locations import IMAGE_NAME, VIDEO_NAME
from vltk.sources.source import Media, Row


@dataclass(frozen=True)
class Collection:
    name: str = ""  # as in the first origin of its photos, if datasets share them
    id_of: Callable[[str], str | None] = str  # from a file's name without its extension
    folder: str = ""  # a pattern in the paths of its own photos, which win over others of the same name
    how_to_obtain: str = ""  # where there is nothing to download
    media: Media = "image"
    typical_bytes: float = 0  # of a video
    url_of: Callable[[str], str] | None = None  # from an id, where that is what the annotations give
    frame_rate: int = 0  # if its videos may be folders of frames
    lookalikes: str = ""  # a pattern in the paths of pictures that have its photos' names, and are not them

    @property
    def noun(self) -> str:
        return "videos" if self.media == "video" else "photos"

    @property
    def ending(self) -> re.Pattern[str]:
        return VIDEO_NAME if self.media == "video" else IMAGE_NAME

    def is_genuine(self, entry: Entry) -> bool:
        return not (self.lookalikes and re.search(self.lookalikes, entry.location, re.IGNORECASE))


def stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def coco_id(name: str) -> str | None:
    """The 2014 and 2017 editions have the same photos under the same ids, so either will do."""
    found = re.fullmatch(r"(?:COCO_[a-z]+201\d_)?(\d{12})", name)
    return str(int(found[1])) if found else None


def coco_row(image_id: int | str, flickr_url: str = "", **said: Any) -> Row:
    return Row(str(image_id), str(image_id), origins=[f"coco:{image_id}", *flickr_origin(flickr_url)], **said)


def flickr_origin(name: str) -> list[str]:
    """Flickr names a file for the photo's id, and then perhaps a secret and a size."""
    found = re.match(r"\d+(?=[_.]|$)", name.rpartition("/")[2])
    return [f"flickr:{found[0]}"] if found else []


def flickr_row(photo_id: str, **said: Any) -> Row:
    return Row(photo_id, photo_id, origins=flickr_origin(photo_id), **said)


def unit_box(corners: Sequence[float], size: Sequence[float]) -> list[float]:
    """From x0, y0, x1, y1 in pixels. Many published boxes overrun their picture a little."""
    return [min(max(value / side, 0.0), 1.0) for value, side in zip(corners, [*size, *size], strict=True)]


def corners_of(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, x + width, y + height]


COCO_HOST = "https://s3.amazonaws.com/images.cocodataset.org"  # its own name has no valid certificate
COCO_MASKS = r"(annotations|panoptic|stuff|mask).*\.png$"
COCO = Collection("coco", coco_id, "coco|201[457]", lookalikes=COCO_MASKS)
COCO_ZIPS = {
    name: published(f"{COCO_HOST}/zips/{name}.zip", "coco", size, sha256)
    for name, size, sha256 in [
        ("train2014", 13.6e9, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
        ("val2014", 6.7e9, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
        ("test2015", 13.3e9, "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca"),
    ]
}
COCO_TRAIN, COCO_VAL = [COCO_ZIPS["train2014"]], [COCO_ZIPS["val2014"]]
COCO_ALL = [*COCO_TRAIN, *COCO_VAL]

GENOME = Collection("vg", lambda name: name.removeprefix("v7w_"), "VG_100K|genome|v7w|visual7w")
GENOME_ZIPS = [
    published(f"https://cs.stanford.edu/people/rak248/VG_100K_2/{name}", "visual-genome", size)
    for name, size in [("images.zip", 9.8e9), ("images2.zip", 5.5e9)]
]

FLICKR30K = Collection(
    "flickr",
    folder="flickr",
    how_to_obtain="ask for Flickr30k's at https://forms.illinois.edu/sec/229675",
)
OPEN_IMAGES = Collection("openimages", lambda name: name if re.fullmatch(r"[0-9a-f]{16}", name) else None)


class Finder:
    """It looks among the user's photos or, failing that, in archives that are opened only when needed."""

    def __init__(self, collection: Collection, files: Holdings) -> None:
        self._collection, self._files = collection, files
        self._own = self._by_id(filter(collection.is_genuine, files.own_photos))
        if collection.frame_rate:
            files.places |= (places := frame_folders(files.own_photos, collection.frame_rate))
            entries = (
                Entry(prefix, place, name) for prefix, place in places.items() for name in place.names()
            )
            self._own = self._by_id(entries) | self._own
        self._downloaded: dict[Download, dict[str, list[Entry]]] = {}
        self.has_own = bool(self._own)

    def find(self, photo_id: str, archives: Sequence[Download]) -> list[Entry]:
        """More than one entry means that different files could be the photo."""
        for archive in archives:
            if archive not in self._downloaded:
                self._downloaded[archive] = self._by_id(self._files.photos_in(archive))
            if found := self._downloaded[archive].get(photo_id):
                return found[:1]
        if len(found := self._own.get(photo_id, [])) < 2:
            return found
        likely = [entry for entry in found if re.search(self._collection.folder, entry.location, re.I)]
        return list({entry.size: entry for entry in reversed(likely or found)}.values())

    def _by_id(self, entries: Iterable[Entry]) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in entries:
            if self._collection.ending.search(entry.name) and (
                photo_id := self._collection.id_of(stem(entry.name))
            ):
                found.setdefault(photo_id, []).append(entry)
        return found
