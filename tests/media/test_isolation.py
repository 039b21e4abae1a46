import ctypes
import itertools
import os
import signal
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest

from tests.numbered import number_on, write_numbered
from vltk.errors import VltkError
from vltk.media import containers
from vltk.media.containers import BadVideo, FileRange
from vltk.media.cutting import cut_video
from vltk.media.isolation import IsolatedVideo, call_isolated
from vltk.media.videos import Video, sample_frames
from vltk.store.paths import locate


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("clip") / "h264.mp4", range(50))


def crash(video):
    yield from video.frames([0])
    ctypes.string_at(0)


def spin(video):
    yield from video.frames([0])
    sum(itertools.repeat(0))  # one native call, which never looks at a signal


def numbers_in(source):
    with IsolatedVideo(source) as video:
        return [number_on(frame.pixels) for frame in video.each(Video.frames, [0, 1, 9])]


def test_frames_are_those_of_this_process(clip):
    for far, near in zip(call_isolated(sample_frames, clip, 8), sample_frames(clip, 8), strict=True):
        assert far.seconds == near.seconds and np.array_equal(far.pixels, near.pixels)


@pytest.mark.parametrize(("work", "failure"), [(crash, "corrupt_video"), (spin, "too_slow")])
def test_a_crash_or_an_endless_loop_costs_one_video(clip, monkeypatch, work, failure):
    monkeypatch.setattr(containers, "PATIENCE_SECONDS", 0.5)
    with IsolatedVideo(clip) as video:
        frames = video.each(work)
        assert number_on(next(frames).pixels) == 0
        for ask in (lambda: next(frames), lambda: video.info):
            with pytest.raises(BadVideo) as caught:
                ask()
            assert caught.value.failure == failure
    assert numbers_in(clip) == [0, 25, 49]


def crash_if_short(video, *arguments):
    return cut_video(video, *arguments) if video.duration > 1 else ctypes.string_at(0)


def frames_or_crash(video, times):
    return video.frames(times) if video.duration > 1 else crash(video)


def test_fetch_and_extract_go_on_after_a_crash(tmp_path, monkeypatch):
    from vltk import Artifact, extract, fetch

    (folder := tmp_path / "videos").mkdir()
    for name, count in {"a": 50, "b": 20, "c": 60}.items():
        write_numbered(folder / f"{name}.mp4", range(count), encoding="h264.mp4")
        (folder / f"{name}.txt").write_text(name)
    monkeypatch.setattr("vltk.stages.fetch.videos.cut_video", crash_if_short)
    monkeypatch.setattr("vltk.features.frame_extractor.decord_frames", frames_or_crash)
    options = {"features": "frame", "model": "resnet18.a1_in1k", "image_size": 32, "decoder": "decord"}
    for path in (fetch(folder, fps=5, workers=1), extract(fetch(folder, workers=1), **options, workers=1)):
        index = Artifact.open(path).index(["key", "error_message"]).sort_by("key")
        assert index["error_message"].to_pylist() == [None, "it crashes the decoder (SIGSEGV)", None]


def test_a_bug_or_a_killed_decoder_is_not_the_fault_of_the_video(clip):
    with IsolatedVideo(clip) as video, pytest.raises(ValueError, match="rising order"):
        list(video.each(Video.frames, [1, 0]))
    with pytest.raises(VltkError, match="memory ran out"):
        call_isolated(signal.raise_signal, signal.SIGKILL)


def test_one_process_serves_good_bad_and_abandoned_videos(clip):
    process = psutil.Process(call_isolated(os.getpid))
    descriptors = process.num_fds()
    for _ in range(20):
        with IsolatedVideo(clip) as video:
            next(video.each(Video.frames, [0, 1]))
        with pytest.raises(BadVideo):
            IsolatedVideo(Path(__file__))
    assert (call_isolated(os.getpid), process.num_fds()) == (process.pid, descriptors)


def test_relative_paths_and_stores_are_found(clip, tmp_path, monkeypatch):
    stored, data = locate(f"memory://{tmp_path.name}/a.tar"), clip.read_bytes()
    fsspec.filesystem("memory").pipe(str(stored), bytes(512) + data + bytes(512))
    assert numbers_in(FileRange(stored, 512, len(data))) == [0, 25, 49]
    monkeypatch.chdir(clip.parent)
    assert numbers_in(Path(clip.name)) == [0, 25, 49]
