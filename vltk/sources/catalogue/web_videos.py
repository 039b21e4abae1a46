"""WebVid (Bain et al., 2021) and YT-Temporal (Zellers et al., 2021), from lists that the user has."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from vltk.sources.catalogue.holdings import File, Holdings
from vltk.sources.catalogue.named import Named, Pick, Split
from vltk.sources.catalogue.photos import Collection
from vltk.sources.catalogue.videos import YOUTUBE, YOUTUBE_BYTES, youtube_row
from vltk.sources.cells import as_text
from vltk.sources.columns import plain
from vltk.sources.delimited import BadRecord
from vltk.sources.files import Folder
from vltk.sources.lists import read_records
from vltk.sources.source import Request, Row

ANY_LIST = File("a .csv file", pattern=r"[^/]*\.csv")


def _splits(train: int, val: int) -> dict[str, Split]:
    return {
        split: Split(
            count, File(f"*_{split}.csv", pattern=rf"([^/]*[-_.])?{split}(idation)?([-_.][^/]*)?\.csv")
        )
        for split, count in (("train", train), ("val", val))
    }


def _records(files: Holdings, pick: Pick) -> Iterator[dict[str, str]]:
    """With the names of their columns as `plain` spells them."""
    for part in files.parts(pick.file):
        records: Iterable[Any] = files.csv_records(part)
        if isinstance(part.place, Folder):  # it may have been through a spreadsheet
            files.last_opened = part.location
            records = (record for _, record in read_records(part.place.path / part.name, Request()))
        for record in pick.until_full(records):
            if isinstance(record, BadRecord):
                raise ValueError(record.reason)
            yield {plain(name): as_text(cell) for name, cell in record.items()}


def _webvid_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    for record in _records(files, pick):
        video, caption = record["videoid"], record["name"]
        location = video if pick.is_local else record["contenturl"]
        yield Row(
            location, video, captions=[caption] * bool(caption), origins=[f"webvid:{video}"] * video.isdigit()
        )


def _temporal_rows(files: Holdings, pick: Pick) -> Iterator[Row]:
    return (youtube_row(record["videoid"]) for record in _records(files, pick))


WEBVID = Named(
    "webvid",
    _splits(10_700_000, 5000),
    _webvid_rows,
    Collection(media="video"),
    by_url=True,
    unsplit=ANY_LIST,
    how_to_obtain="they were withdrawn in 2024, so find a list of it that you are entitled to use",
)
YT_TEMPORAL = Named(
    "yt-temporal",
    _splits(20_000_000, 1000),
    _temporal_rows,
    replace(YOUTUBE, typical_bytes=YOUTUBE_BYTES),
    by_url=True,
    unsplit=ANY_LIST,
    subtitles="en",
    how_to_obtain="ask for its lists of video ids at https://rowanzellers.com/merlotreserve",
)
