import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.media.test_images import difference, exif, saved
from tests.servers import picture
from vltk.media.images import BadImage, decode_image, prepare_image
from vltk.media.recipe import RESIZE_MODES, Recipe

PILLOWS_WAY = {
    "keep_ratio": ImageOps.cover,
    "keep_ratio_largest": ImageOps.contain,
    "center_crop": ImageOps.fit,
    "border": lambda image, size: ImageOps.pad(image, size, color="white"),
    "no": lambda image, size: image,
}


@pytest.mark.parametrize("size", [(600, 300), (30, 60)])
@pytest.mark.parametrize("mode", RESIZE_MODES)
def test_each_mode_gives_what_pillow_does(mode, size):
    data = picture(size=size, exif=exif(6))
    expected = PILLOWS_WAY[mode](ImageOps.exif_transpose(Image.open(io.BytesIO(data))), (128, 128))
    jpeg, info = prepare_image(data, Recipe(128, mode, enlarge=True))
    assert (info.width, info.height) == expected.size
    assert difference(decode_image(jpeg), expected) < 3


@pytest.mark.parametrize("mode", RESIZE_MODES)
def test_without_enlarging_a_small_picture_is_left_as_it_is(mode):
    assert prepare_image(picture(), Recipe(128, mode))[0] == picture()


@given(st.integers(1, 900), st.integers(1, 40), st.integers(1, 70), st.sampled_from(["JPEG", "PNG"]))
def test_any_shape_comes_out_at_the_size_asked_for(width, height, side, format):
    data = picture(size=(width, height), format=format)
    for mode, sides in {
        "center_crop": (min, max),
        "border": (min, max),
        "keep_ratio_largest": (max,),
    }.items():
        pixels = decode_image(prepare_image(data, Recipe(side, mode, enlarge=True))[0])
        assert {pick(pixels.shape[:2]) for pick in sides} == {side}


def test_a_sliver_is_not_enlarged_into_gigabytes():
    with pytest.raises(BadImage, match="once enlarged"):
        prepare_image(picture(size=(5000, 1)), Recipe(512, "center_crop", enlarge=True))


def test_the_quality_is_libjpegs():
    jpeg, _ = prepare_image(picture(), Recipe(encode_quality=40, skip_reencode=False))
    ours, theirs = (Image.open(io.BytesIO(data)).quantization for data in (jpeg, picture(quality=40)))
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "passes", "fails"),
    [("min_image_size", 32, 33), ("max_image_area", 48 * 32, 48 * 32 - 1), ("max_aspect_ratio", 1.5, 1.49)],
)
def test_filters_go_by_the_size_received(name, passes, fails):
    assert prepare_image(picture(), Recipe(8, **{name: passes}))[1].height == 8
    with pytest.raises(BadImage, match=name.replace("_", "-")) as caught:
        prepare_image(picture(), Recipe(8, **{name: fails}))
    assert caught.value.failure == "filtered"


@pytest.mark.parametrize(("orientation", "corners"), [(1, [0]), (3, [0, 3])])
def test_a_box_is_blurred_whichever_way_up_it_was_drawn_and_the_rest_is_not(orientation, corners):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96), dtype=np.uint8))
    data = saved(noise, "JPEG", exif=exif(orientation))
    boxes = [[-0.01, 0, 0.3, 0.3], [0.5, 0.5, 0.5, 0.5], [1.1, 1.1, 1.2, 1.2]]
    pixels = decode_image(prepare_image(data, Recipe(), boxes)[0])
    ends = (slice(28), slice(-28, None))
    spreads = [pixels[rows, columns].std() for rows in ends for columns in ends]
    assert all(spread < 15 if at in corners else spread > 60 for at, spread in enumerate(spreads))


def test_webp_follows_the_quality_and_refuses_a_side_that_it_cannot_hold():
    low, high = (
        prepare_image(picture(), Recipe(encode_format="webp", encode_quality=q))[0] for q in (20, 95)
    )
    assert len(low) < len(high)
    with pytest.raises(BadImage, match="does not fit"):
        prepare_image(picture(size=(17_000, 1)), Recipe(encode_format="webp"))
