"""A video's sound as mono samples, on the same clock as its frames."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from vltk.media.containers import BadVideo, VideoFile, VideoSource, damage_as_bad_video
from vltk.media.decoding import read_only
from vltk.media.timeline import MAX_SECONDS, packets_of, sound_stream_of
from vltk.media.videos import Video

GAP_SECONDS = 0.1  # a smaller step in the timestamps is their rounding, not a hole in the sound


def read_sound(source: VideoSource, rate: int) -> np.ndarray:
    """All of the sound, float32 [samples] at `rate` a second. It is empty if there is no sound track."""
    with Video(source) as video:
        return np.concatenate([np.zeros(0, np.float32), *sound_pieces(video, rate)])


def sound_pieces(video: Video, rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels, a little at a time. Sample n is heard at n / `rate` seconds.

    A late start, a hole and a damaged packet become silence, so that what follows keeps its time.
    """
    file, position = VideoFile(video.source), 0
    try:
        with damage_as_bad_video(), file.open() as container:
            if not (stream := sound_stream_of(container)):
                return
            for clock, samples in _mono(_decoded(container, stream), rate):
                due = position if clock is None else round((clock - video.timeline.origin) * rate)
                if not position and due < 0:  # the codec's run-up
                    samples = samples[-due:]
                elif (GAP_SECONDS * rate if position else 0) < due - position and due < video.duration * rate:
                    for start in range(position, due, rate):
                        yield np.zeros(min(rate, due - start), np.float32)
                    position = due
                position += len(samples)
                if position > MAX_SECONDS * rate:
                    raise BadVideo("too_large", f"its sound is longer than {MAX_SECONDS // 3600} hours")
                yield samples
                file.renew_patience()
    finally:
        file.release()


def in_blocks(pieces: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same samples in blocks of `size`. The last may be shorter."""
    waiting, count = [], 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece)
        while count >= size:
            joined = np.concatenate(waiting)
            yield joined[:size]
            waiting, count = [joined[size:]], count - size
    if count:
        yield np.concatenate(waiting)


def _decoded(container: InputContainer, stream: AudioStream) -> Iterator[av.AudioFrame]:
    read_only(stream)
    good = bad = 0
    for packet in chain(packets_of(container, [stream]), [None]):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:  # usual where a file was cut without encoding again
            bad += 1
        else:
            good += len(frames)
            for frame in frames:
                frame.time_base = stream.time_base
                yield frame
    if bad > good:
        raise BadVideo("corrupt_video", "most of its sound cannot be decoded")


def _mono(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[tuple[float | None, np.ndarray]]:
    """Pieces, each with its time on the file's own clock. Broadcasts change their format as they go."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in chain.from_iterable(map(resampler.resample, chain(alike, [None]))):
            yield frame.time, frame.to_ndarray().mean(0)
