"""VALSE (Parcalabescu et al., 2022), SugarCrepe (Hsieh et al., 2023) and Winoground (Thrush et al., 2022)."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from vltk.errors import VltkError
from vltk.sources.catalogue.holdings import Entry, Holdings, OwnCopy, Reader
from vltk.sources.catalogue.named import NOT_AS_PUBLISHED
from vltk.sources.files import Matcher
from vltk.sources.gather import gather
from vltk.sources.source import Listing, Obtain, Request, Row, Source

Record = Mapping[str, Any]

TEST = "test"
VALID_VOTES = 2  # of VALSE's three annotators, for the caption
COCO_NAME = re.compile(r"(?:COCO_\w+_)?(\d{12})\.jpg")


def valse(record: Record) -> dict[str, Any]:
    """An item that too few annotators upheld has no foil."""
    foil = record["foil"] if record["mturk"]["caption"] >= VALID_VOTES else None
    return {"media": [record["image_file"]], "caption": record["caption"], "foil": foil}


def sugarcrepe(record: Record) -> dict[str, Any]:
    return {"media": [record["filename"]], "caption": record["caption"], "foil": record["negative_caption"]}


def winoground(record: Record) -> dict[str, Any]:
    texts = {"caption": record["caption_0"], "foil": record["caption_1"]}
    return {"media": [record["image_0"], record["image_1"]], **texts, "subset": record.get("collapsed_tag")}


@dataclass(frozen=True)
class Probe:
    name: str
    sign: str  # a key that only its records have
    example: Callable[[Record], dict[str, Any]]
    wanted: str
    splits = (TEST,)

    def source(self, request: Request) -> Source:
        identity = request.identity(self.name, "from_")
        if request.from_ is None:
            raise VltkError(f"{self.name} is not downloaded: give --from a folder with {self.wanted}.")
        own = OwnCopy(request.from_)

        def open_(limit: int | None, obtain: Obtain) -> Listing:
            files = Holdings(own, obtain, is_limited=False)
            try:
                listing = gather(self._rows(files), limit)
            except NOT_AS_PUBLISHED as error:
                raise VltkError(
                    f"{files.last_opened} is not as {self.name} publishes it ({error!r}): get a whole copy."
                ) from None
            if not listing.images([TEST]):
                lacking = "photos" if listing.counts else "annotations"
                raise VltkError(
                    f"{request.from_} lacks the {lacking}: give --from a folder with {self.wanted}."
                )
            listing.read = Reader(files.places)
            return listing

        return Source(self.name, identity | {"source": self.name, "files": own.fingerprint()}, open_)

    def _rows(self, files: Holdings) -> Iterator[Row]:
        # An archive and what was unpacked from it count once.
        photos = {PurePosixPath(entry.name).name: entry.location for entry in files.own_photos}
        matcher = Matcher(photos)
        by_name = {PurePosixPath(entry.name).name: entry for entry in files.own_files}
        for _, entry in sorted(by_name.items()):
            for example in self._examples(files, entry):
                rows = [matcher.locate(_photo(name)) for name in example.pop("media")]
                rows = [row._replace(location=photos.get(row.location, row.location)) for row in rows]
                if len(rows) > 1:
                    example["media"] = [row.location for row in rows]
                yield rows[0]._replace(examples=[("foils", example)])
                yield from rows[1:]

    def _examples(self, files: Holdings, entry: Entry) -> Iterator[dict[str, Any]]:
        """A file of items by id is one subset, and others have the same ids."""
        path = PurePosixPath(entry.name)
        items: Iterator[tuple[Any, Any, dict[str, str]]]
        if path.suffix == ".jsonl":
            items = ((record.get("id"), record, {}) for record in files.json_lines(entry))
        elif path.suffix == ".json":
            items = (
                (f"{path.stem}-{key}", record, {"subset": path.stem}) for key, record in files.pairs(entry)
            )
        else:
            return
        for number, (key, record, subset) in enumerate(items):
            if not (number or (isinstance(record, dict) and self.sign in record)):
                return
            if (example := self.example(record))["foil"] is not None:
                yield {"id": str(key), **example, **subset}


def _photo(name: str) -> Row:
    found = COCO_NAME.fullmatch(name)
    return Row(name, name, TEST, origins=[f"coco:{int(found[1])}"] if found else ())


VALSE = Probe("valse", "mturk", valse, "the JSON files of github.com/Heidelberg-NLP/VALSE and their photos")
SUGARCREPE = Probe(
    "sugarcrepe",
    "negative_caption",
    sugarcrepe,
    "the JSON files of github.com/RAIVNLab/sugar-crepe and val2017",
)
WINOGROUND = Probe(
    "winoground",
    "caption_0",
    winoground,
    "examples.jsonl and images.zip, from facebook/winoground on the Hub",
)
