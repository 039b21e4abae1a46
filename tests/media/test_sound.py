import numpy as np
import pytest

from tests.numbered import run_ffmpeg, with_tone, write_numbered
from vltk.media.sound import in_blocks, read_sound


@pytest.fixture(scope="module")
def silent(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("clip") / "h264.mp4", range(100))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mkv", "pcm_s16le"), ("a.mkv", "libopus")])
@pytest.mark.parametrize("delay", [0, 1.5])
def test_a_tone_keeps_its_pitch_level_and_time(silent, tmp_path, name, codec, delay):
    samples = read_sound(with_tone(silent, tmp_path / name, 2, delay=delay, codec=codec), 16000)
    loud = np.flatnonzero(np.abs(samples) > 0.2)
    assert samples.dtype == np.float32
    assert (loud[0] / 16000, loud[-1] / 16000) == pytest.approx((delay, delay + 2), abs=0.01)
    second = samples[loud[0] + 8000 :][:16000]
    assert np.abs(np.fft.rfft(second)).argmax() == 440
    assert second.std() == pytest.approx(0.5 / 2**0.5, rel=0.03)


def test_a_hole_becomes_silence(silent, tmp_path):
    whole = with_tone(silent, tmp_path / "a.mkv", 3, codec="pcm_s16le")
    hole = ["-c:v", "copy", "-af", "aselect='not(between(t,1,2))'", "-c:a", "pcm_s16le"]
    samples = read_sound(run_ffmpeg("-i", whole, *hole, tmp_path / "b.mkv"), 8000)
    assert len(samples) == pytest.approx(24000, abs=40)
    assert not samples[8400:15600].any() and samples[16400:].std() > 0.3


def test_no_sound_track_gives_no_samples(silent):
    assert read_sound(silent, 16000).shape == (0,)


def test_real_sound_equals_ffmpeg(test_data, tmp_path):
    path = test_data / "videos/msrvtt/video176.mp4"
    raw = run_ffmpeg("-i", path, "-ar", 16000, "-ac", 2, "-f", "f32le", tmp_path / "raw")
    assert np.abs(read_sound(path, 16000) - np.fromfile(raw, np.float32).reshape(-1, 2).mean(1)).max() < 1e-3


def test_blocks():
    blocks = in_blocks(np.split(np.arange(11), [1, 1, 9]), 3)
    assert [block.tolist() for block in blocks] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10]]
