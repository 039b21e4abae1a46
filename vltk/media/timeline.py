"""When each frame of a video is shown, from its packets alone. Counts and durations in headers lie."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.packet import Packet
from av.stream import Discard, Disposition, Stream
from av.video.stream import VideoStream

from vltk.media.containers import BadVideo, format_name

MAX_SECONDS = 24 * 3600
MAX_FRAMES = 60 * MAX_SECONDS
TOLERANCE = 1e-6  # seconds: 0.1 * 3 must find the frame at 0.3
USUAL_RATE = 25  # what FFmpeg assumes of a stream that tells nothing
VP8_SHOWN = 0x10  # in a frame's first byte (RFC 6386, section 9.1)
DECODING_TIMES_ONLY = ("avi", "asf")  # containers that do not say when a reordered frame is shown


@dataclass(frozen=True)
class Timeline:
    """Frames are numbered in the order shown, and packets in the order stored."""

    seconds: np.ndarray  # [frames]: when each appears
    duration: float
    origin: float  # the file's own clock at 0 seconds, which is when picture or sound begins
    tick: Fraction  # seconds
    packet_of: np.ndarray  # [frames]
    stamps: np.ndarray  # [packets]: presentation times, in the stream's ticks
    keys: np.ndarray  # the packets from which decoding can start
    is_stamped: bool  # if not, a frame's time is known only from its place in the decoder's output

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in (self.seconds, self.packet_of, self.stamps, self.keys))

    def seconds_of(self, stamp: int) -> float:
        return stamp * self.tick.numerator / self.tick.denominator - self.origin

    def frames_at(self, seconds: np.ndarray | float) -> np.ndarray:
        """The frame on screen at each time. The first and last stand for the times beyond them."""
        return np.maximum(np.searchsorted(self.seconds, np.add(seconds, TOLERANCE), side="right") - 1, 0)

    def key_for(self, packet: int) -> int:
        """Where decoding must start. Frames stored after a keyframe but shown before it need the last one."""
        place = int(np.searchsorted(self.keys, packet, side="right")) - 1
        if place >= 0 and self.stamps[self.keys[place]] > self.stamps[packet]:
            place -= 1
        return int(self.keys[place]) if place >= 0 else 0


def scan(container: InputContainer, video: VideoStream) -> Timeline:
    """Read every packet and decode none."""
    tick = video.time_base or Fraction(1, USUAL_RATE)
    step = max(round(1 / (video.average_rate or video.guessed_rate or USUAL_RATE) / tick), 1)
    is_stamped = not (format_name(container) in DECODING_TIMES_ONLY and video.codec_context.has_b_frames)
    stamp_list, key_list, hidden = array("q"), array("q"), array("q")
    sound, is_vp8 = sound_stream_of(container), video.codec_context.name == "vp8"
    sound_start, last_stamp, last_length = np.inf, -np.inf, 0
    for packet in packets_of(container, [video, sound] if sound else [video]):
        if sound and packet.stream_index == sound.index:
            if packet.pts is not None and sound_start == np.inf:
                sound_start = max(float(packet.pts * packet.time_base), 0)  # before 0 is the codec's run-up
                sound.discard = Discard.all
            continue
        number, stamp = len(stamp_list), packet.pts
        if stamp is None:
            is_stamped, stamp = False, stamp_list[-1] + step if number else 0
        if number == MAX_FRAMES:
            raise BadVideo("too_large", f"more than {MAX_FRAMES:,} frames")
        stamp_list.append(stamp)
        if packet.is_keyframe:
            key_list.append(number)
        # Cut away by an edit list, or made only for other frames to refer to.
        if packet.is_discard or (is_vp8 and not memoryview(packet)[0] & VP8_SHOWN):
            hidden.append(number)
        elif stamp >= last_stamp:
            last_stamp, last_length = stamp, packet.duration or 0

    stamps, keys = np.array(stamp_list), np.array(key_list)
    if len(hidden) == len(stamps):
        raise BadVideo("corrupt_video", "it holds no frames")
    if (np.diff(stamps[keys]) < 0).any():  # recordings joined end to end, each with its own clock
        is_stamped, stamps = False, stamps[0] + step * np.arange(len(stamps))
    shown = np.delete(np.arange(len(stamps)), hidden)
    packet_of = shown[np.argsort(stamps[shown], kind="stable")]
    clock = stamps[packet_of] * float(tick.numerator) / tick.denominator
    origin = min(float(clock[0]), sound_start)
    duration = float(clock[-1]) - origin + float((last_length if last_length > 0 else step) * tick)
    if duration > MAX_SECONDS:
        raise BadVideo("too_large", f"longer than {MAX_SECONDS // 3600} hours")
    return Timeline(clock - origin, duration, origin, tick, packet_of, stamps, keys, is_stamped)


def packets_of(container: InputContainer, streams: Sequence[Stream]) -> Iterator[Packet]:
    """Those that hold data. Where presentation times would be FFmpeg's guesses, decoding times stand in."""
    is_guessed = format_name(container) in DECODING_TIMES_ONLY
    for packet in container.demux(*streams):
        if packet.size:
            if is_guessed:
                packet.pts = packet.dts
            yield packet
        elif packet.dts is None:  # PyAV's end marks, which fail if a stream has appeared since the header
            return


def sound_stream_of(container: InputContainer) -> AudioStream | None:
    """The track that a player would choose: the default one, or else the first."""
    playable = [stream for stream in container.streams.audio if stream.codec_context]
    return max(playable, key=lambda stream: Disposition.default in stream.disposition, default=None)
