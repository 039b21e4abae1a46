"""How the rows of each kind of features are drawn. Every row's box is in 0..1 of the whole picture."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vltk.reports.page import COLOURS, Box

Arrays = Mapping[str, np.ndarray]  # a sample's members, each [rows, width]

MOST_BOXES, MOST_NAMED, MOST_NUMBERED = 1024, 8, 64
CONFIDENT = 0.5
LETTER_WIDTH, LABEL_HEIGHT = 0.026, 0.06  # roughly, as shares of a picture
TINT = 0.45
ROWS_TO_FIT = 400
WHITE = "#ffffff"
GOLDEN = 0.618034  # of a turn, which keeps the hues of near numbers far apart


class Overlay:
    def __init__(self, details: Mapping[str, Any], shown: Sequence[Arrays]) -> None:
        self._details, first = details, shown[0]
        self._leading = details.get("leading_rows", 0)  # a class token has all that was seen as its box
        is_grid = np.prod(details.get("grid") or 1) > 1 and "times" not in first
        learned = [one["features"][self._leading :] for one in shown if "features" in one]
        is_tinted = is_grid and learned and learned[0].dtype != np.uint8
        self._tints = _Tints(np.concatenate(learned)) if is_tinted else None
        self.are_regions = not details.get("grid") and "classes" in first
        self._are_codes, self._is_timed = "codes" in first, "times" in first
        self._are_whole = all((one["boxes"] == (0, 0, 1, 1)).all() for one in shown)

    @property
    def legend(self) -> str:
        if self._are_codes:
            text = "Each cell has the colour of its code, and its number where there is room."
        elif self.are_regions:
            text = (
                f"The first {MOST_NAMED} regions that are at least {CONFIDENT:.0%} sure of their class are "
                "coloured, and named where there is room. The others are faint."
            )
        elif self._tints:
            text = (
                "Cells with like features have like colours: red, green and blue are the first three "
                "principal components over these pictures."
            )
        elif self._are_whole:
            text = "No row is of one part of the picture."
        else:
            text = "Each box is the part of the picture that a row describes."
        return text + " The marks on a timeline are the moments that the rows describe." * self._is_timed

    def boxes(self, arrays: Arrays) -> list[Box]:
        own = {name: values[self._leading :] for name, values in arrays.items()}
        corners = own["boxes"].astype(float)
        if len(corners) > MOST_BOXES:  # only all that they cover
            return [Box([*corners[:, :2].min(0), *corners[:, 2:].max(0)])]
        if self.are_regions and "classes" in own:
            return self._regions(own)
        labels, colours, fill = [""] * len(corners), [COLOURS[0]] * len(corners), 0.0
        if self._are_codes:
            codes = own["codes"][:, 0].tolist()
            colours, fill = [_hex(colorsys.hsv_to_rgb(GOLDEN * code % 1, 0.7, 0.8)) for code in codes], 0.3
            labels = list(map(str, codes)) if len(codes) <= MOST_NUMBERED else labels
        elif self._tints and "features" in own:
            colours, fill = self._tints.of(own["features"]), TINT
        elif len(corners) == 1:
            return [] if self._are_whole else [Box(corners[0].tolist())]
        each = zip(corners.tolist(), labels, colours, strict=True)
        return [Box(box, label, colour, fill, is_faint=True) for box, label, colour in each]

    def _regions(self, arrays: Arrays) -> list[Box]:
        classes, confidences = self._likeliest(arrays, "classes")
        named = np.flatnonzero(confidences >= CONFIDENT)[:MOST_NAMED]
        corners = arrays["boxes"].tolist()
        faint = [Box(box, colour=WHITE, is_faint=True) for at, box in enumerate(corners) if at not in named]
        boxes: list[Box] = []
        for at in named:
            names = self._details.get("classes")  # imported files have only numbers
            words = [names[classes[at]] if names else f"class {classes[at]}"]
            if self._details.get("attributes") and "attributes" in arrays:
                attributes, sureness = self._likeliest(arrays, "attributes")
                words[:0] = [self._details["attributes"][attributes[at]]] * int(sureness[at] >= CONFIDENT)
            words += [f"{confidences[at]:.0%}"] * int(confidences[at] < 1)
            box = Box(corners[at], " ".join(words), COLOURS[classes[at] % len(COLOURS)])
            boxes.append(replace(box, label="") if any(_collide(box, other) for other in boxes) else box)
        return faint + boxes[::-1]  # the first is drawn on top

    def _likeliest(self, arrays: Arrays, member: str) -> tuple[np.ndarray, np.ndarray]:
        values = arrays[member]
        if member in self._details.get("labelled", ()):  # stored as just that
            return values[:, 0].astype(int), values[:, 1]
        return values.argmax(1), values.max(1)


class _Tints:
    """Colours from the first three principal components."""

    def __init__(self, features: np.ndarray) -> None:
        some = np.nan_to_num(features[np.random.default_rng(0).permutation(len(features))[:ROWS_TO_FIT]])
        some = _directions(some)
        self._mean = some.mean(0)
        some -= self._mean
        axes = some.T @ np.linalg.eigh(some @ some.T)[1][:, :-4:-1]  # [width, 3]
        self._axes = np.pad(axes / (4 * (some @ axes).std(0) + 1e-12), ((0, 0), (0, 3 - axes.shape[1])))

    def of(self, features: np.ndarray) -> list[str]:
        shares = 0.5 + (_directions(np.nan_to_num(features)) - self._mean) @ self._axes
        return list(map(_hex, shares.clip(0, 1).tolist()))


def _collide(one: Box, other: Box) -> bool:
    """Whether their labels would."""
    (left, right, top), (its_left, its_right, its_top) = _label_place(one), _label_place(other)
    return bool(other.label) and abs(top - its_top) < LABEL_HEIGHT and left < its_right and its_left < right


def _label_place(box: Box) -> tuple[float, float, float]:
    """Its left, right and top."""
    (x0, y0, x1, _), width = box.corners, LETTER_WIDTH * (len(box.label) + 1)
    left = x1 - width if box.is_label_leftwards else x0
    return left, left + width, y0 if box.is_label_inside else y0 - LABEL_HEIGHT


def _directions(features: np.ndarray) -> np.ndarray:
    """A few rows are far longer than the rest, and would take all the colours."""
    values = features.astype(np.float32)
    return values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-12)


def _hex(shares: Sequence[float]) -> str:
    return "#" + "".join(f"{round(255 * share):02x}" for share in shares)
