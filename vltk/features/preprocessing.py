"""How a model wants its pixels, as its publisher says: a resize, a central crop and a normalisation."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from vltk.errors import UsageError
from vltk.features.checkpoint import Checkpoint
from vltk.features.interface import Size

Box = tuple[float, float, float, float]  # x0 y0 x1 y1 in 0..1

PROCESSOR = "preprocessor_config.json"
JOINT_PROCESSOR = "processor_config.json"  # of images and text together
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them
LONGEST_RATIO = 32  # of the sides: enlarging a thinner sliver whole could take gigabytes
USUAL: dict[str, Any] = {
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
# Processors whose files are read without importing transformers, and what it assumes where they are silent.
PLAIN_PROCESSORS: dict[str, dict[str, Any]] = {
    "detr": {"resample": 2},
    "vit": {"resample": 2},
    "bit": {"resample": 3, "do_center_crop": True},
}


@dataclass(frozen=True)
class Preprocessing:
    """A resize, a central crop, then (pixel / 255 - mean) / std."""

    short_side: int
    long_side_limit: int | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    squash: Size | None = None  # the size to resize to, if the aspect ratio is not kept
    crop: Size | None = None
    filter: str = "bilinear"
    # Libraries differ by a grey level in resizing, and by a pixel in where an odd margin puts the crop.
    resizer: str = "torch"
    rounds_crop: bool = False
    bgr: bool = False

    @classmethod
    def published_with(cls, checkpoint: Checkpoint) -> "Preprocessing":
        """That of a transformers model."""
        if plain := cls.plainly_stated(checkpoint):
            return plain
        from vltk.features.processors import measured_preprocessing

        return measured_preprocessing(checkpoint)

    @classmethod
    def plainly_stated(cls, checkpoint: Checkpoint) -> Self | None:
        stated = image_settings(checkpoint)
        kind = stated.get("image_processor_type") or stated.get("feature_extractor_type")
        kind = (kind or checkpoint.settings("config.json").get("model_type", "")).lower()
        kind = kind.partition("imageprocessor")[0].partition("featureextractor")[0]
        if kind not in PLAIN_PROCESSORS:
            return None
        settings = USUAL | PLAIN_PROCESSORS[kind] | stated
        if isinstance(side := settings.get("size"), int):  # as older checkpoints have it
            settings["size"] = {
                "detr": {"shortest_edge": side, "longest_edge": settings.get("max_size", 1333)},
                "vit": {"height": side, "width": side},
            }.get(kind)
        match settings:
            case {"image_mean": [_, _, _] as mean, "image_std": [_, _, _] as std} if (
                USUAL.items() <= settings.items() and all(map(is_number, mean + std))
            ):
                return None if settings.get("pad_size") else cls.sized_as(settings, tuple(mean), tuple(std))
        return None

    @classmethod
    def sized_as(
        cls, settings: dict[str, Any], mean: tuple[float, ...], std: tuple[float, ...]
    ) -> Self | None:
        """With the sizes and the filter in the settings of a transformers image processor."""
        crop = None
        match settings:
            case {"do_center_crop": True, "crop_size": {"height": int(height), "width": int(width)}}:
                crop = height, width
            case {"do_center_crop": True}:
                return None
        rest: dict[str, Any] = {"crop": crop, "filter": FILTERS[settings.get("resample", 2)]}
        match settings.get("size"):
            case {"shortest_edge": int(short)}:
                found = cls(short, settings["size"].get("longest_edge"), mean, std, **rest)
            case {"height": int(height), "width": int(width)}:
                found = cls(min(height, width), None, mean, std, (height, width), **rest)
            case _:
                return None
        return None if crop and max(crop) > found.short_side and crop != found.squash else found

    @classmethod
    def of_timm(cls, checkpoint: Checkpoint, side: int | None) -> Self:
        """timm's transform for evaluation, at the published size or at `side`."""
        config = checkpoint.settings("config.json")
        settings = config.get("pretrained_cfg", config)
        channels, height, width = settings.get("input_size", (3, 224, 224))
        mode, share = settings.get("crop_mode", "center"), settings.get("crop_pct") or 0.875
        if channels != 3 or share > 1 or (mode != "squash" and (mode != "center" or height != width)):
            raise UsageError(
                f"{checkpoint.name} wants its pixels in a way that vltk does not follow "
                f"({channels} x {height} x {width}, crop mode {mode}): choose another model."
            )
        if side:
            height, width = (length * side // min(height, width) for length in (height, width))
        resized = math.floor(height / share), math.floor(width / share)
        return cls(
            min(resized),
            None,
            tuple(settings.get("mean", (0.485, 0.456, 0.406))),
            tuple(settings.get("std", (0.229, 0.224, 0.225))),
            squash=resized if mode == "squash" else None,
            crop=(height, width),
            filter=settings.get("interpolation", "bicubic"),
            resizer="pillow",
            rounds_crop=True,
        )

    def described(self) -> dict[str, Any]:
        """For a manifest: the fields that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def fixed_size(self) -> Size | None:
        return self.crop or self.squash

    @property
    def side(self) -> int:
        """The short side that the model sees."""
        return min(self.fixed_size or [self.short_side])

    def with_short_side(self, pixels: int) -> Self:
        """The model sees this short side, and every other length keeps its proportion."""

        def scaled(size: Size | None) -> Size | None:
            return size and (size[0] * pixels // self.side, size[1] * pixels // self.side)

        return replace(
            self,
            short_side=self.short_side * pixels // self.side,
            long_side_limit=self.long_side_limit and round(self.long_side_limit * pixels / self.side),
            squash=scaled(self.squash),
            crop=scaled(self.crop),
        )

    def resized(self, size: Size) -> Size:
        """Rounded as transformers and torchvision round, except that no side ever reaches zero."""
        if self.squash:
            return self.squash
        short, long = sorted(size)
        exact: float = self.short_side
        if self.long_side_limit and long / short * self.short_side > self.long_side_limit:
            exact = self.long_side_limit * short / long
        if round(exact) == short and (self.long_side_limit or long <= LONGEST_RATIO * short):
            return size
        short, long = max(round(exact), 1), min(int(exact * long / short), LONGEST_RATIO * self.short_side)
        return (long, short) if size[0] > size[1] else (short, long)

    def input_size(self, size: Size) -> Size:
        return self.crop or self.resized(size)

    def trimmed(self, size: Size) -> Size:
        """The central part of an image that is worth resizing: all of it, but for a sliver to be cropped."""
        if not self.crop or self.squash:
            return size
        return min(size[0], LONGEST_RATIO * size[1]), min(size[1], LONGEST_RATIO * size[0])

    def crop_corner(self, resized: Size) -> Size:
        margins = [(whole - kept) / 2 for whole, kept in zip(resized, self.crop or resized, strict=True)]
        top, left = (round(margin) if self.rounds_crop else int(margin) for margin in margins)
        return top, left

    def window(self, size: Size) -> Box:
        """The part of an image of this size that the model sees."""
        trimmed = self.trimmed(size)
        resized = self.resized(trimmed)
        spans = []
        for axis, corner in enumerate(self.crop_corner(resized)):
            start, scale = (size[axis] - trimmed[axis]) // 2, trimmed[axis] / resized[axis]
            edges = corner, corner + (self.crop or resized)[axis]
            spans.append([(start + edge * scale) / size[axis] for edge in edges])
        (top, bottom), (left, right) = spans
        return left, top, right, bottom


def image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.has(PROCESSOR) or not checkpoint.has(JOINT_PROCESSOR):
        return checkpoint.settings(PROCESSOR)
    return checkpoint.settings(JOINT_PROCESSOR).get("image_processor") or checkpoint.settings(PROCESSOR)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
