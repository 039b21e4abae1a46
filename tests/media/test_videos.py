import gc
import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import psutil
import pytest

from tests.numbered import (
    ENCODINGS,
    in_order,
    irregular,
    number_on,
    run_ffmpeg,
    with_tone,
    write_numbered,
)
from vltk.errors import VltkError
from vltk.media import containers, decoding
from vltk.media.containers import BadVideo, FileRange
from vltk.media.decord_frames import decord_frames
from vltk.media.images import encode_jpeg
from vltk.media.videos import Video, check_video, probe_video, sample_frames

STEADY = ("h264.avi", "mpeg2.mpg")  # their containers cannot time every frame


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("clip") / "h264.mp4", range(200))


def rgb(frame):
    return frame.to_ndarray(format="rgb24", threads=1)


def failure_of(source):
    with pytest.raises(BadVideo) as caught:
        check_video(source)
    return caught.value.failure, str(caught.value)


@pytest.mark.parametrize("name", ENCODINGS)
def test_frames_by_time_are_those_of_a_sequential_decode(tmp_path, name):
    ticks = np.arange(200) if name in STEADY else irregular(200)
    path = write_numbered(tmp_path / name, ticks)
    plain, random = list(map(rgb, in_order(path))), np.random.default_rng(1)
    assert list(map(number_on, plain)) == list(range(200))
    with Video(path) as video:
        assert video.duration == pytest.approx((ticks[-1] + 1) / 25, abs=0.17)
        for count in (1, 1, 2, 2, 3, 8, 8, 30, 500):
            asked = np.sort(random.integers(0, 2 * ticks[-1] + 9, count)) / 2  # on and between frames
            numbers = np.searchsorted(ticks, asked, side="right") - 1
            for number, frame in zip(numbers, video.frames(asked / 25), strict=True):
                assert frame.seconds == pytest.approx(ticks[number] / 25, abs=1e-3)
                assert np.array_equal(frame.pixels, plain[number])


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_known_timeline_gives_the_same_frames_with_no_scan(tmp_path, monkeypatch, name):
    path, times = write_numbered(tmp_path / name, range(90)), [1.9, 2, 3.5]
    with Video(path) as video:
        timeline, expected = video.timeline, list(video.frames(times))
    monkeypatch.delattr("vltk.media.videos.scan")
    with Video(path, timeline) as video:
        for ours, theirs in zip(video.frames(times), expected, strict=True):
            assert ours.seconds == theirs.seconds and np.array_equal(ours.pixels, theirs.pixels)


@pytest.mark.parametrize("name", ["h264.mp4", "open-gop.mp4", "h264.mkv", "h264.ts", "vp9.webm", "av1.mp4"])
def test_every_frame_is_reached_without_starting_from_the_beginning(tmp_path, monkeypatch, name):
    monkeypatch.delattr(decoding, "decode_in_order")
    with Video(write_numbered(tmp_path / name, range(90))) as video:
        assert [number_on(next(video.frames([n / 25])).pixels) for n in range(90)] == list(range(90))


@pytest.mark.parametrize(
    "pattern",
    [
        "msvd/3qq*",
        "msvd/UXs*",
        "msrvtt/video17*.mp4",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("msrvtt/*.mp4", "misc/*.webm", "misc/*.mp4")
        ),
    ],
)
def test_real_videos(test_data, pattern):
    paths = sorted((test_data / "videos").glob(pattern))
    assert paths
    for path in paths:
        with Video(path) as video:
            frames = sample_frames(path, 8) + list(video.frames([1e9]))
            numbers = video.frame_numbers([frame.seconds for frame in frames]).tolist()
            plain = {n: rgb(frame) for n, frame in enumerate(in_order(path)) if n in numbers}
        assert all(np.array_equal(frame.pixels, plain[n]) for n, frame in zip(numbers, frames, strict=True))


def test_a_file_that_lists_more_frames_than_it_shows(clip, tmp_path):
    trimmed = run_ffmpeg("-ss", 1, "-i", clip, "-c", "copy", tmp_path / "trimmed.mp4")  # an edit list
    with Video(trimmed) as video:
        assert (video.stream.frames, video.duration) == (200, pytest.approx(7))
        assert [number_on(frame.pixels) for frame in video.frames([0, 1, 6.99, 8, 1e9])] == [
            25,
            50,
            *[199] * 3,
        ]


