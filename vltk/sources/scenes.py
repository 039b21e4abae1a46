"""Scenes of coloured shapes: what is in them, and the words for one shape."""

import random
from dataclasses import dataclass, replace
from typing import Any

COLOURS = {
    "red": (220, 30, 30),
    "orange": (255, 140, 0),
    "yellow": (245, 220, 20),
    "green": (30, 160, 50),
    "blue": (30, 70, 230),
    "purple": (140, 40, 190),
    "pink": (255, 130, 200),
    "black": (20, 20, 20),
}
KINDS = ("circle", "square", "triangle", "star", "cross")
RADII = {"small": (0.085, 0.105), "large": (0.14, 0.16)}  # of the picture's side
GRID = 3  # each shape keeps within a cell of its own, so that words for places are never borderline
PLACES = (
    *("at the top left", "at the top", "at the top right"),
    *("on the left", "in the middle", "on the right"),
    *("at the bottom left", "at the bottom", "at the bottom right"),
)


@dataclass(frozen=True)
class Shape:
    kind: str
    colour: str
    size: str
    x: float  # the centre, in 0..1
    y: float
    radius: float

    @property
    def place(self) -> str:
        return PLACES[int(self.y * GRID) * GRID + int(self.x * GRID)]

    @property
    def box(self) -> list[float]:
        return [self.x - self.radius, self.y - self.radius, self.x + self.radius, self.y + self.radius]

    def phrase(self, size: bool = False, place: bool = False) -> str:
        words = f"{self.size + ' ' if size else ''}{self.colour} {self.kind}"
        return f"{'an' if words[0] in 'aeiou' else 'a'} {words}{' ' + self.place if place else ''}"

    def but(self, **changes: Any) -> "Shape":
        return replace(self, **changes)


@dataclass(frozen=True)
class Scene:
    shapes: tuple[Shape, ...]  # no two of one colour
    background: int  # a grey level

    @property
    def colours(self) -> list[str]:
        return [shape.colour for shape in self.shapes]


def make_scene(name: str) -> Scene:
    """The scene is a function of its name alone."""
    rng = random.Random(name)
    count = rng.choices((1, 2, 3), weights=(1, 5, 4))[0]
    shapes = []
    for colour, cell in zip(rng.sample(list(COLOURS), count), rng.sample(range(GRID**2), count), strict=True):
        size = rng.choice(list(RADII))
        radius = rng.uniform(*RADII[size])
        x, y = (rng.uniform(at / GRID + radius, (at + 1) / GRID - radius) for at in divmod(cell, GRID))
        shapes.append(Shape(rng.choice(KINDS), colour, size, x, y, radius))
    return Scene(tuple(shapes), rng.randint(215, 245))
