"""Getting chosen frames out of a decoder with the least work that leaves every pixel the same."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.frame import PictureType
from av.video.stream import VideoStream

from vltk.media.containers import BadVideo, VideoFile
from vltk.media.images import MAX_PIXELS
from vltk.media.timeline import TOLERANCE, Timeline, packets_of

SEEK_PACKETS = 100  # passing over fewer costs less than a seek
# A frame that these mark as no reference is needed by no other. HEVC's mark holds only within a layer.
SKIPS_SAFELY = ("h264",)

Timed = tuple[float, av.VideoFrame]


class Astray(Exception):
    """The file's index or timestamps do not lead to the frame that they promise."""


def picture_stream_of(container: InputContainer) -> VideoStream:
    """The first moving picture, ready to decode on one core: callers run a video on each."""
    streams = [each for each in container.streams.video if Disposition.attached_pic not in each.disposition]
    if not streams:
        raise BadVideo("no_video_stream", "sound only" if container.streams.audio else "it has no picture")
    stream = streams[0]
    if not (decoder := stream.codec_context):
        raise BadVideo("unsupported_codec", "FFmpeg has no decoder for its picture")
    if decoder.width * decoder.height > MAX_PIXELS:
        raise BadVideo("too_large", f"more than {MAX_PIXELS:,} pixels in a frame")
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    return stream


def read_only(stream: av.stream.Stream) -> None:
    for other in stream.container.streams:
        other.discard = Discard.default if other.index == stream.index else Discard.all


def decode_in_order(file: VideoFile, timeline: Timeline) -> Generator[Timed, None, None]:
    """Every frame from the start, which asks nothing of the file's index."""
    with file.open() as container:
        stream = picture_stream_of(container)
        read_only(stream)
        packets = chain(packets_of(container, [stream]), [None])
        frames = chain.from_iterable(map(stream.codec_context.decode, packets))
        for frame, expected in zip(frames, timeline.seconds.tolist(), strict=False):
            file.check_patience()
            stamp = frame.pts if timeline.is_stamped else None
            yield expected if stamp is None else timeline.seconds_of(stamp), frame


def on_screen(frames: Iterator[Timed], times: Iterable[float]) -> Iterator[Timed]:
    """For each of the rising `times`, the last of `frames` that has appeared by then."""
    shown, coming = next(frames, None), None
    if shown is None:
        raise BadVideo("corrupt_video", "none of its frames can be decoded")
    for seconds in times:
        while shown[0] < seconds - TOLERANCE and (coming := coming or next(frames, None)):
            if coming[0] > seconds + TOLERANCE:
                break
            shown, coming = coming, None
        yield shown


class Seeker:
    """Decodes from the keyframe before each wanted frame up to that frame, and nothing else."""

    def __init__(self, file: VideoFile, stream: VideoStream, timeline: Timeline) -> None:
        self.file, self.stream, self.timeline = file, stream, timeline
        self._packets: Iterator[tuple[int, av.Packet]] = iter(())
        self._last_read: int | None = None
        read_only(stream)

    def close(self) -> None:
        """The paused reader refers back to this, which would keep the decoder's memory until a collection."""
        self._packets = iter(())

    def frames(self, numbers: Sequence[int]) -> Iterator[Timed]:
        """The frames with these rising numbers."""
        times = self.timeline.seconds[list(numbers)].tolist()
        done = 0
        with suppress(Astray, av.FFmpegError):  # if the data are at fault, the plain way fails too
            for timed in self._by_seeking(numbers) if self.timeline.is_stamped else ():
                yield timed
                done += 1
        if done < len(times):
            self._last_read, position = None, self.file.tell()
            try:
                with closing(decode_in_order(self.file, self.timeline)) as every_frame:
                    yield from on_screen(every_frame, times[done:])
            finally:
                self.file.seek(position)  # where the first container believes it to be

    def _by_seeking(self, numbers: Sequence[int]) -> Iterator[Timed]:
        for first, run in self._runs(numbers):
            times = self.timeline.seconds[run].tolist()
            decoded = self._decode(first, set(self.timeline.packet_of[run].tolist()))
            for seconds, timed in zip(times, on_screen(decoded, times), strict=True):
                if abs(timed[0] - seconds) > TOLERANCE:
                    raise Astray
                yield timed

    def _runs(self, numbers: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Unbroken stretches of decoding: the packet at which each starts, and the frames that it gives."""
        runs: list[tuple[int, list[int]]] = []
        reached = -1
        for number in numbers:
            packet = int(self.timeline.packet_of[number])
            if (key := self.timeline.key_for(packet)) > reached:
                runs.append((key, []))
            runs[-1][1].append(number)
            reached = max(reached, packet)
        return runs

    def _decode(self, first: int, wanted: set[int]) -> Iterator[Timed]:
        decoder, last = self.stream.codec_context, max(wanted)
        can_skip = decoder.name in SKIPS_SAFELY
        if decoder.is_open:
            decoder.flush_buffers()
        latest, first_key = -np.inf, self.timeline.keys[:1].sum()
        for number, packet in self._packets_from(first):
            self.file.check_patience()
            if can_skip:
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            frames = decoder.decode(packet)
            if number == last:  # draining gives up the frames held for reordering without decoding more
                frames += decoder.decode(None)
            for frame in frames:
                if frame.pts is None or frame.pts < latest or frame.is_corrupt:
                    raise Astray
                if latest == -np.inf and frame.pict_type != PictureType.I and first > first_key:
                    raise Astray  # a "keyframe" that only begins a gradual refresh
                latest = frame.pts
                yield self.timeline.seconds_of(frame.pts), frame
            if number == last:
                break
        if latest == -np.inf or self._last_read != last:
            raise Astray

    def _packets_from(self, first: int) -> Iterator[tuple[int, av.Packet]]:
        if self._last_read is None or not 0 < first - self._last_read <= SEEK_PACKETS:
            self._packets = self._seek(first)
        for number, packet in self._packets:
            self._last_read = number
            if number >= first:
                yield number, packet

    def _seek(self, target: int) -> Iterator[tuple[int, av.Packet]]:
        """Numbered packets, from `target` or before. Files without an index need a longer run-up."""
        container, stamps, keys = self.stream.container, self.timeline.stamps, self.timeline.keys
        assert isinstance(container, InputContainer)
        key_stamps = stamps[keys]
        for run_up_seconds in (0, 1, 30):
            container.seek(int(stamps[target] - run_up_seconds / self.timeline.tick), stream=self.stream)
            packets = packets_of(container, [self.stream])
            key = next((packet for packet in packets if packet.is_keyframe), None)
            found = keys[key_stamps == key.pts] if key is not None else keys[:0]
            if key is not None and len(found) == 1 and found[0] <= target:
                for number, packet in enumerate(chain([key], packets), int(found[0])):
                    if number >= len(stamps) or packet.pts != stamps[number]:
                        raise Astray
                    yield number, packet
                return
        raise Astray
