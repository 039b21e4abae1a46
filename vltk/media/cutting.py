"""Cutting, resizing and changing the frame rate, by the system's ffmpeg."""

import math
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import ffmpeg
import numpy as np

from vltk.errors import VltkError
from vltk.media.containers import PATIENCE_SECONDS, BadVideo, address_of, format_name
from vltk.media.timeline import DECODING_TIMES_ONLY, TOLERANCE, Timeline, sound_stream_of
from vltk.media.videos import Video

SNAP_SECONDS = 0.5  # a bound moves this far to meet a frame; a frame that stays longer is shared instead
RUN_UP_SECONDS = 30  # for containers without an index, in which a seek can land late
SLOWEST_PIXELS_PER_SECOND = 1e6  # of ffmpeg, which is stopped if it falls behind this
ENCODING = {"vcodec": "libx264", "preset": "veryfast", "crf": 20, "pix_fmt": "yuv420p", "acodec": "aac"}
SETUP_FAULTS = ("Unknown encoder", "Unrecognized option", "No such filter")
DISK_FAULTS = ("No space left", "Permission denied", "Read-only file system", "quota exceeded")


class Cut(NamedTuple):
    """What a clip really holds: the source's seconds, and its frames' numbers. Both are half-open."""

    start: float
    end: float
    frames: range


def find_ffmpeg() -> str:
    if not (program := shutil.which("ffmpeg")):
        raise VltkError(
            "Cutting, resizing or changing the frame rate of videos needs the ffmpeg program, which is not "
            "on the PATH: install it (`apt install ffmpeg`, `brew install ffmpeg`)."
        )
    return program


def plan_cut(timeline: Timeline, start: float, end: float) -> Cut:
    """A clip holds the frames that appear within its span, so adjacent clips share none and lose none."""
    if not 0 <= start < min(end, timeline.duration - TOLERANCE):
        raise BadVideo("bad_span", f"{start:g} to {end:g} s is not within its {timeline.duration:g} s")
    end = min(end, timeline.duration)
    bounds = np.append(timeline.seconds, timeline.duration)
    first, stop = np.searchsorted(timeline.seconds, [start - TOLERANCE, end - TOLERANCE]).tolist()
    if first < stop and bounds[first] - start <= SNAP_SECONDS:
        start = float(bounds[first])
    else:
        first = int(timeline.frames_at(start))
    if bounds[stop] - end <= SNAP_SECONDS:
        end = float(bounds[stop])
    return Cut(start, end, range(first, max(stop, first + 1)))


def cut_video(
    video: Video,
    target: Path,
    span: tuple[float, float] | None = None,
    short_side: int | None = None,
    rate: float | None = None,
) -> Cut:
    """Write a span of seconds, or all, as an upright H.264 MP4, exact to the frame.

    `short_side` and `rate` are caps: nothing is enlarged, and no frames are made up.
    """
    program, cut = find_ffmpeg(), plan_cut(video.timeline, *(span or (0, video.duration)))
    pixels = video.info.width * video.info.height * cut.frames.stop
    rate = rate if rate and rate < video.info.rate else None
    # ffmpeg gives a last frame the usual length, however long it should stay.
    stay = cut.end - max(cut.start, video.timeline.seconds[cut.frames[-1]])
    held = {"bf": 0, "bsf:v": f"setts=pts=PTS:dts=DTS:duration={stay:.6f}/TB"}
    with address_of(video.source) as address:
        streams = _streams(video, address, cut, short_side, rate)
        output = ffmpeg.output(
            *streams,
            f"file:{target.absolute()}",
            format="mp4",
            threads=1,
            map_metadata=-1,  # which may say where it was filmed
            map_chapters=-1,
            movflags="+faststart",
            **{"fps_mode:v": "passthrough", "enc_time_base:v": "1:90000"},
            **ENCODING,
            **(held if stay > SNAP_SECONDS and not rate else {}),
        ).global_args("-nostdin", "-y", "-copyts", "-loglevel", "error", "-filter_complex_threads", "1")
        try:
            _run(output.compile(program), PATIENCE_SECONDS + pixels / SLOWEST_PIXELS_PER_SECOND)
        except BaseException:
            target.unlink(missing_ok=True)
            raise
    return cut


def _streams(video: Video, address: str, cut: Cut, short_side: int | None, rate: float | None) -> list[Any]:
    timeline, container = video.timeline, format_name(video.container)
    start, end = timeline.origin + cut.start, timeline.origin + cut.end  # on the file's own clock
    reading: dict[str, Any] = {"format": container, "protocol_whitelist": "file,subfile", "threads": 1}
    if timeline.is_stamped and container not in DECODING_TIMES_ONLY:
        key = timeline.seconds_of(
            int(timeline.stamps[timeline.key_for(timeline.packet_of[cut.frames.start])])
        )
        key -= 0 if container in ("mov", "matroska") else RUN_UP_SECONDS
        if key > timeline.seconds[0]:
            reading |= {"ss": f"{timeline.origin + key:.6f}", "seek_timestamp": 1, "noaccurate_seek": None}
        # Half-way between frames, so that no rounding can move one across a bound.
        edges = timeline.origin + (timeline.seconds[:-1] + timeline.seconds[1:]) / 2
        since = {"start": f"{edges[cut.frames.start - 1]:.6f}"} if cut.frames.start else {}
        until = {"end": f"{edges[cut.frames.stop - 1]:.6f}"} if cut.frames.stop <= len(edges) else {}
        clock = f"max(round(PTS-({start})/TB),0)"
    else:
        since, until = {"start_frame": str(cut.frames.start)}, {"end_frame": str(cut.frames.stop)}
        clock = "PTS-STARTPTS" if container in DECODING_TIMES_ONLY else f"round(N/{video.info.rate}/TB)"

    source = ffmpeg.input(address, **reading)
    picture = source[str(video.stream.index)].filter("trim", **since, **({} if rate else until))
    picture = picture.filter("setpts", clock)
    if rate:  # rounding up gives each tick the frame that is on screen then
        count = max(math.ceil((cut.end - cut.start - TOLERANCE) * rate), 1)
        picture = picture.filter("fps", rate, round="up", start_time=0).filter("trim", end_frame=count)
    size = video.geometry.scaled(short_side)[:: -1 if video.geometry.transposed else 1]
    picture = picture.filter("scale", *(max(side // 2 * 2, 2) for side in size)).filter("setsar", 1)
    if not (track := sound_stream_of(video.container)):
        return [picture]
    sound = source[str(track.index)].filter("atrim", start=f"{start:.6f}", end=f"{end:.6f}")
    return [picture, sound.filter("asetpts", f"PTS-({start})/TB")]


def _run(command: list[str], seconds: float) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        raise BadVideo("too_slow", f"ffmpeg had not finished after {seconds:.0f} seconds") from None
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    for line in lines:
        if any(fault in line for fault in SETUP_FAULTS):
            raise VltkError(f"This ffmpeg will not do ({line}): install version 5.1 or later, with libx264.")
        if any(fault in line for fault in DISK_FAULTS):
            raise VltkError(f"ffmpeg could not write a clip ({line}): mend that and run the command again.")
    if result.returncode:
        raise BadVideo("corrupt_video", f"ffmpeg could not convert it ({lines[-1]})")
