"""The many spellings of an image's original id."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from vltk.sources.cells import as_id

ENDING = re.compile(r"(\.(jpe?g|png|webp|np[yz]))+$")
# COCO_val2014_000000000007, flickr30k_000000001234, vg_000000000001, and vltk's own coco:7.
NUMBERED = re.compile(r"(coco|vg|gqa|flickr)(?:\d+k)?[_:](?:[a-z]+\d*_)?(\d+)")
SAME_AS = {"gqa": "vg"}  # GQA's numbers are Visual Genome's


def plain_id(text: str) -> str:
    """`coco:7` where the text names its collection, `7` for a bare number, or else the name itself."""
    name = ENDING.sub("", as_id(text).lower().replace("\\", "/"))
    if numbered := NUMBERED.fullmatch(name.rpartition("/")[2]):
        return f"{SAME_AS.get(numbered[1], numbered[1])}:{int(numbered[2])}"
    name = re.sub(r"^(nlvr2|gqa)_", "", name)
    return name.lstrip("0") or "0" if name.isdecimal() else name


def number_of(plain: str) -> str | None:
    """The bare number of an id that names its collection."""
    return numbered[2] if (numbered := NUMBERED.fullmatch(plain)) else None


def spellings(source_id: str | None, location: str | None, origins: Iterable[str]) -> Iterator[str]:
    """The ids by which a file may name a dataset's image, the surest first."""
    location = (
        urlsplit(location).path if location and location.startswith(("http://", "https://")) else location
    )
    names = [name for name in (source_id, location) if name]
    own = [plain_id(name) for name in (*names, *(name.rpartition("/")[2] for name in names))]
    # Not the numbers of its other origins: Visual Genome's image 9 is not COCO's.
    numbers = list(filter(None, map(number_of, own)))
    yield from map(plain_id, origins)
    # Beside a name such as COCO_val2014_000000000007.jpg, another number is only the list's own.
    yield from (name for name in own if not (numbers and name.isdecimal()))
    yield from numbers
