"""Making one video of a picture and a sound, or of frames, without encoding anything again."""

import heapq
import io
from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from vltk.media.containers import VideoFile, damage_as_bad_video
from vltk.media.decoding import picture_stream_of

IN_MP4 = {"h264", "hevc", "aac", "mp3"}


def join_tracks(picture: Path, sound: Path, target: Path) -> Path:
    """As MP4 if their codecs are usual there, or else as Matroska. Raises `BadVideo`."""
    with ExitStack() as stack, damage_as_bad_video():
        files = [VideoFile(picture), VideoFile(sound)]
        for file in files:
            stack.callback(file.release)
        seen, heard = (stack.enter_context(file.open()) for file in files)
        tracks = [(seen, picture_stream_of(seen)), *((heard, track) for track in heard.streams.audio[:1])]
        is_usual = all(track.codec_context.codec.canonical_name in IN_MP4 for _, track in tracks)
        joined = stack.enter_context(
            av.open(str(target), "w", "mp4" if is_usual else "matroska", {"fflags": "+bitexact"})
        )
        copies = {track: joined.add_stream_from_template(track, opaque=True) for _, track in tracks}
        packets = (filter(lambda packet: packet.size, source.demux(track)) for source, track in tracks)
        for packet in heapq.merge(*packets, key=lambda packet: (packet.dts or 0) * packet.time_base):
            packet.stream = copies[packet.stream]
            joined.mux(packet)
    return target


def join_frames(jpegs: Iterable[bytes], rate: int) -> bytes:
    """A Motion JPEG video. Raises `OSError` if the first frame is no picture."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as joined:
        track = joined.add_stream("mjpeg", rate)
        for number, jpeg in enumerate(jpegs):
            if not number:
                (track.width, track.height), track.pix_fmt = Image.open(io.BytesIO(jpeg)).size, "yuvj420p"
            packet = av.Packet(jpeg)
            packet.pts = packet.dts = number
            packet.time_base, packet.duration, packet.is_keyframe = Fraction(1, rate), 1, True
            packet.stream = track
            joined.mux(packet)
    return file.getvalue()
