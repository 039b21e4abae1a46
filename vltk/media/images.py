"""The one path from an image file's bytes to upright sRGB pixels, and back to a file."""

import io
import math
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from vltk.media.blur import blurred
from vltk.media.colour import needs_conversion, to_srgb
from vltk.media.failures import BadMedia
from vltk.media.jpeg import can_scale, without_metadata
from vltk.media.recipe import ENCODE_FORMATS, WHOLE, Box, Recipe, Size

MAX_PIXELS = 120_000_000
# Pillow knows many more, some of which start other programs (EPS runs Ghostscript).
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO")
HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
# Pillow's readers report damaged files in all of these ways, so only its own calls are guarded with them.
DAMAGE = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, ArithmeticError),
    *(struct.error, Image.DecompressionBombError),
)


class BadImage(BadMedia):
    """Bytes that give no picture: `failure` is `not_image`, `corrupt_image`, `too_large` or `filtered`."""


@dataclass(frozen=True)
class ImageInfo:
    """Sizes are those of the upright picture; `orientation` is the EXIF value that was undone."""

    width: int
    height: int
    original_width: int
    original_height: int
    orientation: int
    window: Box = WHOLE  # the part of the upright picture that is shown, which a border makes larger


def decode_image(data: bytes, short_side: int | None = None) -> np.ndarray:
    """Upright sRGB pixels, uint8 [height, width, 3], with the short side at most `short_side`.

    Transparency goes onto white and an animation gives its first frame. Raises `BadImage`.
    """
    image = _open(data)
    return _upright(_pixels(image, data, Recipe(short_side)), _orientation(image))


def prepare_image(
    data: bytes, recipe: Recipe, blur: Sequence[Sequence[float]] = ()
) -> tuple[bytes, ImageInfo]:
    """The picture that `decode_image` gives, made to the recipe, as a file without metadata.

    A JPEG that needs no change keeps its compressed data, and so loses no quality.
    """
    image = _open(data)
    if objection := recipe.objection(image.size):
        raise BadImage("filtered", objection)
    pixels = _pixels(image, data, recipe)  # even if the bytes are kept: it proves them whole
    orientation = _orientation(image)
    # Detectors differ on whether they turn a photo, and a face must not be missed.
    if blur and orientation != 1:
        pixels = blurred(pixels, blur)
    pixels = _upright(pixels, orientation)
    original = image.size[::-1] if orientation >= 5 else image.size
    pixels, window = recipe.framed(blurred(pixels, blur) if blur else pixels, original)
    height, width = pixels.shape[:2]
    unchanged = (
        recipe.skip_reencode
        and recipe.encode_format == "jpg"
        and _is_plain_jpeg(image)
        and orientation == 1
        and (width, height) == original
        and not (blur or needs_conversion(image))
    )
    encoded = (unchanged and without_metadata(data)) or _encode(pixels, recipe)
    return encoded, ImageInfo(width, height, *original, orientation, window)


def encode_jpeg(pixels: np.ndarray, subsampling: str = "420", quality: int = Recipe.encode_quality) -> bytes:
    return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=subsampling)


def _encode(pixels: np.ndarray, recipe: Recipe) -> bytes:
    format, side = recipe.encode_format, max(pixels.shape)
    if side > ENCODE_FORMATS[format]:
        raise BadImage("too_large", f"a side of {side:,} pixels does not fit a .{format} file")
    if format == "jpg":
        return encode_jpeg(pixels, quality=recipe.encode_quality)
    # Greater efforts take about twice as long on photos, and save a few percent.
    options = {"png": {"compress_level": 3}, "webp": {"quality": recipe.encode_quality, "method": 2}}
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options[format])
    return file.getvalue()


def _open(data: bytes) -> Image.Image:
    """Read the header only, so that the size is checked before any memory is spent."""
    formats: tuple[str, ...] = FORMATS
    if data.startswith(HEIF_BRANDS, 4):
        from pi_heif import register_heif_opener

        register_heif_opener()
        formats += ("HEIF",)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=formats)
    except Image.DecompressionBombError:
        raise BadImage("too_large", f"more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadImage("not_image", _describe(data)) from None
    except DAMAGE as error:
        raise BadImage("corrupt_image", str(error)) from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImage("too_large", f"more than {MAX_PIXELS:,} pixels")
    return image


def _describe(data: bytes) -> str:
    start = data[:1024].lower()
    if b"<html" in start or b"<!doctype html" in start:
        return "a web page, not an image"
    if b"<svg" in start:
        return "an SVG drawing, which has no pixels"
    return f"not a known image format (it begins {data[:8]!r})" if data else "an empty file"


def _is_plain_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def _pixels(image: Image.Image, data: bytes, recipe: Recipe) -> np.ndarray:
    if _is_plain_jpeg(image) and (pixels := _decode_jpeg(data, image.size, recipe)) is not None:
        if not needs_conversion(image):
            return pixels
        small = Image.fromarray(pixels)
        small.info = image.info
        return to_srgb(small)
    try:
        with warnings.catch_warnings(action="ignore"):
            image.load()
    except DAMAGE as error:
        raise BadImage("corrupt_image", str(error)) from None
    return _resize(to_srgb(image), image.size, recipe.scaled(image.size))


def _decode_jpeg(data: bytes, size: Size, recipe: Recipe) -> np.ndarray | None:
    """Decode at 1/2, 1/4 or 1/8 size where that is enough; None if libjpeg-turbo objects."""
    target = recipe.scaled(size)
    spare = min(size) // min(target)
    divisor = next(n for n in (8, 4, 2) if n <= spare) if spare >= 2 and can_scale(data) else 1
    width, height = (math.ceil(side / divisor) if divisor > 1 else 0 for side in size)  # 0: full size
    try:
        pixels = simplejpeg.decode_jpeg(data, min_width=width, min_height=height)
    except ValueError:
        return None  # Pillow tells harmless oddities from missing data
    return _resize(pixels, size, target, divisor)


def _resize(pixels: np.ndarray, size: Size, target: Size, divisor: int = 1) -> np.ndarray:
    """`pixels` is a picture of `size`, already made smaller by `divisor`."""
    if target == size:
        return pixels
    import cv2  # slow to import, and small pictures never need it

    cv2.setNumThreads(0)  # callers run a process per core
    width, height = target
    if width * height > MAX_PIXELS:
        raise BadImage("too_large", f"more than {MAX_PIXELS:,} pixels once enlarged")
    if max(target) > max(size):
        return cv2.resize(pixels, target, interpolation=cv2.INTER_LANCZOS4)
    # By factors and not by size: a scaled decode rounds its sides up, and that margin is not picture.
    fx, fy = width * divisor / size[0], height * divisor / size[1]
    if 0.5 < min(fx, fy) <= 0.7:
        # A cubic alone would alias. Averaging areas is softer than this, and slow unless it halves.
        doubled = cv2.resize(pixels, None, fx=2 * fx, fy=2 * fy, interpolation=cv2.INTER_CUBIC)
        return cv2.resize(doubled[: 2 * height, : 2 * width], target, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_CUBIC if min(fx, fy) > 0.7 else cv2.INTER_AREA
    pixels = cv2.resize(pixels, None, fx=fx, fy=fy, interpolation=interpolation)
    return np.ascontiguousarray(pixels[:height, :width])


def _orientation(image: Image.Image) -> int:
    try:
        with warnings.catch_warnings(action="ignore"):
            value = image.getexif().get(ExifTags.Base.Orientation)
    except DAMAGE:
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
