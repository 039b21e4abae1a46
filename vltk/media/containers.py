"""Opening a stranger's video file: only known containers, only its own bytes, only for so long."""

import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from vltk.errors import VltkError
from vltk.media.failures import BadMedia
from vltk.media.images import HEIF_BRANDS, MAX_PIXELS

# FFmpeg's readers, and the extension for each. It has hundreds more, among them playlists and
# scripts that open other files and URLs.
EXTENSIONS = {
    "mov": "mp4",
    "matroska": "mkv",
    "avi": "avi",
    "flv": "flv",
    "mpegts": "ts",
    "mpeg": "mpg",
    "ogg": "ogv",
    "asf": "wmv",
    "gif": "gif",
}
VIDEO_SUFFIXES = frozenset(
    f".{name}" for name in (*EXTENSIONS.values(), "webm", "mov", "m4v", "3gp", "mpeg", "m2ts", "mts")
) - {".gif"}  # in a folder, a GIF is a picture
# Of processor time, so that a slow disk or a sleeping laptop does not make a good file fail.
PATIENCE_SECONDS = 120.0
MATROSKA, MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


class BadVideo(BadMedia):
    """A file that gives no frames.

    `failure` is `not_video`, `no_video_stream`, `unsupported_codec`, `corrupt_video`, `too_large`,
    `too_slow` or, for a clip, `bad_span`.
    """


@dataclass(frozen=True)
class FileRange:
    """Bytes within a larger file, such as a tar's member."""

    path: Path
    offset: int
    size: int


VideoSource = bytes | BinaryIO | str | os.PathLike[str] | FileRange  # an open file must be able to seek


def file_range(source: str | os.PathLike[str] | FileRange) -> FileRange:
    path = source.path if isinstance(source, FileRange) else Path(source)
    if not path.exists():
        raise VltkError(f"{path} is gone: put it back, or run the command that made it again.")
    if not path.is_file():  # a pipe or a device may never end
        raise BadVideo("not_video", "not a regular file")
    if not isinstance(source, FileRange):
        return FileRange(path, 0, path.stat().st_size)
    if source.offset + source.size > path.stat().st_size:
        raise VltkError(f"{path} ends early: delete it and run the command that made it again.")
    return source


@contextmanager
def address_of(source: VideoSource) -> Iterator[str]:
    """A name that FFmpeg in another process takes for these bytes alone, whatever the file is called."""
    if isinstance(source, str | os.PathLike | FileRange):
        place = file_range(source)
        yield f"subfile,,start,{place.offset},end,{place.offset + place.size},,:file:{place.path.absolute()}"
        return
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    file.seek(0)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "video").open("wb") as copy:
            shutil.copyfileobj(file, copy)
        yield f"file:{Path(folder, 'video')}"


class VideoFile:
    """The file object that FFmpeg reads. Reading is also where a loop inside FFmpeg can be stopped."""

    def __init__(self, source: VideoSource) -> None:
        self._file: BinaryIO
        if isinstance(source, str | os.PathLike | FileRange):
            place = file_range(source)
            self._file, self._offset, self.size = place.path.open("rb", buffering=0), place.offset, place.size
        else:
            self._file = io.BytesIO(source) if isinstance(source, bytes) else source
            self._offset, self.size = 0, self._file.seek(0, os.SEEK_END)
        self._is_borrowed = self._file is source
        self._position = 0
        self.renew_patience()
        self.head = self.read(1024)

    def renew_patience(self) -> None:
        self._deadline = time.thread_time() + PATIENCE_SECONDS

    def check_patience(self) -> None:
        if time.thread_time() > self._deadline:
            raise BadVideo("too_slow", f"{PATIENCE_SECONDS:g} seconds of work gave nothing")

    def read(self, count: int) -> bytes:
        self.check_patience()
        if not 0 <= self._position < self.size:
            return b""
        self._file.seek(self._offset + self._position)
        data = self._file.read(min(count, self.size - self._position))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def release(self) -> None:
        """Not named `close`, which PyAV would call with each container."""
        if not self._is_borrowed:
            self._file.close()

    def open(self, *, trust_header: bool = False) -> InputContainer:
        """With `trust_header`, FFmpeg decodes nothing to learn what an MP4's or WebM's header tells."""
        if self.head.startswith((*HEIF_BRANDS, b"ftypavif"), 4):
            raise BadVideo("not_video", "a still picture, not a video")
        limits = {"format_whitelist": ",".join(EXTENSIONS), "protocol_whitelist": "none"}
        # For the frames that FFmpeg decodes while it opens a file, and throws away.
        options = {"threads": "1", "max_pixels": str(MAX_PIXELS), "skip_loop_filter": "all"}
        if trust_header and (self.head.startswith(b"ftyp", 4) or self.head.startswith(MATROSKA)):
            limits |= {"probesize": "2048", "codec_whitelist": "none"}
        self.seek(0)
        try:
            return av.open(self, "r", options=options, container_options=limits, metadata_errors="replace")
        except av.FFmpegError as error:
            if self.head.startswith((b"ftyp", b"moov", b"mdat"), 4) or self.head.startswith(MATROSKA):
                raise BadVideo("corrupt_video", "its header is damaged or missing") from error
            raise BadVideo("not_video", _describe(self.head)) from error

    def promised_size(self) -> int:
        """The size that an AVI's or Matroska's header gives, or 0. Live recordings give none."""
        if self.head.startswith(b"RIFF"):
            return int.from_bytes(self.head[4:8], "little") % 0xFFFFFFFF
        if self.head.startswith(MATROSKA) and (start := self.head.find(MATROSKA_SEGMENT, 0, 256)) > 0:
            field = self.head[start + 4 : start + 12] or b"\xff"
            length = 9 - field[0].bit_length()  # the first set bit tells the number's length in bytes
            unknown = (1 << 7 * length) - 1
            return (int.from_bytes(field[:length]) & unknown) % unknown
        return 0


def format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


@contextmanager
def damage_as_bad_video() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise BadVideo("corrupt_video", f"damaged data ({error.strerror})") from error


def _describe(head: bytes) -> str:
    text = head.lower()
    if b"<html" in text or b"<!doctype html" in text:
        return "a web page, not a video"
    if text.startswith((b"#extm3u", b"ffconcat")) or b"<mpd" in text:
        return "a playlist, not a video"
    if head.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return "a still picture, not a video"
    return f"not a known video format (it begins {head[:8]!r})" if head else "an empty file"
