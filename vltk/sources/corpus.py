"""Plain text as a source: an example for each line, or for each record of a file with a column of text."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from vltk.errors import VltkError
from vltk.sources.cells import as_text
from vltk.sources.columns import PROSE, plain
from vltk.sources.files import Folder
from vltk.sources.lists import explaining, open_text, read_records
from vltk.sources.locations import IMAGE_EXTENSIONS
from vltk.sources.source import TRAIN, Listing, Obtain, Request, Row, Source, checksum
from vltk.sources.text import lines_of
from vltk.store.splits import VALIDATION_NAMES

COMPRESSED = r"(\.(gz|bz2|xz|zst))?$"
LINES = re.compile(rf"\.(txt|text|tokens|raw){COMPRESSED}", re.IGNORECASE)
RECORDS = re.compile(rf"\.(parquet|jsonl?|ndjson|csv|tsv){COMPRESSED}", re.IGNORECASE)
NOTES = re.compile(r"\.(md|pdf|log)$", re.IGNORECASE)
SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({TRAIN}|test|{'|'.join(VALIDATION_NAMES)})(?![a-z])")
MEDIA_IN_TEXT = re.compile(rf"://|www\.|\w\.\w+/|\.({IMAGE_EXTENSIONS}|mp4|webm|avi|mkv)\b|\t", re.IGNORECASE)
MEDIA_COLUMN = re.compile("url|uri|link|src|file|path|image|img|photo|picture|video|clip")
SAMPLE = 200
MOST_WITH_MEDIA = 0.2  # prose mentions an address now and then; a list has one on nearly every line


def is_corpus(path: Path, request: Request) -> bool:
    """Only where nothing hints at a list, whose faults must be reported as a list's. --text settles it."""
    if request.url_column or ".json" in path.suffixes:  # one JSON object may have to be read whole
        return False
    with explaining(path, request):
        if RECORDS.search(path.name):
            records = [r for _, r in islice(read_records(path, request), SAMPLE) if isinstance(r, Mapping)]
            names = {plain(name) for record in records for name in record}
            if "text" not in names or any(map(MEDIA_COLUMN.search, names)):
                return False
            texts = [" ".join(map(as_text, record.values())) for record in records]
        elif LINES.search(path.name):
            texts = [text for _, text in islice(_texts(path, request), SAMPLE)]
        else:
            return False
    with_media = sum(bool(MEDIA_IN_TEXT.search(text)) for text in texts)
    return with_media <= MOST_WITH_MEDIA * len(texts) < sum(bool(PROSE.search(text)) for text in texts)


def files_in(folder: Path) -> list[Path]:
    """A folder's files of text, if it has nothing else that they could be about."""
    for path in folder.rglob("*.*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not (
            is_hidden or any(kind.search(path.name) for kind in (LINES, RECORDS, NOTES)) or path.is_dir()
        ):
            return []
    return [folder / name for name in Folder(folder).names() if LINES.search(name) or RECORDS.search(name)]


def source(paths: Sequence[Path], request: Request, name: str = "") -> Source:
    paths = sorted(set(map(Path.absolute, paths)))
    identity = request.identity("a text corpus", "text", "encoding", "caption_column")
    identity.pop("text", None)  # guessed or said, it is the same dataset
    named = {path: found[1] for path in paths if (found := SPLIT_IN_NAME.search(path.name.lower()))}
    splits = named if TRAIN in named.values() else {}
    identity |= {"source": "text", "list": " ".join(checksum(path) + splits.get(path, "") for path in paths)}

    def rows(split: str) -> Iterator[Row]:
        for path in (path for path in paths if splits.get(path, TRAIN) == split):
            with explaining(path, request):
                for number, text in _texts(path, request):
                    yield Row(f"{path.name}:{number}", examples=[("text", {"text": text})])

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        present = sorted({splits.get(path, TRAIN) for path in paths})
        counts = Counter(split for split in present for _ in islice(rows(split), limit))
        return Listing(counts, rows, names_splits=bool(splits), media="text")

    return Source((name or paths[0].name).partition(".")[0], identity, open_)


def _texts(path: Path, request: Request) -> Iterator[tuple[int, str]]:
    if not RECORDS.search(path.name):
        with open_text(path, request) as file:
            yield from ((number, text) for number, line in lines_of(file) if (text := line.strip()))
        return
    column = plain(request.caption_column or "text")
    for number, record in read_records(path, request):
        if not isinstance(record, Mapping):
            raise VltkError(f"Row {number} of {path} is {record.reason}: repair it.")
        if not (cells := [cell for name, cell in record.items() if plain(name) == column]):
            raise VltkError(f"Row {number} of {path} has no {column!r}: name its text with --caption-column.")
        if text := as_text(cells[0]):
            yield number, text
