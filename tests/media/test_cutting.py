from itertools import pairwise

import numpy as np
import pytest

from tests.numbered import in_order, irregular, number_on, with_tone, write_numbered
from vltk.errors import VltkError
from vltk.media.containers import BadVideo, FileRange
from vltk.media.cutting import cut_video
from vltk.media.sound import read_sound
from vltk.media.videos import Video, check_video, sample_frames


def numbers_in(path):
    return [number_on(frame.to_ndarray(format="rgb24")) for frame in in_order(path)]


def test_twelve_adjacent_clips_hold_seventeen_frames_each(tmp_path):
    with Video(write_numbered(tmp_path / "h264.mp4", range(204))) as video:
        for first in range(0, 204, 17):
            cut = cut_video(video, tmp_path / "clip.mp4", (first / 25, (first + 17) / 25))
            assert numbers_in(tmp_path / "clip.mp4") == list(cut.frames) == list(range(first, first + 17))
            assert check_video(tmp_path / "clip.mp4").duration == pytest.approx(17 / 25)


@pytest.mark.parametrize("name", ["open-gop.mp4", "h264.ts", "h264.avi", "mpeg4.avi", "vp9.webm", "av1.mp4"])
def test_clips_share_no_frame_and_lose_none(tmp_path, name):
    ticks, found = np.arange(150) if name == "h264.avi" else irregular(150), []
    with Video(write_numbered(tmp_path / name, ticks).read_bytes()) as video:
        for span in pairwise([0, 2.03, 4.5, 99]):
            cut = cut_video(video, tmp_path / "clip.mp4", span)
            found += (numbers := numbers_in(tmp_path / "clip.mp4"))
            times = [cut.start + frame.time for frame in in_order(tmp_path / "clip.mp4")]
            assert times == pytest.approx(ticks[numbers] / 25, abs=2e-3)
    assert found == list(range(150))


def test_size_rate_and_rotation(tmp_path):
    path = write_numbered(tmp_path / "h264.mp4", range(100), prepare=lambda s: s.set_display_rotation(90))
    (tar := tmp_path / "-a,b:c'.tar").write_bytes(bytes(512) + path.read_bytes() + bytes(512))
    with Video(FileRange(tar, 512, path.stat().st_size)) as video:
        cut_video(video, tmp_path / "small.mp4", (2, 4), short_side=32, rate=2)
        cut_video(video, tmp_path / "same.mp4", short_side=999, rate=60)
    small, same = check_video(tmp_path / "small.mp4"), check_video(tmp_path / "same.mp4")
    assert (small.width, small.height, small.rate, small.duration) == (32, 64, 2, 2)
    assert (same.width, same.height, same.rate, same.duration) == (64, 128, 25, 4)
    frames = sample_frames(tmp_path / "small.mp4", 4)
    assert [number_on(np.rot90(frame.pixels, -1)) for frame in frames] == [50, 62, 75, 87]


def test_a_slide_that_stays_is_in_every_clip_that_shows_it(tmp_path):
    with Video(write_numbered(tmp_path / "h264.mkv", [0, 250, 500, 501])) as video:
        assert cut_video(video, tmp_path / "clip.mp4", (5, 12)) == (5, 12, range(2))
        assert [frame.time for frame in in_order(tmp_path / "clip.mp4")] == [0, 5]
        assert check_video(tmp_path / "clip.mp4").duration == pytest.approx(7, abs=0.05)
        cut_video(video, tmp_path / "clip.mp4", (12, 13))
        assert numbers_in(tmp_path / "clip.mp4") == [1]


def test_sound_stays_with_its_frames(tmp_path):
    path = with_tone(write_numbered(tmp_path / "h264.mp4", range(150)), tmp_path / "tone.mp4", 1, delay=4)
    with Video(path) as video:
        cut_video(video, tmp_path / "clip.mp4", (3.6, 4.6))
        cut_video(video, tmp_path / "before.mp4", (1, 2))
    loud = np.flatnonzero(np.abs(read_sound(tmp_path / "clip.mp4", 8000)) > 0.2) / 8000
    assert (loud[0], loud[-1]) == pytest.approx((0.4, 1), abs=0.03)
    assert check_video(tmp_path / "before.mp4").duration == 1


def test_refusals(tmp_path, monkeypatch):
    with Video(write_numbered(tmp_path / "h264.mp4", range(25))) as video:
        for span in [(1, 2), (0.5, 0.5), (-1, 1), (float("nan"), 1), (0, float("nan"))]:
            with pytest.raises(BadVideo, match="is not within its 1 s"):
                cut_video(video, tmp_path / "clip.mp4", span)
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(VltkError, match="needs the ffmpeg program"):
            cut_video(video, tmp_path / "clip.mp4")