def test_recordings_joined_end_to_end(tmp_path):
    part = write_numbered(tmp_path / "h264.ts", range(100)).read_bytes()
    assert [number_on(frame.pixels) for frame in sample_frames(part * 2, 4)] == [25, 75, 25, 75]


def test_bytes_a_path_and_a_member_of_a_tar_are_alike(clip, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(clip, "0.mp4"), tar.add(clip, "1.mp4")
    with tarfile.open(tmp_path / "a.tar") as tar:
        member = FileRange(tmp_path / "a.tar", tar.getmember("0.mp4").offset_data, clip.stat().st_size)
    for source in (clip, str(clip), clip.read_bytes(), io.BytesIO(clip.read_bytes()), member):
        info = check_video(source)
        assert (info.duration, info.width, info.height, info.rate, info.has_sound) == (8, 128, 64, 25, False)
        assert [number_on(frame.pixels) for frame in sample_frames(source, 2, (2, 6), 32)] == [75, 125]
    with pytest.raises(VltkError, match="ends early"):
        check_video(FileRange(clip, 512, clip.stat().st_size))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_is_applied(clip, tmp_path, degrees, mirrored):
    path = write_numbered(
        tmp_path / "h264.mp4", range(3), prepare=lambda stream: stream.set_display_rotation(degrees, mirrored)
    )
    expected = np.rot90(rgb(next(in_order(path))), degrees // 90)[:, :: -1 if mirrored else 1]
    with Video(path) as video:
        assert np.array_equal(next(video.frames([0])).pixels, expected)
        assert (video.info.height, video.info.width) == expected.shape[:2]


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts"])
def test_pixels_are_made_square(tmp_path, name):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = write_numbered(tmp_path / name, range(9), prepare=widen)
    [frame] = sample_frames(path, 1)
    assert (frame.pixels.shape, number_on(frame.pixels), probe_video(path).width) == ((64, 192, 3), 4, 192)


def test_a_webm_without_a_duration(tmp_path):
    source = write_numbered(tmp_path / "vp9.webm", range(50))
    info = check_video(run_ffmpeg("-i", source, "-c", "copy", "-live", 1, tmp_path / "live.webm"))
    assert (info.duration, info.codec, info.extension) == (pytest.approx(2), "vp9", "webm")


def test_each_kind_of_bad_file_has_its_reason(clip, tmp_path):
    sound = run_ffmpeg(
        "-i", with_tone(clip, tmp_path / "both.mp4", 1), "-vn", "-c", "copy", tmp_path / "a.mp4"
    )
    streamable = run_ffmpeg("-i", clip, "-c", "copy", "-movflags", "+faststart", tmp_path / "fast.mp4")
    os.mkfifo(tmp_path / "endless.mp4")
    assert failure_of(sound) == ("no_video_stream", "sound only")
    assert failure_of(b"") == ("not_video", "an empty file")
    assert failure_of(b"<!DOCTYPE html><p>Gone") == ("not_video", "a web page, not a video")
    assert failure_of(encode_jpeg(np.zeros((8, 8, 3), np.uint8)))[1] == "a still picture, not a video"
    assert failure_of(tmp_path / "endless.mp4") == ("not_video", "not a regular file")
    unknown = clip.read_bytes().replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzC")
    assert failure_of(unknown)[0] == "unsupported_codec"
    assert failure_of(write_numbered(tmp_path / "h264.mkv", [0, 1, 25 * 3600 * 25]))[0] == "too_large"
    others = (write_numbered(tmp_path / name, range(100)) for name in ("vp8.webm", "mpeg4.avi"))
    for path in (clip, streamable, *others):
        assert failure_of(path.read_bytes()[: path.stat().st_size * 3 // 4])[0] == "corrupt_video"


def test_playlists_are_not_followed(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered(tmp_path / "h264.ts", range(9))
    (tmp_path / "script.mp4").write_text("ffconcat version 1.0\nfile h264.ts\n")
    (tmp_path / "list.m3u8").write_text(
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nh264.ts\n#EXT-X-ENDLIST\n"
    )
    for name in ("script.mp4", "list.m3u8"):
        assert next(in_order(name))  # FFmpeg, left to itself, opens the other file
        assert failure_of(name) == failure_of((tmp_path / name).read_bytes())
        assert failure_of(name) == ("not_video", "a playlist, not a video")


@pytest.mark.parametrize("name", ["h264.mp4", "h264.ts", "vp9.webm", "mpeg4.avi"])
def test_damage_anywhere_gives_frames_or_a_reason(tmp_path, name):
    whole, random, outcomes = (
        write_numbered(tmp_path / name, range(60)).read_bytes(),
        np.random.default_rng(2),
        set(),
    )
    for _ in range(100):
        data = np.frombuffer(whole, np.uint8).copy()
        places = random.integers(0, len(data), random.choice([3, 30, 1000]))
        data[places] = random.integers(0, 256, len(places))
        try:
            check_video(data.tobytes())
            outcomes.add(len(sample_frames(data.tobytes(), 4)))
        except BadVideo:
            outcomes.add("refused")
    assert outcomes == {4, "refused"}


def test_work_that_does_not_end_is_stopped(clip, monkeypatch):
    with Video(clip) as video:
        assert video.info.codec == "h264"
        monkeypatch.setattr(containers, "PATIENCE_SECONDS", 0)
        for frames in (video.frames([1.5]), decord_frames(video, [1.5])):
            with pytest.raises(BadVideo) as caught:
                next(frames)
            assert caught.value.failure == "too_slow"
    assert failure_of(clip)[0] == "too_slow"


def test_thousands_of_opens_leave_nothing_behind(tmp_path):
    path, process = write_numbered(tmp_path / "h264.mp4", range(4)), psutil.Process()
    with ThreadPoolExecutor(2) as pool:

        def usage_after(count):
            assert sum(pool.map(lambda _: len(sample_frames(path, 1)), range(count))) == count
            return process.num_fds(), process.memory_info().rss

        gc.collect()
        before, after = usage_after(300), usage_after(2000)
    assert after[0] == before[0] and after[1] - before[1] < 20e6


@pytest.mark.parametrize(
    ("name", "degrees"), [("h264.mp4", 0), ("h264.mp4", 90), ("vp9.webm", 0), ("h264.avi", 0)]
)
def test_decord_gives_the_same_frames(tmp_path, name, degrees):
    ticks = range(100) if name in STEADY else irregular(100)
    path = write_numbered(tmp_path / name, ticks, prepare=lambda stream: stream.set_display_rotation(degrees))
    with Video(path) as video:
        times = [0, 0.01, 0.5, 1.7, 1.74, 3.3, 99]
        for ours, theirs in zip(video.frames(times), decord_frames(video, times), strict=True):
            assert ours.seconds == pytest.approx(theirs.seconds)
            assert np.abs(ours.pixels.astype(int) - theirs.pixels).max() <= 3  # the rounding of colours


def test_frames_that_are_never_shown_do_not_count(test_data, clip, tmp_path):
    film = test_data / "videos/misc/tears-of-steel-battle-clip-medium.webm"
    encoding = ["-ss", 20, "-t", 4, "-i", film, "-an", "-vf", "scale=160:64,setsar=1", "-c:v", "libvpx"]
    encoding += ["-auto-alt-ref", 1, "-lag-in-frames", 16, "-cpu-used", 4, "-passlogfile", tmp_path / "log"]
    with_references = [run_ffmpeg(*encoding, "-pass", n, tmp_path / "vp8.webm") for n in (1, 2)][-1]
    trimmed = run_ffmpeg("-ss", 1, "-i", clip, "-c", "copy", tmp_path / "trimmed.mp4")
    for path in (with_references, trimmed):
        plain = np.stack(list(map(rgb, in_order(path)))).astype(int)
        with Video(path) as video:
            times = video.timeline.seconds
            assert len(video.timeline.stamps) > len(times) == len(plain)
            assert np.array_equal([next(video.frames([each])).pixels for each in times], plain)
            assert np.abs([frame.pixels for frame in decord_frames(video, times)] - plain).max() <= 3
