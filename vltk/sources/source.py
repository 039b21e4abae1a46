"""What every source is asked, and what it answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypedDict

from vltk.errors import UsageError, VltkError
from vltk.sources.downloads import Download as Download
from vltk.sources.downloads import Obtain as Obtain
from vltk.store.files import sha256_of

TRAIN = "train"
UNORDERED_IDS = "unordered_ids"  # in the details of a dataset whose listing lacks `has_ordered_ids`
NO_SUBTITLES = "none"  # as a language

Media = Literal["image", "video", "text"]
Cue = tuple[float, float, str]  # a subtitle's start and end in seconds, and its text
Read = Callable[[str], bytes | IO[bytes]]  # a file that may be large comes open. Raises `Unreadable`


class Boxes(TypedDict):
    boxes: list[list[float]]  # x0, y0, x1, y1 in 0..1
    labels: list[str]
    attributes: list[str] | None
    drawn_on: list[int]  # the width and height of the picture that the boxes were drawn on


class Example(TypedDict, total=False):
    """A row of a task's table, with that table's own columns beside these."""

    id: str  # the dataset's own
    split: str  # where it is not that of its image
    drawn_on: list[int]  # as in `Boxes`, for its `boxes`
    media: list[str]  # the locations of all its images in order, where it has several. The first carries it
    is_last: bool  # unless its row follows those of its other images, and carries it instead
    is_unplaced: bool  # its video is a secret of the test, and its row only carries it


class Row(NamedTuple):
    """An image, a video or a clip, and what is said about it."""

    location: str  # a URL, or whatever the listing's `read` takes
    source_id: str = ""
    split: str = ""  # empty where the source does not say
    group: str = ""
    captions: Sequence[str] = ()
    questions: Sequence[tuple[str, list[str]]] = ()  # each with its answers
    boxes: Boxes | None = None
    problem: tuple[str, str] | None = None  # a failure class and message, if there is nothing to fetch
    blur: Sequence[list[float]] = ()  # boxes, as x0, y0, x1, y1 in 0..1
    hash: str = ""  # that its bytes should have, in hex
    extra: dict[str, Any] | None = None  # other cells that the user wants kept
    origins: Sequence[str] = ()  # the picture's ids in the collections that share it: "coco:9", "vg:1"
    examples: Sequence[tuple[str, dict[str, Any]]] = ()  # each a table's name and an `Example`
    span: tuple[float, float] | None = None  # a clip's seconds in its video, half-open
    subtitles: Sequence[Cue] = ()  # on the clock of the whole video


class Unreadable(Exception):
    """One file of a source cannot be read."""


@dataclass
class Listing:
    """A source's images, once each, in a fixed order. A split's clips of a video are adjacent."""

    counts: Mapping[str, int]  # by split; under a limit, a count may stop at that limit
    rows: Callable[[str], Iterator[Row]]  # one split's
    read: Read | None = None  # sent to the workers; None if the locations are URLs
    names_splits: bool = True
    notes: list[str] = field(default_factory=list)  # for the user
    problems: Mapping[str, int] = field(default_factory=dict)  # by split, the rows with nothing to fetch
    extra_types: Mapping[str, type] = field(default_factory=dict)  # over the whole source, whatever the limit
    media: Media = "image"  # a text row has examples only, and nothing to fetch
    has_clips: bool = False
    divides_videos: bool = False  # whether some video's clips are in several splits
    has_ordered_ids: bool = True  # whether its examples' ids sort as their rows stood
    # Called once before any `read`, with the locations that this run needs, to download their archives.
    before_reading: Callable[[Iterable[str]], None] | None = None

    def images(self, splits: Iterable[str]) -> int:
        return sum(self.counts.get(split, 0) - self.problems.get(split, 0) for split in splits)


@dataclass(frozen=True)
class Source:
    name: str
    identity: dict[str, Any]  # all that decides its rows, with a fingerprint of the files they come from
    open: Callable[[int | None, Obtain], Listing]  # given the limit
    default_limit: int | None = None
    # Where opening it means downloading, these give the estimate that comes first.
    published_counts: Mapping[str, int] | None = None
    download_bytes: int = 0
    collection: str = (
        ""  # that its pictures come from, if datasets share it. Only then does it lend or borrow
    )
    partial_downloads: bool = False  # under a limit, it downloads only the part that it needs
    media: Media = "image"
    # What is known of its videos before it is opened, so that a missing program is reported at once.
    has_clips: bool = False
    is_on_sites: bool = False
    typical_bytes: float = 0  # of a stored sample, where that is far from the usual
    subtitles: str = "en"  # the language to ask a site for, unless the user names another


@dataclass(frozen=True)
class Request:
    """The options of `fetch` that sources read. None means not given."""

    split: str | None = None
    from_: Path | None = None
    captions: Path | None = None
    boxes: Path | None = None
    seed: int | None = None
    encoding: str | None = None
    url_column: str | None = None
    caption_column: str | None = None
    id_column: str | None = None
    group_by: str | None = None
    blur_column: str | None = None
    verify_hash: str | None = None
    save_additional_columns: Sequence[str] | None = None
    text: bool | None = None  # the source is a text corpus
    media: str | None = None  # what a list or folder is of, where that is not to be found out
    start_column: str | None = None
    end_column: str | None = None
    subtitles: str | None = None  # their language
    subtitle_encoding: str | None = None  # where it is not `encoding`

    def identity(self, what: str, *accepted: str) -> dict[str, Any]:
        """The options that were given, with a checksum for each file. Those not `accepted` are refused."""
        given = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}
        given.pop("media", None)  # the dataset is the same whether that was given or found
        identity: dict[str, Any] = {}
        for name, value in given.items():
            option = name.rstrip("_")
            if name not in (*accepted, "split"):
                raise UsageError(f"--{option.replace('_', '-')} does not apply to {what}: leave it out.")
            if not isinstance(value, Path):
                identity[option] = value
            elif not value.exists():
                raise VltkError(f"{value} does not exist: check the path given to --{option}.")
            elif name != "from_":
                identity[option] = checksum(value)
        return identity


LIST_OPTIONS = (
    *("encoding", "url_column", "caption_column", "id_column", "group_by"),
    *("blur_column", "verify_hash", "save_additional_columns"),
)
VIDEO_LIST_OPTIONS = (
    *(option for option in LIST_OPTIONS if option != "blur_column"),
    *("start_column", "end_column", "subtitles", "subtitle_encoding"),
)


def checksum(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file: save the list as one, and name that.")
    return f"sha256:{sha256_of(path)[:16]}"
