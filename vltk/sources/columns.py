"""Which column of a list is which, by its name or else by what it holds."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.sources.source import Request, Row

Record = Mapping[str, Any]

IMAGE_EXTENSIONS = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m"
IMAGE_NAME = re.compile(rf"\.(?:{IMAGE_EXTENSIONS})(?:#\d+)?$", re.IGNORECASE)  # Flickr adds `#0`
URL = re.compile(r"https?://", re.IGNORECASE)

# As `plain` spells them, the likeliest first.
URL_NAMES = [
    *("imageurl", "imgurl", "photourl", "photoimageurl", "url", "cocourl", "contenturl"),
    *("imageurls", "urls", "imagelink", "link", "src", "uri"),
]
FILE_NAMES = [
    *("filename", "file", "imagepath", "imgpath", "path", "filepath", "imagefile", "imagename"),
    *("image", "img", "photo", "picture"),
]
ID_NAMES = ["imageid", "cocoid", "imgid", "photoid", "id", "uid", "sampleid", "key"]
CAPTION_NAMES = [
    *("caption", "captions", "text", "sentence", "sentences"),
    *("alttext", "alt", "description", "comment", "title"),
]
QUESTION_NAMES, ANSWER_NAMES, SPLIT_NAMES = ["question"], ["answers", "answer"], ["split", "subset"]
KNOWN_NAMES = {
    *URL_NAMES,
    *FILE_NAMES,
    *ID_NAMES,
    *CAPTION_NAMES,
    *QUESTION_NAMES,
    *ANSWER_NAMES,
    *SPLIT_NAMES,
}


def plain(name: str) -> str:
    """`Image URL`, `image_url` and `imageUrl` are one name."""
    return re.sub(r"[\W_]+", "", name).casefold()


def is_location(cell: str) -> bool:
    cell = cell.strip()
    return "\t" not in cell and bool(URL.match(cell) or (IMAGE_NAME.search(cell) and "://" not in cell))


@dataclass(frozen=True)
class Columns:
    location: str
    captions: list[str]
    source_id: str | None
    split: str | None
    group: str | None
    question: str | None
    answers: str | None

    def row(self, record: Record) -> Row:
        question = self.question and as_text(record.get(self.question))
        return Row(
            as_text(record.get(self.location)),
            as_text(record.get(self.source_id)) if self.source_id else "",
            as_text(record.get(self.split)).lower() if self.split else "",
            as_text(record.get(self.group)) if self.group else "",
            [text for name in self.captions for text in _texts(record.get(name))],
            [(question, _texts(record.get(self.answers or "")))] if question else (),
        )


def find_columns(sample: Sequence[Record], request: Request, where: str, *, urls: bool) -> Columns:
    """The columns of the list whose first records are `sample`. Its images are `urls`, or else files."""
    names = list(dict.fromkeys(name for record in sample for name in record))
    by_plain_name = {plain(name): name for name in reversed(names)}
    found = ", ".join(map(repr, names))

    def usual(candidates: Iterable[str]) -> list[str]:
        return [by_plain_name[name] for name in candidates if name in by_plain_name]

    def choose(given: str | None, candidates: Iterable[str] = ()) -> str | None:
        if given is None:
            return next(iter(usual(candidates)), None)
        if given not in names and plain(given) not in by_plain_name:
            raise UsageError(f"{where} has no column {given!r}: its columns are {found}.")
        return given if given in names else by_plain_name[plain(given)]

    def cells(name: str) -> list[str]:
        return [text for record in sample for text in _texts(record.get(name))]

    def locates(name: str) -> bool:
        texts = cells(name)
        return 2 * sum(bool(URL.match(text) if urls else is_location(text)) for text in texts) > len(texts)

    def only(candidates: list[str], what: str, option: str) -> str | None:
        if len(candidates) > 1:
            choices = " or ".join(map(repr, candidates))
            raise UsageError(f"The {what} in {where} could be column {choices}: choose with {option}.")
        return candidates[0] if candidates else None

    location = choose(request.url_column)
    location = location or next(filter(locates, usual(URL_NAMES + FILE_NAMES if urls else FILE_NAMES)), None)
    location = location or only(list(filter(locates, names)), "images", "--url-column")
    location = location or choose(None, URL_NAMES if urls else [*FILE_NAMES, *ID_NAMES, "name"])
    if location is None and urls:
        raise VltkError(
            f"{where} has no column of http(s) URLs: if it names files, run "
            f"`vltk fetch FOLDER --captions {where}`."
        )
    if location is None:
        raise VltkError(f"{where} has no column of file names among {found}: name it with --url-column.")

    source_id, split = choose(request.id_column, ID_NAMES), choose(None, SPLIT_NAMES)
    group, question, answers = (
        choose(request.group_by),
        choose(None, QUESTION_NAMES),
        choose(None, ANSWER_NAMES),
    )
    numbered = [name for name in names if re.fullmatch(r"(caption|text|sentence)\d+", plain(name))]
    caption = choose(request.caption_column, () if numbered else CAPTION_NAMES)
    if not (caption or numbered or question):
        free = [
            name for name in names if name not in (location, source_id, split, group) and not locates(name)
        ]
        texts = [name for name in free if any(character.isalpha() for character in "".join(cells(name)))]
        prose = [name for name in texts if 2 * sum(" " in text for text in cells(name)) >= len(cells(name))]
        caption = only(prose or texts[: len(texts) == 1], "captions", "--caption-column")
    return Columns(location, [caption] if caption else numbered, source_id, split, group, question, answers)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.rstrip("\0").strip()
    if isinstance(value, float) and value.is_integer():  # pandas does this to a column with a gap in it
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell


def _texts(value: Any) -> list[str]:
    """A cell holds one text, a list of them, or a list of objects as VQA's and Karpathy's files have."""
    if isinstance(value, list):
        return [text for part in value for text in _texts(part)]
    if isinstance(value, dict):
        value = next((value[name] for name in ("raw", "caption", "text", "answer") if name in value), None)
    return [text] if (text := as_text(value)) else []
