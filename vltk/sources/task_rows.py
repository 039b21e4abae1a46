"""Files of rows with a task's columns as a source. Their images or videos are URLs, or files in a folder."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from vltk.errors import UsageError, VltkError
from vltk.sources import class_folders
from vltk.sources.cells import MATCHED_EXACTLY, line_place, near_twins
from vltk.sources.corpus import SPLIT_IN_NAME
from vltk.sources.files import Folder, Matcher
from vltk.sources.gather import gather
from vltk.sources.locations import URL
from vltk.sources.row_files import Entry, RowFile
from vltk.sources.source import TRAIN, Listing, Obtain, Request, Row, Source, checksum
from vltk.sources.task_cells import POINTS_INTO, TaskColumns, readings
from vltk.sources.times import clip_name
from vltk.sources.url_list import find_lists

EXPORTED_AS_LINES = ("translations", "glue")  # the tables whose predictions may go without their ids
LONGEST_NAME = 255  # to ask a file system about a longer one is an error


def source(names: Sequence[str], request: Request, wanted: TaskColumns) -> Source:
    """`names` are the files of rows, or else the folder of images, whose rows are in --captions."""
    if len(names) == 1 and Path(names[0]).expanduser().is_dir():
        if not request.captions and wanted.table == class_folders.TABLE:
            return class_folders.source(Path(names[0]).expanduser(), request)
        if not request.captions:
            raise UsageError(f"--task reads a file of rows with {wanted.expected}: name it with --captions.")
        paths, base = [request.captions], Path(names[0]).expanduser()
    else:
        paths = sorted(set(map(Path.absolute, find_lists(names))))
        base = paths[0].parent
    accepted = ["captions"] * (paths == [request.captions])
    accepted += ["encoding", "url_column", "id_column", "group_by", "save_additional_columns"]
    files = [RowFile(path, request, wanted) for path in paths]
    if files[0].media == "video":
        accepted += [
            "subtitles",
            "subtitle_encoding",
            *["start_column", "end_column"] * (not wanted.has_span),
        ]
    identity = request.identity(f"the rows of {wanted.task}", *accepted)
    rows = Rows(files, wanted, Folder(base.resolve()), request)
    identity |= {"source": "rows", "task": wanted.task, **rows.identity()}
    return Source(paths[0].name.partition(".")[0], identity, rows.open, media=rows.media)


def _ascend(ids: Iterable[tuple[str, str]]) -> bool:
    """Within each split."""
    latest: dict[str, list[str]] = {}
    for split, identifier in ids:
        if (place := line_place(identifier)) < latest.get(split, []):
            return False
        latest[split] = place
    return True


class Rows:
    """The files are read twice: first for all that only the whole of them can tell."""

    def __init__(
        self, files: Sequence[RowFile], wanted: TaskColumns, folder: Folder, request: Request
    ) -> None:
        self._files, self._wanted, self._folder, self._request = files, wanted, folder, request
        self.media = files[0].media
        named = {
            one.path: found[1] for one in files if (found := SPLIT_IN_NAME.search(one.path.name.lower()))
        }
        self._splits = named if TRAIN in named.values() and len(files) > 1 else {}
        self.locations: dict[str, str] = {}  # each with the file or URL that it means
        self._readings: dict[str, list[str]] = {}  # by column, the ways in which all its cells can be read
        ids: Counter[tuple[str, str]] = Counter()  # each split may count from 1
        labels: dict[str, None] = {}
        self._with_steps: dict[Hashable, str] = {}  # where each video's steps are
        sound, fault = 0, ""
        for entry in self._entries():
            fault = fault or (entry.fault and f"{entry.where} is not, since {entry.fault}")
            sound += not entry.fault
            if "id" in entry.example:
                ids[entry.split, entry.example["id"]] += 1
            self.locations |= {location: location for location in entry.locations}
            self._note_readings(entry)
            self._note_steps(entry)
            if wanted.table in ("classification", "glue"):
                labels[entry.example.get("label", "")] = None
            elif wanted.task in MATCHED_EXACTLY:
                labels |= dict.fromkeys(entry.example.get("answers", ()))
        if not sound:
            raise VltkError(f"No row is one for {wanted.task} ({fault}): repair them.")
        doubled = [name for (_, name), count in ids.items() if count > 1]  # perhaps they are the images'
        self._has_ids = bool(ids) and not doubled
        needs_order = self._has_ids and wanted.table in EXPORTED_AS_LINES
        self._has_ordered_ids = not needs_order or (len(ids) == sound and _ascend(ids))
        self._notes = [
            f"The id {name!r} is in several rows, so the rows' numbers are the ids." for name in doubled[:1]
        ]
        self._notes += near_twins(labels)
        self._are_urls = bool(self.locations) and all(map(URL.match, self.locations))
        self._problems: dict[str, tuple[str, str]] = {}
        self._subtitles: dict[str, str] = {}  # the file beside each video
        if self.locations and not self._are_urls:
            self._find_files()

    def identity(self) -> dict[str, Any]:
        lists = " ".join(checksum(one.path) + self._splits.get(one.path, "") for one in self._files)
        found = sorted({name for cell, name in self.locations.items() if cell not in self._problems})
        found += [self._subtitles[name] for name in found if name in self._subtitles]
        return {"list": lists} | ({} if self._are_urls else {"files": self._folder.fingerprint(found)})

    def open(self, limit: int | None, obtain: Obtain) -> Listing:
        rows = self._rows()
        if self._subtitles:
            from vltk.sources.subtitles import with_subtitles

            rows = with_subtitles(rows, self._subtitles, self._folder.read, self._request)
        listing = replace(gather(rows, limit if self._wanted.images == 1 else None), media=self.media)
        listing.notes += self._notes
        listing.has_ordered_ids = self._has_ordered_ids
        if self._are_urls or not self.locations:
            return listing
        return replace(listing, read=self._folder.open if self.media == "video" else self._folder.read)

    def _entries(self) -> Iterator[Entry]:
        for one in self._files:
            split = self._splits.get(one.path, TRAIN) if self._splits else ""
            yield from (replace(entry, split=entry.split or split) for entry in one.entries())

    def _note_readings(self, entry: Entry) -> None:
        """Positions that count from 1 would be taken for the next choice, so any that cannot be is fatal."""
        for name in POINTS_INTO.keys() & entry.example.keys():
            possible = readings(entry.example[name], entry.example.get(POINTS_INTO[name], ()))
            self._readings[name] = [way for way in self._readings.get(name, possible) if way in possible]
            if not self._readings[name]:
                raise VltkError(
                    f"The {name} {entry.example[name]!r} in {entry.where} is not one of its "
                    f"{POINTS_INTO[name]}: give each as its text, its letter, or its position from 0."
                )

    def _note_steps(self, entry: Entry) -> None:
        """All that a row does not list is background, so a second row would contradict the first."""
        if not entry.example.get("steps"):
            return
        asked = entry.example["labels"] if "labels" in self._wanted.inputs else ()
        first = self._with_steps.setdefault((*entry.locations, entry.clip, *asked), entry.where)
        if first != entry.where:
            raise VltkError(
                f"{first} and {entry.where} both have steps of {entry.locations[0]}: put all of a video's "
                "in one row, with | between the items of steps, starts and ends."
            )

    def _position(self, name: str, entry: Entry) -> int:
        possible = readings(entry.example[name], entry.example[POINTS_INTO[name]])
        position, *others = {possible[way] for way in self._readings[name]}
        if others:
            raise VltkError(
                f"The {name} {entry.example[name]!r} in {entry.where} could be its "
                f"{' or its '.join(self._readings[name])}: give the column in a form that is only one."
            )
        return position

    def _find_files(self) -> None:
        """The folder is searched only for paths that do not lead straight to a file in it."""
        inside = [one for one in self.locations if not {"..", "/"} & set(PurePosixPath(one).parts)]
        direct = [
            one
            for one in inside
            if len(one.encode(errors="replace")) < LONGEST_NAME and (self._folder.path / one).is_file()
        ]
        is_direct = len(direct) == len(self.locations) and self.media != "video"
        names = direct if is_direct else self._folder.names()
        matcher = Matcher(names, self.media)
        if self.media == "video":
            from vltk.sources.subtitles import subtitles_beside  # PyAV is slow to import

            self._subtitles = subtitles_beside(names, self._request)
        for cell in self.locations:
            row = matcher.locate(Row(cell))
            self.locations[cell] = row.location
            self._problems |= {cell: row.problem} if row.problem else {}
        if len(self._problems) == len(self.locations):
            raise VltkError(
                f"None of the {self.media}s, such as {min(self.locations)}, is in {self._folder.path}: "
                f"name their folder, as in `vltk fetch FOLDER --captions {self._files[0].path} "
                f"--task {self._wanted.task}`."
            )

    def _rows(self) -> Iterator[Row]:
        for number, entry in enumerate(self._entries(), 1):
            if entry.fault:
                yield Row(entry.where, split=entry.split, problem=("bad_row", entry.fault))
                continue
            identifier = entry.example.get("id", f"row-{number}") if self._has_ids else str(number)
            example = entry.example | {"id": identifier, "split": entry.split}
            for name in POINTS_INTO.keys() & example.keys():
                example[name] = self._position(name, entry)
            locations = [self.locations[cell] for cell in entry.locations]
            example |= {"media": locations} if len(locations) > 1 else {}
            examples = [(self._wanted.table, example)]
            group = entry.group or (locations[0] if len(locations) > 1 else "")  # a pair is held out whole
            for at, cell in enumerate(entry.locations):
                name = clip_name(locations[at], entry.clip) if entry.clip else ""
                row = Row(locations[at], name, entry.split, group, span=entry.clip)
                yield row._replace(problem=self._problems.get(cell), examples=[] if at else examples)
            if not locations:
                yield Row(f"row {number}", "", entry.split, group, examples=examples)
