"""Any Pillow mode and colour profile to 8-bit sRGB on white."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


def to_srgb(image: Image.Image) -> np.ndarray:
    """uint8 [height, width, 3]."""
    transform = _transform(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if transform:
        image = transform.apply(image.convert(transform.input_mode))
    if alpha:
        image = Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), alpha)
    return np.array(image.convert("RGB"))


def needs_conversion(image: Image.Image) -> bool:
    """Whether the image carries a usable colour profile other than sRGB."""
    return _transform(image) is not None


def _transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    return _transform_from(profile, "CMYK" if image.mode == "CMYK" else "RGB")


@lru_cache(maxsize=32)
def _transform_from(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (source.profile.profile_description or "").lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # broken, or made for another mode: viewers ignore it too


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = max(1.0 if image.mode == "F" else 65535.0, values.max())
    grey = (values.clip(0) * (255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
