"""The one path from a video file to upright RGB frames, chosen by time."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple, Self

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from vltk.media.containers import (
    EXTENSIONS,
    BadVideo,
    VideoFile,
    VideoSource,
    damage_as_bad_video,
    format_name,
)
from vltk.media.decoding import Seeker, Timed, picture_stream_of
from vltk.media.timeline import Timeline, scan, sound_stream_of

WIDEST_PIXEL = 4  # a pixel aspect beyond this is a mistake in the file
NEARLY_SQUARE = 0.01  # what rounding a size leaves in the pixel aspect is not worth resampling for


@dataclass(frozen=True)
class VideoInfo:
    """Sizes are those of the upright picture with square pixels."""

    duration: float  # seconds, to the end of the last frame
    width: int
    height: int
    rate: float  # frames a second, on average
    has_sound: bool
    codec: str
    extension: str  # the container's usual one, whatever the file was called


class Frame(NamedTuple):
    seconds: float  # when it appears, which is at or before the time that was asked for
    pixels: np.ndarray  # uint8 [height, width, 3]


@dataclass(frozen=True)
class Geometry:
    """How stored frames become the picture that a player shows."""

    width: int  # with square pixels, before turning
    height: int
    transposed: bool
    flipped_rows: bool
    flipped_columns: bool

    @classmethod
    def of(cls, frame: av.VideoFrame, pixel_aspect: Fraction | None) -> Self:
        stretch = float(pixel_aspect or 1)
        if abs(stretch - 1) < NEARLY_SQUARE or not 1 / WIDEST_PIXEL <= stretch <= WIDEST_PIXEL:
            stretch = 1
        # A stored point (x, y) is shown at (a x + c y, b x + d y). Asking `frame.side_data` for the
        # matrix would make a reference cycle, and keep the frame in memory until a collection.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist() if matrix else (1, 0, 0, 0, 1)
        flips = (b < 0, c < 0) if abs(b) > abs(a) else (d < 0, a < 0)
        return cls(max(round(frame.width * stretch), 1), frame.height, abs(b) > abs(a), *flips)

    def scaled(self, short_side: int | None) -> tuple[int, int]:
        """Width and height before turning. Nothing is enlarged."""
        scale = min(short_side / min(self.width, self.height), 1) if short_side else 1
        return round(self.width * scale), round(self.height * scale)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.transpose(1, 0, 2) if self.transposed else pixels
        rows, columns = (-1 if flipped else 1 for flipped in (self.flipped_rows, self.flipped_columns))
        return np.ascontiguousarray(pixels[::rows, ::columns])


class Video:
    """An open video, for one thread and one iteration at a time. Everything here raises `BadVideo`.

    Opening reads through the file once, without decoding, and keeps 24 bytes for each frame. The `timeline`
    of an earlier opening spares that.
    """

    def __init__(self, source: VideoSource, timeline: Timeline | None = None) -> None:
        self.source = source
        with ExitStack() as stack, damage_as_bad_video():
            self._file = VideoFile(source)
            stack.callback(self._file.release)
            self.container = stack.enter_context(self._file.open(trust_header=True))
            self.stream = picture_stream_of(self.container)
            self.timeline = timeline or scan(self.container, self.stream)
            self._refuse_if_cut_short()
            self._seeker = stack.enter_context(closing(Seeker(self._file, self.stream, self.timeline)))
            self.close = stack.pop_all().close
        self._header_size = self.stream.width, self.stream.height
        self._converter = VideoReformatter()
        self._geometry: Geometry | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def duration(self) -> float:
        return self.timeline.duration

    @property
    def geometry(self) -> Geometry:
        """That of the first frame: a stream may change size as it goes, and callers want one."""
        if self._geometry is None:
            [(_, first)] = self._decoded([0])
            self._geometry = self._geometry_of(first)
        return self._geometry

    @cached_property
    def info(self) -> VideoInfo:
        width, height = self.geometry.scaled(None)[:: -1 if self.geometry.transposed else 1]
        rate = len(self.timeline.seconds) / (self.duration - float(self.timeline.seconds[0]))
        has_sound = sound_stream_of(self.container) is not None
        extension = "webm" if b"webm" in self._file.head[:64] else EXTENSIONS[format_name(self.container)]
        codec = self.stream.codec_context.codec.canonical_name
        return VideoInfo(self.duration, width, height, rate, has_sound, codec, extension)

    def check(self) -> VideoInfo:
        """`info`, once keyframes from the middle and the end have decoded too."""
        info, timeline = self.info, self.timeline
        keys = timeline.seconds[np.isin(timeline.packet_of, timeline.keys)]
        if timeline.is_stamped and len(keys) > 1:
            list(self.frames([keys[len(keys) // 2], keys[-1]], short_side=16))
        return info

    def frames(self, times: Sequence[float] | np.ndarray, short_side: int | None = None) -> Iterator[Frame]:
        """The frame on screen at each of `times`, which must not fall. Memory holds one at a time.

        Times that share a frame share its array.
        """
        numbers, repeats = np.unique(self.frame_numbers(times), return_counts=True)
        if self._geometry is None and len(numbers):
            # The header's size is nearly always the first frame's, which then need not be decoded.
            with closing(self._decoded(numbers.tolist())) as decoded:
                first = next(decoded)
                if (first[1].width, first[1].height) == self._header_size or numbers[0] == 0:
                    self._geometry = self._geometry_of(first[1])
                    yield from self._converted(chain([first], decoded), repeats, self._geometry, short_side)
                    return
        geometry = self.geometry
        yield from self._converted(self._decoded(numbers.tolist()), repeats, geometry, short_side)

    def frame_numbers(self, times: Sequence[float] | np.ndarray) -> np.ndarray:
        seconds = np.asarray(times, float)
        if np.isnan(seconds).any() or (seconds[1:] < seconds[:-1]).any():
            raise ValueError("The times of frames must be numbers in rising order.")
        return self.timeline.frames_at(seconds)

    def _decoded(self, numbers: list[int]) -> Generator[Timed, None, None]:
        self._file.renew_patience()
        with damage_as_bad_video():
            for timed in self._seeker.frames(numbers):
                yield timed
                self._file.renew_patience()

    def _converted(
        self, decoded: Iterator[Timed], repeats: np.ndarray, geometry: Geometry, short_side: int | None
    ) -> Iterator[Frame]:
        width, height = geometry.scaled(short_side)
        for (seconds, frame), count in zip(decoded, repeats.tolist(), strict=True):
            with damage_as_bad_video():
                rgb = self._converter.reformat(frame, width, height, "rgb24", threads=1)
            yield from repeat(Frame(seconds, geometry.upright(rgb.to_ndarray())), count)

    def _geometry_of(self, frame: av.VideoFrame) -> Geometry:
        aspect = self.stream.sample_aspect_ratio or self.stream.codec_context.sample_aspect_ratio
        return Geometry.of(frame, aspect)

    def _refuse_if_cut_short(self) -> None:
        promised, index = self._file.promised_size(), self.stream.index_entries
        if len(index) and format_name(self.container) == "mov":
            promised = index[len(index) - 1].pos + index[len(index) - 1].size
        if promised > self._file.size:
            raise BadVideo("corrupt_video", f"cut short, at {self._file.size:,} of {promised:,} bytes")


def probe_video(source: VideoSource) -> VideoInfo:
    """What a video is, from its packets and its first frame."""
    with Video(source) as video:
        return video.info


def check_video(source: VideoSource) -> VideoInfo:
    with Video(source) as video:
        return video.check()


def even_times(count: int, start: float, end: float) -> np.ndarray:
    """The middles of `count` equal parts of a span."""
    return start + (np.arange(count) + 0.5) * (end - start) / count


def sample_frames(
    source: VideoSource, count: int, span: tuple[float, float] | None = None, short_side: int | None = None
) -> list[Frame]:
    """`count` frames, evenly spread over the video or over a span of it in seconds."""
    with Video(source) as video:
        start, end = span or (0, video.duration)
        if not 0 <= start < min(end, video.duration):
            raise BadVideo("bad_span", f"{start:g} to {end:g} s is not within its {video.duration:g} s")
        return list(video.frames(even_times(count, start, min(end, video.duration)), short_side))
