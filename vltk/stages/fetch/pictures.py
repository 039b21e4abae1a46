"""What is particular to images in a fetch: the recipe that they are stored by, and where their boxes go."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from vltk.media.images import BadImage, prepare_image
from vltk.media.recipe import SQUARE_MODES, WHOLE, Box, Recipe
from vltk.sources.source import Row
from vltk.stages.fetch.records import Outcome, Recorder, failure
from vltk.store.shards import SUCCESS

WEB_SIZE, BYTES_PER_PIXEL = (1067, 800), {"jpg": 0.3, "webp": 0.3, "png": 1.7}  # of a typical photo

Boxes = list[list[float]]


@dataclass(frozen=True, kw_only=True)
class PictureRecorder(Recorder):
    noun = "images"
    typical_seconds = 0.01

    recipe: Recipe

    @property
    def extension(self) -> str:
        return self.recipe.encode_format

    def identity(self) -> dict[str, Any]:
        defaults = asdict(Recipe())
        chosen = {name: value for name, value in asdict(self.recipe).items() if value != defaults[name]}
        return chosen | super().identity()

    def typical_bytes(self) -> float:
        size = self.recipe.scaled(WEB_SIZE)
        pixels = min(size) ** 2 if self.recipe.resize_mode == "center_crop" else math.prod(size)
        return pixels * BYTES_PER_PIXEL[self.extension]

    def convert(self, row: Row, data: bytes) -> tuple[bytes | None, Outcome]:
        try:
            file, info = prepare_image(data, self.recipe, row.blur)
        except BadImage as error:
            return None, failure("failed_to_resize", error.failure, str(error))
        return file, {"status": SUCCESS, **vars(info)}

    def outcome_from(self, row: Row, stored: Mapping[str, Any]) -> Outcome | None:
        """An index does not say how a picture was turned or framed, which boxes may need to know."""
        annotations: list[Any] = [row.boxes or {}, *(example for _, example in row.examples)]
        for annotation in annotations:
            if annotation.get("boxes") and (
                self.recipe.resize_mode in SQUARE_MODES or _lies_sideways(annotation.get("drawn_on"), stored)
            ):
                return None
        return {**stored, "orientation": 1, "window": WHOLE}

    def fitted(self, table: str, example: dict[str, Any], outcome: Outcome) -> dict[str, Any]:
        """Boxes follow their picture into a crop or a border."""
        if not (boxes := example.get("boxes")):
            return example
        if outcome["orientation"] >= 5 and _lies_sideways(example.get("drawn_on"), outcome):
            boxes = _turned(boxes, outcome["orientation"])
        if outcome["window"] == WHOLE:
            return example | {"boxes": boxes}
        example = example | {"boxes": (boxes := seen_through(outcome["window"], boxes))}
        if table != "boxes":  # other columns point at them by position
            return example
        left = [at for at, (x0, y0, x1, y1) in enumerate(boxes) if x0 < x1 and y0 < y1]
        lists = [name for name in ("boxes", "labels", "attributes") if example.get(name)]
        return example | {name: [example[name][at] for at in left] for name in lists}


def _lies_sideways(drawn_on: Sequence[int] | None, sizes: Mapping[str, Any]) -> bool:
    """Whether boxes were drawn on the picture as its file lies, and not as it is shown."""
    width, height = drawn_on or (0, 0)
    return (width - height) * (sizes["original_width"] - sizes["original_height"]) < 0


def _turned(boxes: Boxes, orientation: int) -> Boxes:
    turned = []
    for y0, x0, y1, x1 in boxes:
        if orientation in (6, 7):
            x0, x1 = 1 - x1, 1 - x0
        if orientation in (7, 8):
            y0, y1 = 1 - y1, 1 - y0
        turned.append([x0, y0, x1, y1])
    return turned


def seen_through(window: Box, boxes: Boxes) -> Boxes:
    left, top, right, bottom = window
    axes = [(left, right - left), (top, bottom - top)] * 2
    return [
        [min(max((x - start) / length, 0), 1) for x, (start, length) in zip(box, axes, strict=True)]
        for box in boxes
    ]
