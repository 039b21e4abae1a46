"""Frames from decord instead of PyAV.

decord can loop for ever in native code, so it runs in a process of its own, and its seeking can land on
the wrong picture, so it reads in order. Times, checks and geometry remain those of `Video`.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import repeat

import av
import numpy as np

from vltk.errors import UsageError
from vltk.media import containers
from vltk.media.containers import BadVideo, address_of
from vltk.media.videos import Frame, Video

READER = """
import json, sys, decord
address, numbers = json.load(sys.stdin)
reader, position = decord.VideoReader(address, num_threads=1), 0
for number in numbers:
    for _ in range(number - position):
        reader.next()  # `skip_frames` seeks
    pixels, position = reader.next().asnumpy(), number + 1
    sys.stdout.buffer.write(b"%d %d\\n" % pixels.shape[:2] + pixels.tobytes())
    sys.stdout.buffer.flush()
"""


def require_decord() -> None:
    if not find_spec("decord"):
        raise UsageError("--decoder decord needs decord: install vltk's `decord` extra, or leave it out.")


def decord_frames(video: Video, times: Sequence[float] | np.ndarray) -> Iterator[Frame]:
    """What `video.frames(times)` gives."""
    require_decord()
    if video.info.codec == "av1":
        raise BadVideo("unsupported_codec", "decord cannot decode AV1")
    if video.info.extension == "ts":
        raise BadVideo("unsupported_codec", "decord loses the first frames of a transport stream")
    numbers, repeats = np.unique(video.frame_numbers(times), return_counts=True)
    command = [sys.executable, "-P", "-c", READER]
    with (
        address_of(video.source) as address,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child,
    ):
        try:
            assert child.stdin
            with child.stdin:
                child.stdin.write(json.dumps([address, numbers.tolist()]).encode())
            for number, count in zip(numbers.tolist(), repeats.tolist(), strict=True):
                pixels = _as_shown(_receive(child), video)
                yield from repeat(Frame(float(video.timeline.seconds[number]), pixels), count)
        finally:
            child.kill()


def _receive(child: "subprocess.Popen[bytes]") -> np.ndarray:
    assert child.stdout
    watchdog = threading.Timer(containers.PATIENCE_SECONDS, child.kill)
    watchdog.start()
    try:
        if sides := child.stdout.readline().split():
            pixels = np.empty((*map(int, sides), 3), np.uint8)
            if child.stdout.readinto(pixels) == pixels.nbytes:  # type: ignore[attr-defined]
                return pixels
        if watchdog.finished.wait(0.1):
            raise BadVideo("too_slow", f"decord gave nothing for {containers.PATIENCE_SECONDS:g} seconds")
        raise BadVideo("corrupt_video", "decord cannot decode it")
    finally:
        watchdog.cancel()


def _as_shown(pixels: np.ndarray, video: Video) -> np.ndarray:
    """decord turns a picture, but neither mirrors it nor makes its pixels square."""
    geometry, width, height = video.geometry, video.info.width, video.info.height
    if geometry.transposed ^ geometry.flipped_rows ^ geometry.flipped_columns:
        raise BadVideo("unsupported_codec", "decord cannot show a mirrored video")
    if pixels.shape[:2] == (height, width):
        return pixels
    return av.VideoFrame.from_ndarray(pixels).reformat(width, height, threads=1).to_ndarray()
