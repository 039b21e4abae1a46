"""What the datasets of videos share: where the videos are, and which file is which."""

import re
from typing import Any

from vltk.sources.catalogue.photos import Collection
from vltk.sources.cells import as_text
from vltk.sources.source import Row
from vltk.sources.times import clip_name

YOUTUBE_BYTES, CLIP_BYTES = 60e6, 4e6  # of a typical instructional video at 720p, and of a clip from one


def youtube_url(video: str) -> str:
    return f"https://www.youtube.com/watch?v={video}"


def youtube_id(name: str) -> str:
    """By default, yt-dlp names a file `Its title [id]`."""
    return found[1] if (found := re.search(r"\[([\w-]{11})\]$", name)) else name


YOUTUBE = Collection(id_of=youtube_id, media="video", url_of=youtube_url)


def youtube_row(video: str, **said: Any) -> Row:
    return Row(video, video, origins=[f"youtube:{video}"], **said)


def clip_row(video: str, start: Any, end: Any, clip_id: Any = "", **said: Any) -> Row:
    span = float(start), float(end)
    return Row(video, as_text(clip_id) or clip_name(video, span), group=video, span=span, **said)
