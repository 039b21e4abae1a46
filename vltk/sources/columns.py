"""Which column of a list is which, by its name or else by what it holds."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.progress import say
from vltk.sources.cells import as_boxes, as_hash, as_id, as_scalar, as_split, as_text, as_texts, printed_list
from vltk.sources.locations import IMAGE_NAME, URL, is_location, names_image, names_video
from vltk.sources.source import Request, Row
from vltk.sources.times import as_span, clip_name, is_time

Record = Mapping[str, Any]

SPLIT = re.compile(r"train|val|dev|test", re.IGNORECASE)
WORD = re.compile(r"[^\W\d]")
PROSE = re.compile(r"\w (?=\w*[a-z])\w++ \w|[^\W\x00-\xff]{3}")  # three words, or a script other than Latin
ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")  # as a spreadsheet saves a number of 12 digits or more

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
VIDEO_NAMES = ["videourl", "videolink", "videopath", "videofile", "videoname", "video", "vidname"]
VIDEO_ID_NAMES = ["videoid", "youtubeid", "ytid", "vid"]
TIME_ENDINGS = ("", "time", "seconds", "second", "sec", "secs", "s", "times", "timesec", "timestamp")
START_NAMES = [f"{word}{ending}" for word in ("start", "clipstart", "begin") for ending in TIME_ENDINGS]
END_NAMES = [f"{word}{ending}" for word in ("end", "clipend", "stop") for ending in TIME_ENDINGS]
KNOWN_NAMES = {
    *VIDEO_NAMES,
    *VIDEO_ID_NAMES,
    *START_NAMES,
    *END_NAMES,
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
    span: tuple[str, str] | None = None
    printed_lists: Sequence[str] = ()  # the columns of captions or answers whose lists have become text

    def row(self, record: Record) -> Row:
        """Raises `BadCell`."""
        if self.printed_lists:
            record = {**record, **{name: _unprinted(record.get(name)) for name in self.printed_lists}}
        question = self.question and as_text(record.get(self.question))
        location = as_text(record.get(self.location))
        source_id = as_id(record.get(self.source_id)) if self.source_id else ""
        span = as_span(*map(record.get, self.span)) if self.span else None
        if span and (not source_id or plain(self.source_id or "") in VIDEO_ID_NAMES):
            source_id = clip_name(source_id or location, span)
        captions: list[str] = []
        for name in self.captions:
            captions += as_texts(record.get(name))
        return Row(
            location,
            source_id,
            as_split(record.get(self.split)) if self.split else "",
            as_text(record.get(self.group)) if self.group else "",
            captions,
            [(question, as_texts(record.get(self.answers or "")))] if question else (),
            blur=as_boxes(record.get(self.blur)) if self.blur else (),
            hash=as_hash(record.get(self.hash)) if self.hash else "",
            extra={name: as_scalar(record.get(own)) for name, own in self.extra.items() if own}
            if self.extra
            else None,
            span=span,
        )


def _unprinted(cell: Any) -> Any:
    items = printed_list(cell.strip()) if isinstance(cell, str) else None
    return cell if items is None else items


def _prints_texts(cell: str) -> bool:
    return any(isinstance(item, str | dict) for item in printed_list(cell) or ())


class Sample:
    """The first records of the list at `where`."""

    def __init__(self, records: Sequence[Record], where: str) -> None:
        self._records, self._where = records, where
        self.names = list(dict.fromkeys(name for record in records for name in record))
        self._by_plain_name = {plain(name): name for name in reversed(self.names)}
        self.listed = ", ".join(map(repr, self.names))

    def is_of_videos(self, request: Request, *, urls: bool) -> bool:
        """Only if most rows plainly name a video, and none an image where the images would be looked for."""
        try:
            name = self._location(request, urls=urls)
        except VltkError:  # there is no one column of images, so a picture anywhere leaves it in doubt
            names = self.names
        else:
            names = [name] if urls or request.url_column or self._mostly(is_location, name) else self.names
        if any(names_image(text) for name in names for text in self._texts(name)):
            return False
        return any(self._mostly(names_video, name) or (urls and plain(name) in VIDEO_NAMES) for name in names)

    def columns(self, request: Request, *, urls: bool) -> Columns:
        """The list's images are `urls`, or else files."""
        location, is_video = self._location(request, urls=urls), request.media == "video"
        ids = ["clipid", *VIDEO_ID_NAMES, *ID_NAMES] if is_video else ID_NAMES
        source_id = self.choose(request.id_column, ids)
        span = self.span_columns(request) if is_video else None
        split = self.choose(None, SPLIT_NAMES)
        if split and plain(split) == "subset" and not self._mostly(SPLIT.match, split):
            split = None  # it names a topic or a source
        group = self.choose(request.group_by)
        question = self.choose(None, QUESTION_NAMES)
        blur, hash_ = self.choose(request.blur_column), self.choose(request.verify_hash)
        extra = {name: self.choose(name) for name in request.save_additional_columns or ()}
        numbered = [name for name in self.names if re.fullmatch(r"(caption|text|sentence)\d+", plain(name))]
        caption = self.choose(request.caption_column, () if numbered else CAPTION_NAMES)
        if not (caption or numbered or question):
            caption = self._guess_captions(
                taken={location, source_id, split, group, blur, hash_, *extra.values(), *(span or ())}
            )
        captions = [caption] if caption else numbered
        answers = self.choose(None, ANSWER_NAMES)
        lists = [name for name in (*captions, answers) if name and self._mostly(_prints_texts, name)]
        if source_id and (rounded := next(filter(ROUNDED.fullmatch, self._texts(source_id)), None)):
            say(f"A spreadsheet has rounded ids in {self._where}, as to {rounded}: save that column as text.")
        return Columns(
            location, captions, source_id, split, group, question, answers, blur, hash_, extra, span, lists
        )

    def _location(self, request: Request, *, urls: bool) -> str:
        if given := self.choose(request.url_column):
            return given
        if request.media != "video":
            return self._url_column() if urls else self._file_column()
        usual = VIDEO_NAMES + (URL_NAMES + FILE_NAMES if urls else FILE_NAMES + URL_NAMES)
        is_right: Callable[[str], object] = URL.match if urls else bool
        return (
            self._holding(lambda cell: names_video(cell) and is_right(cell), usual, "videos")
            or (self._holding(URL.match, usual, "videos") if urls else None)
            or self.choose(None, VIDEO_NAMES if urls else VIDEO_NAMES + VIDEO_ID_NAMES)
            or (self._url_column() if urls else self._file_column())
        )

    def span_columns(self, request: Request, taken: Collection[str] = ()) -> tuple[str, str] | None:
        """Times that go unnoticed would give each whole video the captions of all its clips.

        The columns that are `taken` have another meaning.
        """
        free = {plain(name) for name in self.names if name not in taken}
        start = self.choose(request.start_column, filter(free.__contains__, START_NAMES))
        end = self.choose(request.end_column, filter(free.__contains__, END_NAMES))
        for name in (name for name in (start, end) if name in taken):
            raise UsageError(f"The task reads the column {name!r}, so it cannot bound a clip: name another.")
        if start and end:
            return start, end
        cure = "name the clips' bounds, in seconds or clock times, with --start-column and --end-column"
        likely = [
            name for name in self.names if plain(name).startswith(("start", "begin")) and name not in taken
        ]
        if doubt := start or end or next((name for name in likely if self._mostly(is_time, name)), None):
            raise UsageError(
                f"{self._where} has the column {doubt!r}, but not a start and an end in known units: {cure}, "
                "or rename it to fetch whole videos."
            )
        if sum(name.isdigit() and self._mostly(is_time, name) for name in self.names) > 1:
            say(f"{self._where} has no header, so whole videos are fetched. For clips, {cure}.")
        return None

    def choose(self, given: str | None, usual: Iterable[str] = ()) -> str | None:
        """The column that the user named, or else the first that has one of the `usual` names."""
        if given is None:
            return next(self._present(usual), None)
        if given not in self.names and plain(given) not in self._by_plain_name:
            raise UsageError(f"{self._where} has no column {given!r}: its columns are {self.listed}.")
        return given if given in self.names else self._by_plain_name[plain(given)]

    def longest(self, name: str) -> int:
        return max(len(as_text(as_scalar(record.get(name)))) for record in self._records)

    def _url_column(self) -> str:
        if name := self._holding(URL.match, URL_NAMES + FILE_NAMES) or self.choose(None, URL_NAMES):
            return name
        command = f"vltk fetch FOLDER --captions {self._where}"
        raise VltkError(
            f"{self._where} has no column of http(s) URLs: if it names files, run `{command}`, "
            "and if it is a corpus, add --text."
        )

    def _file_column(self) -> str:
        without_extensions = [*FILE_NAMES, *ID_NAMES, "name", "1"]
        if name := self._holding(
            lambda cell: is_location(cell, IMAGE_NAME), FILE_NAMES + URL_NAMES
        ) or self.choose(None, without_extensions):
            return name
        raise VltkError(f"{self._where} has no file names in {self.listed}: name them with --url-column.")

    def _holding(
        self, is_image: Callable[[str], object], usual: list[str], what: str = "images"
    ) -> str | None:
        found = [name for name in self.names if self._mostly(is_image, name)]
        named = [name for name in self._present(usual) if name in found]
        return self._only(named[:1] or found, what, "--url-column")

    def _guess_captions(self, taken: set[str | None]) -> str | None:
        """Without a header any words will do. An unknown name needs prose, unlike a hash or a licence."""
        texts = [
            name
            for name in self.names
            if name not in taken
            and self._mostly((WORD if name.isdigit() or plain(name) == "label" else PROSE).search, name)
            and not self._mostly(is_location, name)
        ]
        phrases = [name for name in texts if self._mostly(lambda text: " " in text, name)]
        name = self._only(phrases or texts, "captions", "--caption-column")
        if name and not name.isdigit():
            say(f"Taking the captions in {self._where} from column {name!r}; --caption-column names another.")
        elif not name and not taken.issuperset(self.names):
            say(f"Found no captions among {self.listed} in {self._where}: --caption-column names them.")
        return name

    def _present(self, usual: Iterable[str]) -> Iterator[str]:
        return (self._by_plain_name[name] for name in usual if name in self._by_plain_name)

    def _texts(self, name: str) -> list[str]:
        return [text for record in self._records for text in as_texts(record.get(name))]

    def _mostly(self, test: Callable[[str], object], name: str) -> bool:
        texts = self._texts(name)
        return bool(texts) and 2 * sum(bool(test(text)) for text in texts) >= len(texts)

    def _only(self, candidates: list[str], what: str, option: str) -> str | None:
        if len(candidates) > 1:
            choices = " or ".join(map(repr, candidates))
            raise UsageError(f"The {what} in {self._where} could be column {choices}: choose with {option}.")
        return candidates[0] if candidates else None
