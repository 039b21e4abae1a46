"""What every source is asked, and what it answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from vltk.errors import UsageError, VltkError
from vltk.sources.downloads import Download as Download
from vltk.sources.downloads import Obtain as Obtain
from vltk.store.files import sha256_of

TRAIN = "train"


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


class Row(NamedTuple):
    """An image, and what is said about it."""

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


class Unreadable(Exception):
    """One file of a source cannot be read."""


@dataclass
class Listing:
    """A source's images, once each, in an order that never changes."""

    counts: Mapping[str, int]  # by split; under a limit, a count may stop at that limit
    rows: Callable[[str], Iterator[Row]]  # one split's
    read: Callable[[str], bytes] | None = None  # sent to the workers; None if the locations are URLs
    names_splits: bool = True
    notes: list[str] = field(default_factory=list)  # for the user
    problems: Mapping[str, int] = field(default_factory=dict)  # by split, the rows with nothing to fetch
    extra_types: Mapping[str, type] = field(default_factory=dict)  # over the whole source, whatever the limit
    media: Literal["image", "text"] = "image"  # a text row has examples only, and nothing to fetch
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

    def identity(self, what: str, *accepted: str) -> dict[str, Any]:
        """The options that were given, with a checksum for each file. Those not `accepted` are refused."""
        given = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}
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


def checksum(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file: save the list as one, and name that.")
    return f"sha256:{sha256_of(path)[:16]}"
