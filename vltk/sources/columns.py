"""Which column of a list is which, by its name or else by what it holds."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.sources.cells import as_boxes, as_hash, as_scalar, as_text, as_texts
from vltk.sources.source import Request, Row

Record = Mapping[str, Any]

IMAGE_EXTENSIONS = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m"
IMAGE_NAME = re.compile(rf"\.(?:{IMAGE_EXTENSIONS})(?:#\d+)?$", re.IGNORECASE)  # Flickr adds `#0`
URL = re.compile(r"https?://", re.IGNORECASE)
SPLIT = re.compile(r"train|val|dev|test", re.IGNORECASE)
WORD = re.compile(r"[^\W\d]")
PROSE = re.compile(r"\w \w*[a-z]\w* \w|[^\W\x00-\xff]{3}")  # three words, or a script other than Latin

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
    blur: str | None
    hash: str | None
    extra: dict[str, str | None]  # by the name that the user gave

    def row(self, record: Record) -> Row:
        """Raises `BadCell`."""
        question = self.question and as_text(record.get(self.question))
        return Row(
            as_text(record.get(self.location)),
            as_text(record.get(self.source_id)) if self.source_id else "",
            as_text(record.get(self.split)).lower() if self.split else "",
            as_text(record.get(self.group)) if self.group else "",
            [text for name in self.captions for text in as_texts(record.get(name))],
            [(question, as_texts(record.get(self.answers or "")))] if question else (),
            blur=as_boxes(record.get(self.blur)) if self.blur else (),
            hash=as_hash(record.get(self.hash)) if self.hash else "",
            extra={name: as_scalar(record.get(own)) for name, own in self.extra.items() if own}
            if self.extra
            else None,
        )


class Sample:
    """The first records of the list at `where`."""

    def __init__(self, records: Sequence[Record], where: str) -> None:
        self._records, self._where = records, where
        self._names = list(dict.fromkeys(name for record in records for name in record))
        self._by_plain_name = {plain(name): name for name in reversed(self._names)}
        self._listed = ", ".join(map(repr, self._names))

    def columns(self, request: Request, *, urls: bool) -> Columns:
        """The list's images are `urls`, or else files."""
        location = self._choose(request.url_column) or (self._url_column() if urls else self._file_column())
        source_id = self._choose(request.id_column, ID_NAMES)
        split = self._choose(None, SPLIT_NAMES)
        if split and plain(split) == "subset" and not self._mostly(SPLIT.match, split):
            split = None  # it names a topic or a source
        group = self._choose(request.group_by)
        question = self._choose(None, QUESTION_NAMES)
        blur, hash_ = self._choose(request.blur_column), self._choose(request.verify_hash)
        extra = {name: self._choose(name) for name in request.save_additional_columns or ()}
        numbered = [name for name in self._names if re.fullmatch(r"(caption|text|sentence)\d+", plain(name))]
        caption = self._choose(request.caption_column, () if numbered else CAPTION_NAMES)
        if not (caption or numbered or question):
            caption = self._guess_captions(
                taken={location, source_id, split, group, blur, hash_, *extra.values()}
            )
        captions = [caption] if caption else numbered
        answers = self._choose(None, ANSWER_NAMES)
        return Columns(location, captions, source_id, split, group, question, answers, blur, hash_, extra)

    def _choose(self, given: str | None, usual: Iterable[str] = ()) -> str | None:
        if given is None:
            return next(self._present(usual), None)
        if given not in self._names and plain(given) not in self._by_plain_name:
            raise UsageError(f"{self._where} has no column {given!r}: its columns are {self._listed}.")
        return given if given in self._names else self._by_plain_name[plain(given)]

    def _url_column(self) -> str:
        if name := self._holding(URL.match, URL_NAMES + FILE_NAMES) or self._choose(None, URL_NAMES):
            return name
        command = f"vltk fetch FOLDER --captions {self._where}"
        raise VltkError(f"{self._where} has no column of http(s) URLs: if it names files, run `{command}`.")

    def _file_column(self) -> str:
        without_extensions = [*FILE_NAMES, *ID_NAMES, "name", "1"]
        if name := self._holding(is_location, FILE_NAMES + URL_NAMES) or self._choose(
            None, without_extensions
        ):
            return name
        raise VltkError(f"{self._where} has no file names in {self._listed}: name them with --url-column.")

    def _holding(self, is_image: Callable[[str], object], usual: list[str]) -> str | None:
        found = [name for name in self._names if self._mostly(is_image, name)]
        named = [name for name in self._present(usual) if name in found]
        return self._only(named[:1] or found, "images", "--url-column")

    def _guess_captions(self, taken: set[str | None]) -> str | None:
        """Without a header any words will do. An unknown name needs prose, unlike a hash or a licence."""
        texts = [
            name
            for name in self._names
            if name not in taken
            and self._mostly((WORD if name.isdigit() or plain(name) == "label" else PROSE).search, name)
            and not self._mostly(is_location, name)
        ]
        phrases = [name for name in texts if self._mostly(lambda text: " " in text, name)]
        name = self._only(phrases or texts, "captions", "--caption-column")
        if name and not name.isdigit():
            say(f"Taking the captions in {self._where} from column {name!r}; --caption-column names another.")
        elif not name and not taken.issuperset(self._names):
            say(f"Found no captions among {self._listed} in {self._where}: --caption-column names them.")
        return name

    def _present(self, usual: Iterable[str]) -> Iterator[str]:
        return (self._by_plain_name[name] for name in usual if name in self._by_plain_name)

    def _mostly(self, test: Callable[[str], object], name: str) -> bool:
        texts = [text for record in self._records for text in as_texts(record.get(name))]
        return bool(texts) and 2 * sum(bool(test(text)) for text in texts) >= len(texts)

    def _only(self, candidates: list[str], what: str, option: str) -> str | None:
        if len(candidates) > 1:
            choices = " or ".join(map(repr, candidates))
            raise UsageError(f"The {what} in {self._where} could be column {choices}: choose with {option}.")
        return candidates[0] if candidates else None
