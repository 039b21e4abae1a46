"""Test videos whose frames each show their own number."""

import subprocess
from fractions import Fraction

import av
import numpy as np

WIDTH, HEIGHT, BITS = 128, 64, 8
ENCODINGS = {
    "h264.mp4": ("libx264", {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}),
    "open-gop.mp4": ("libx264", {"x264-params": "keyint=18:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "refreshed.mp4": ("libx264", {"x264-params": "keyint=20:intra-refresh=1:bframes=0"}),
    "h264.mkv": ("libx264", {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}),
    "h264.ts": ("libx264", {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}),
    "h264.avi": ("libx264", {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}),
    "h264.flv": ("libx264", {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}),
    "hevc.mp4": ("libx265", {"x265-params": "keyint=40:log-level=none:pools=none", "preset": "veryfast"}),
    "mpeg4.avi": ("mpeg4", {"g": "40", "qmax": "4"}),
    "mpeg2.mpg": ("mpeg2video", {"g": "15", "bf": "2", "qmax": "4"}),
    "vp8.webm": ("libvpx", {"g": "40"}),
    "vp9.webm": ("libvpx-vp9", {"g": "40", "auto-alt-ref": "1", "cpu-used": "4"}),
    "av1.mp4": ("libsvtav1", {"g": "40", "preset": "10"}),
}


def painted(number):
    """Bits as bars, above a moving ramp, with a red corner at the bottom left."""
    pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:32] = (number >> np.arange(BITS) & 1).repeat(WIDTH // BITS)[None, :, None] * 255
    pixels[32:] = ((np.arange(WIDTH) + number) * 4 % 256)[None, :, None]
    pixels[48:, :16] = 255, 0, 0
    return pixels


def number_on(pixels):
    height, width = pixels.shape[:2]
    bars = pixels[height // 4, ((np.arange(BITS) + 0.5) * width / BITS).astype(int), 1]
    return int((bars > 127) @ (1 << np.arange(BITS)))


def write_numbered(path, ticks, rate=25, encoding=None, prepare=lambda stream: None):
    """Frame n appears at `ticks[n] / rate` seconds. The file's name chooses the encoding."""
    codec, options = ENCODINGS[encoding or path.name]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height, stream.thread_count = WIDTH, HEIGHT, 1
        prepare(stream)
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(painted(number)).reformat(format="yuv420p", threads=1)
            frame.pts, frame.time_base = int(tick), Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def irregular(count):
    return np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 2, 5], count - 1)])


def in_order(path):
    """The plain way: every frame, from the start."""
    with av.open(str(path)) as container:
        yield from container.decode(video=0)


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)], check=True)
    return arguments[-1]


def with_tone(silent, path, seconds, hertz=440, delay=0, codec="aac"):
    """`silent` with a stereo tone of amplitude 0.5, whose track begins `delay` seconds late."""
    wave = f"0.5*sin(2*PI*{hertz}*t)"
    tone = ["-itsoffset", delay, "-f", "lavfi", "-i", f"aevalsrc={wave}|{wave}:d={seconds}"]
    return run_ffmpeg("-i", silent, *tone, "-c:v", "copy", "-c:a", codec, path)
