"""One file of rows with a task's columns: which column is which, and what each row says."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.sources.buildings import check_episode
from vltk.sources.cells import BadCell, as_id, as_list, as_scalar, as_split, as_text, as_texts
from vltk.sources.columns import FILE_NAMES, URL_NAMES, VIDEO_ID_NAMES, VIDEO_NAMES, Record, Sample, plain
from vltk.sources.delimited import SAMPLE_LINES, BadRecord
from vltk.sources.lists import explaining, read_records
from vltk.sources.locations import is_location, names_video
from vltk.sources.source import Media, Request
from vltk.sources.task_cells import TaskColumns
from vltk.sources.times import Span, as_span
from vltk.store.shards import EXTRA

ID_NAMES = ["questionid", "identifier", "exampleid", "pairid", "qid", "id"]
IMAGE_NAMES = [*FILE_NAMES, "images", *URL_NAMES]
VIDEO_COLUMNS = [*VIDEO_NAMES, *VIDEO_ID_NAMES]
LONGEST_GROUP_NAME = 500  # longer cells are documents, vectors or encoded pictures
ONE_OF_TWO = re.compile(r"(image|img|photo|picture|file|path|url)+[012ab](url|path|file)?|.*(left|right).*")


@dataclass(frozen=True)
class Entry:
    where: str
    locations: list[str]
    split: str
    group: str
    example: dict[str, Any]
    fault: str = ""
    clip: Span | None = None


class RowFile:
    def __init__(self, path: Path, request: Request, wanted: TaskColumns) -> None:
        self.path, self._request, self._wanted = path, request, wanted
        with explaining(path, request):
            sample = [one for _, one in islice(self._records(), SAMPLE_LINES) if isinstance(one, Mapping)]
        if not sample:
            raise VltkError(f"{path} has no rows: check that it is the right file.")
        self._sample = Sample(sample, str(path))
        self._columns = wanted.among(self._sample.names)
        self._images = self._image_columns(sample)
        self._id = self._sample.choose(request.id_column, ID_NAMES)
        self._group = self._sample.choose(request.group_by)
        self.split = self._sample.choose(None, ["split"])
        self._extra = {name: self._sample.choose(name) for name in request.save_additional_columns or ()}
        lacking = [name for name in wanted.inputs if name not in self._columns]
        self.media = self._media_of(sample)
        is_cut = self.media == "video" and not wanted.has_span
        self._clip = self._sample.span_columns(request, [*chain(*self._columns.values())]) if is_cut else None
        for name in lacking or [self.media] * (not self._images and wanted.images != 0):
            raise self._no_column(name)

    def require_targets(self) -> None:
        """Without them its rows can only be predicted. The one box of a row is its `target`."""
        for name in self._wanted.targets:
            if name not in self._columns and name != "target":
                raise self._no_column(name)

    def _no_column(self, name: str) -> UsageError:
        return UsageError(
            f"{self.path} has no column {name!r} among {self._sample.listed}: "
            f"{self._wanted.task} needs a header with {self._wanted.expected}."
        )

    def spare_columns(self) -> list[str]:
        """Those that the task does not read, and whose cells could name a group."""
        read = [*self._images, self._id, self.split, *chain(*self._columns.values())]
        return [
            name
            for name in self._sample.names
            if name not in read and self._sample.longest(name) <= LONGEST_GROUP_NAME
        ]

    def entries(self) -> Iterator[Entry]:
        with explaining(self.path, self._request):
            for number, record in self._records():
                where = f"{self.path.name}:{number}"
                try:
                    yield self._entry(where, record)
                except BadCell as error:
                    yield Entry(where, [], self._split_of(record), "", {}, str(error))

    def _split_of(self, record: Record | BadRecord) -> str:
        return "" if isinstance(record, BadRecord) else as_split(record.get(self.split or ""))

    def _entry(self, where: str, record: Record | BadRecord) -> Entry:
        if isinstance(record, BadRecord):
            raise BadCell(record.reason)
        cells, images = [record.get(name) for name in self._images], self._wanted.images
        locations = as_texts(cells if images == 1 or len(cells) != 1 else as_list(cells[0]))
        if len(locations) != (max(len(locations), 1) if images is None else images):
            raise BadCell(f"it names {len(locations)} images, not {images or 1}")
        identifier, group = as_id(record.get(self._id or "")), as_text(record.get(self._group or ""))
        example = self._wanted.example(record, self._columns) | ({"id": identifier} if identifier else {})
        if self._wanted.table == "paths":
            check_episode(example, len(locations))
        if self._extra:
            example[EXTRA] = {
                name: as_id(as_scalar(record.get(own or ""))) or None for name, own in self._extra.items()
            }
        clip = as_span(*map(record.get, self._clip)) if self._clip else None
        if clip and self._wanted.has_steps and not (self._request.start_column and self._request.end_column):
            raise UsageError(
                f"{where} has a start and an end, which could be a step's or a clip's. {self._wanted.task} "
                f"needs a row for each video, with {self._wanted.expected}: write those, or to cut clips, "
                "from whose start the times then count, give `vltk fetch` --start-column and --end-column."
            )
        return Entry(where, locations, self._split_of(record), group, example, "", clip)

    def _records(self) -> Iterator[tuple[int, Record | BadRecord]]:
        spellings = [spelt for own in self._wanted.spellings.values() for spelt in own]
        return read_records(self.path, self._request, spellings)

    def _image_columns(self, sample: Sequence[Record]) -> list[str]:
        if self._wanted.images == 0:
            return []
        others = [
            name for name in self._sample.names if not any(name in own for own in self._columns.values())
        ]
        holding = [name for name in others if any(is_location(as_text(one.get(name))) for one in sample)]
        two = [name for name in holding or others if ONE_OF_TWO.fullmatch(plain(name))]
        if self._wanted.images != 1 and len(two) == 2:
            return sorted(two, key=plain)  # left before right, and 1 before 2
        known = VIDEO_COLUMNS + IMAGE_NAMES if self._wanted.needs_video else IMAGE_NAMES + VIDEO_COLUMNS
        usual = [name for name in known if name in map(plain, holding or others)]
        named = self._sample.choose(self._request.url_column, usual)
        return [named] if named else holding if len(holding) == (self._wanted.images or 1) else []

    def _media_of(self, sample: Sequence[Record]) -> Media:
        if self._wanted.images == 0:
            return "text"
        cells = [text for name in self._images for one in sample if (text := as_text(one.get(name)))]
        seems_so = 2 * sum(map(names_video, cells)) > len(cells) or any(
            plain(name) in VIDEO_COLUMNS for name in self._images
        )
        is_video = self._request.media == "video" if self._request.media else seems_so
        return "video" if is_video or self._wanted.needs_video else "image"
