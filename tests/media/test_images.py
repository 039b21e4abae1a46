import io
import random
import struct
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from tests.servers import picture
from vltk.media.images import BadImage, decode_image, prepare_image
from vltk.media.recipe import Recipe


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def exif(orientation=1, gps=False):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    if gps:
        tags[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: b"SECRET PLACE"}
    return tags.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_undone_as_pillow_does(format, orientation):
    data = picture(size=(96, 64), format=format, exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert difference(decode_image(data), upright) < 1
    jpeg, info = prepare_image(data, Recipe(32))
    assert (info.original_width, info.original_height) == upright.size
    assert difference(decode_image(jpeg), upright.reduce(2)) < 6


@pytest.mark.parametrize("short_side", [20, 37, 75, 100, 299, 300, 1000])
def test_the_short_side_is_capped_and_never_enlarged(short_side):
    data = picture(size=(401, 300))
    pixels = decode_image(data, short_side)
    side = min(short_side, 300)
    assert pixels.shape == (side, round(401 * side / 300), 3)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    reference = Image.open(io.BytesIO(data)).resize(pixels.shape[1::-1], Image.Resampling.LANCZOS)
    assert difference(pixels, reference) < 5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "16-bit"])
def test_transparency_goes_onto_white(mode):
    logo = np.zeros((8, 8, 4), np.uint8)
    logo[:4, :, 3] = 255  # black above, clear below
    if mode == "16-bit":
        data = cv2.imencode(".png", logo.astype(np.uint16) * 257)[1].tobytes()
    else:
        data = saved(Image.fromarray(logo).convert(mode))
    pixels = decode_image(data)
    assert (pixels[:4] == 0).all() and (pixels[4:] == 255).all()


def test_deep_greyscale_is_scaled_and_not_clipped():
    data = saved(Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)))
    assert decode_image(data)[0, :, 0].tolist() == [0, 100, 255]


def test_an_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert decode_image(saved(red, "GIF", save_all=True, append_images=[blue]))[0, 0].tolist() == [255, 0, 0]


def test_a_jpeg_that_needs_no_change_keeps_its_pixels_and_loses_its_location():
    data = picture(exif=exif(gps=True), xmp=b"<gps>SECRET</gps>", comment="SECRET")
    assert data.count(b"SECRET") == 3
    jpeg, _ = prepare_image(data, Recipe(512))
    assert b"SECRET" not in jpeg
    assert np.array_equal(decode_image(jpeg), decode_image(data))
    assert (
        b"SECRET" not in prepare_image(picture() + data, Recipe(512))[0]
    )  # a second picture, as phones append
    late_comment = picture()[:-2] + b"\xff\xfe\x00\x08SECRET\xff\xd9"
    assert b"SECRET" not in prepare_image(late_comment, Recipe(512))[0]


@pytest.mark.parametrize(("encode_format", "name"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP")])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_every_encoding_has_upright_pixels_and_no_location(encode_format, name, format, orientation):
    data = picture(size=(96, 64), format=format, exif=exif(orientation, gps=True), xmp=b"<gps>SECRET</gps>")
    assert b"SECRET" in data
    stored, _ = prepare_image(data, Recipe(encode_format=encode_format))
    image = Image.open(io.BytesIO(stored))
    assert image.format == name and b"SECRET" not in stored and not image.getexif()
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert difference(image, upright) < (0.01 if name == "PNG" else 3)


def test_broken_metadata_is_shrugged_off():
    data = picture(exif=b"Exif\0\0MM\0*\xff\xff\xff\xff", xmp=b"\xff\xfe", icc_profile=b"not a profile")
    assert np.array_equal(decode_image(data), decode_image(picture()))


def png_claiming(width, height):
    data = picture(format="PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "failure"),
    [
        (b"", "not_image"),
        (b"<!DOCTYPE html><html>Gone</html>", "not_image"),
        (picture(size=(400, 300))[:3000], "corrupt_image"),
        (picture(size=(400, 300), format="PNG")[:3000], "corrupt_image"),
        (png_claiming(30_000, 30_000), "too_large"),
        (png_claiming(12_000, 12_000), "too_large"),
    ],
    ids=range(6),
)
def test_bad_images_have_a_class(data, failure):
    with pytest.raises(BadImage) as caught:
        prepare_image(data, Recipe(64))
    assert caught.value.failure == failure


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "ICO"])
def test_damage_gives_a_picture_or_a_bad_image_and_nothing_else(format):
    rng, whole = random.Random(0), picture(format=format, exif=exif(6))
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 300))] = rng.randrange(256)
        with suppress(BadImage):
            assert min(decode_image(prepare_image(bytes(data), Recipe(8))[0]).shape[:2]) <= 8


def test_real_orientations_all_give_one_picture(test_data):
    files = sorted(test_data.glob("awkward-images/exif-orientation/*.jpg"))
    pictures = [decode_image(file.read_bytes(), 100) for file in files]
    assert len(pictures) == 9
    assert all(difference(pixels, pictures[1]) < 3 for pixels in pictures)


def test_real_awkward_files_match_a_plain_colour_managed_reading(test_data):
    files = [file for file in test_data.glob("awkward-images/formats/*") if file.suffix != ".svg"]
    assert len(files) > 20
    for file in files:
        jpeg, info = prepare_image(file.read_bytes(), Recipe(64))
        image = Image.open(file)
        profile = image.info.get("icc_profile")
        if image.mode in ("RGB", "RGBA", "CMYK") and profile and profile[16:20] != b"GRAY":
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(
                image, io.BytesIO(profile), target, outputMode=image.mode.replace("CMYK", "RGB")
            )
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        expected = np.asarray(on_white.convert("RGB"))
        assert difference(decode_image(file.read_bytes()), expected) < 1, file.name
        assert (info.original_width, info.original_height) == image.size
        assert difference(decode_image(jpeg).mean(axis=(0, 1)), expected.mean(axis=(0, 1))) < 2, file.name
        assert not Image.open(io.BytesIO(jpeg)).getexif()


def test_a_tiff_whose_offsets_are_fractions_is_a_bad_image():
    strip_offsets = struct.pack("<HH", 273, 4)
    data = picture(format="TIFF").replace(strip_offsets, struct.pack("<HH", 273, 5))
    with pytest.raises(BadImage):
        decode_image(data)
