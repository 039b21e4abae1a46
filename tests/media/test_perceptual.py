import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from vltk.media.perceptual import look_of, near_pairs


def perceptual_hash(data):
    return look_of(data).phash


def jpeg(image, quality=95):
    file = io.BytesIO()
    image.convert("RGB").save(file, "JPEG", quality=quality)
    return file.getvalue()


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 2, 40, 900]), st.integers(0, 10))
def test_near_pairs_are_those_of_comparing_all(seed, count, distance):
    rng = np.random.default_rng(seed)
    centres = rng.integers(0, 2**64, 5, dtype=np.uint64)
    flips = np.packbits(rng.random((count, 64)) < 0.05, 1).view(np.uint64).ravel()
    hashes = rng.permutation(np.unique(rng.choice(centres, count) ^ flips))
    expected = np.argwhere(np.triu(np.bitwise_count(hashes[:, None] ^ hashes) <= distance, 1))
    assert near_pairs(hashes, distance).tolist() == expected.tolist()


def test_copies_are_near_and_other_photos_are_far(test_data):
    paths = sorted((test_data / "coco-mini").rglob("*.jpg"))[:30]
    hashes = [perceptual_hash(path.read_bytes()) for path in paths]
    assert len(hashes) == 30
    assert not len(near_pairs(np.array(hashes, np.uint64), 10))
    for path, own in zip(paths, hashes, strict=True):
        image = Image.open(path).convert("RGB")
        copies = [jpeg(image.reduce(2), 40), jpeg(ImageOps.pad(image, (256, 256), color="white"))]
        assert max((own ^ perceptual_hash(copy)).bit_count() for copy in copies) <= 4, path


@pytest.mark.parametrize("size", [(1, 1), (300, 2), (64, 64)])
@pytest.mark.parametrize("colour", ["white", "red"])
def test_a_blank_picture_has_no_hash(size, colour):
    assert perceptual_hash(jpeg(Image.new("RGB", size, colour))) is None
