"""How a model wants its pixels, as its `preprocessor_config.json` says."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from vltk.errors import UsageError
from vltk.features.checkpoint import Checkpoint
from vltk.features.interface import Size

BILINEAR = 2  # as Pillow numbers its filters
USUAL: dict[str, Any] = {
    "do_resize": True,
    "resample": BILINEAR,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}


@dataclass(frozen=True)
class Preprocessing:
    """A bilinear resize that keeps the aspect ratio, then (pixel / 255 - mean) / std."""

    short_side: int
    long_side_limit: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def published_with(cls, checkpoint: Checkpoint) -> Self:
        settings = USUAL | checkpoint.settings("preprocessor_config.json")
        if isinstance(settings.get("size"), int):  # as older checkpoints have it
            settings["size"] = {"shortest_edge": settings["size"], "longest_edge": settings.get("max_size")}
        match settings:
            case {
                "size": {"shortest_edge": int(short), "longest_edge": int(long)},
                "image_mean": [_, _, _] as mean,
                "image_std": [_, _, _] as std,
            } if USUAL.items() <= settings.items() and all(map(is_number, mean + std)):
                return cls(short, long, tuple(mean), tuple(std))
        raise UsageError(
            f"The image processor of {checkpoint.name} does something other than resize by the shortest and "
            "longest edge and normalise, which is all that vltk follows: choose another model."
        )

    def with_short_side(self, pixels: int) -> Self:
        """The limit on the long side keeps its proportion."""
        limit = round(self.long_side_limit * pixels / self.short_side)
        return replace(self, short_side=pixels, long_side_limit=limit)

    def resized(self, size: Size) -> Size:
        """Rounded as transformers rounds, except that no side ever reaches zero."""
        short, long = sorted(size)
        exact: float = self.short_side
        if long / short * self.short_side > self.long_side_limit:
            exact = self.long_side_limit * short / long
        if round(exact) == short:
            return size
        short, long = max(round(exact), 1), int(exact * long / short)
        return (long, short) if size[0] > size[1] else (short, long)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
