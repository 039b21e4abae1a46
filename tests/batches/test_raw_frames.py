import numpy as np
import pytest
import torch
from PIL import Image

from tests.numbered import HEIGHT, WIDTH, number_on, painted, write_numbered
from vltk.batches import raw_frames
from vltk.batches.frames import frame_spans
from vltk.batches.raw_frames import RawFrames
from vltk.batches.videos import Framing
from vltk.errors import VltkError
from vltk.stages.fetch import fetch
from vltk.store.artifact import Artifact

SIDE = 32


def dataset_of(file):
    file.with_suffix(".txt").write_text("bars")
    return Artifact.open(fetch(file.parent, output=file.parent.with_name(f"{file.stem}-dataset"), workers=1))


def folder(root, name):
    (root / name).mkdir()
    return root / name


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """A video of 4 s at 25 frames a second, an image, and a video of 80 s at 1."""
    root = tmp_path_factory.mktemp("raw-frames")
    Image.fromarray(painted(77)).save(image := folder(root, "image") / "image.png")
    short = write_numbered(folder(root, "short") / "short.mp4", range(100), encoding="h264.mp4")
    long = write_numbered(folder(root, "long") / "long.mp4", range(80), rate=1, encoding="h264.mp4")
    return list(map(dataset_of, (short, image, long)))


def source_of(datasets):
    return RawFrames(datasets, Framing(max_frames=4), lambda pixels: pixels, HEIGHT, SIDE, workers=2)


def numbers_in(visual):
    patches = visual["patches"].values.view(-1, HEIGHT // SIDE, WIDTH // SIDE, SIDE, SIDE, 3)
    return list(map(number_on, patches.transpose(2, 3).reshape(-1, HEIGHT, WIDTH, 3).numpy()))


def test_frames_are_exact_and_an_image_is_one_frame(datasets):
    visual = source_of(datasets).load(np.array([0, 1, 0]))
    frames, spans = frame_spans(visual)
    assert numbers_in(visual) == [12, 37, 62, 87, 77, 12, 37, 62, 87]
    assert frames.lengths.tolist() == [4, 1, 4]
    assert spans[:5].tolist() == [[0, 1], [1, 2], [2, 3], [3, 4], [0, 1]]


def test_a_long_video_is_spread_over_or_seen_in_a_window(datasets):
    source, long = source_of(datasets), np.array([2])
    assert numbers_in(source.load(long)) == [12, 28, 52, 68]
    assert numbers_in(source.load(long, lots=np.array([[0.99]]))) == [52, 60, 68, 76]
    assert 36 in numbers_in(source.load(long, lots=np.array([[0.0]]), around=np.array([[33, 35]])))


def test_kept_frames_equal_decoded_ones_and_are_bounded(datasets, monkeypatch):
    monkeypatch.setattr(raw_frames, "KEPT_BYTES", 1)
    monkeypatch.setattr(raw_frames, "TIMELINE_BYTES", 1)
    source = source_of(datasets)
    for number in np.arange(3)[:, None]:
        assert torch.equal(*(source.load(number)["patches"].values for _ in range(2)))
    assert len(source._kept) == 4 and len(source._timelines) == 1


def test_a_damaged_video_is_named(tmp_path):
    source = source_of([dataset_of(write_numbered(folder(tmp_path, "clip") / "h264.mp4", range(50)))])
    tar, offset, size = source.samples.place_of(0)
    with tar.open("r+b") as file:
        file.seek(offset + 100)
        file.write(bytes(size - 100))
    with pytest.raises(VltkError, match=rf"The video \w+ in {tar} is damaged .*vltk verify"):
        source.load(np.array([0]))
