"""The `shapes` dataset: generated scenes, drawn and put into words."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw

from vltk.media.images import encode_jpeg
from vltk.sources.scenes import COLOURS, Scene, Shape, make_scene
from vltk.sources.shape_tasks import examples_of
from vltk.sources.source import TRAIN, Boxes, Listing, Obtain, Request, Row, Source

DEFAULT_IMAGES = 2000
SIDE = 128
OVERSAMPLING = 3  # for smooth edges


def source(request: Request) -> Source:
    seed = request.seed or 0

    def rows(split: str) -> Iterator[Row]:
        # Fetched alone, `train` has scenes held out at random, which would part the pairs.
        earlier: deque[tuple[str, Scene]] = deque(maxlen=0 if request.split == TRAIN else 2)
        for number in itertools.count():
            scene = make_scene(name := f"{seed}-{split}-{number}")
            yield _row(name, scene, earlier)
            earlier.append((name, scene))

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        return Listing(dict.fromkeys(("train", "val"), limit or DEFAULT_IMAGES), rows, read=_jpeg)

    identity = request.identity("shapes", "seed") | {"source": "shapes", "seed": seed}
    return Source("shapes", identity, open_, default_limit=DEFAULT_IMAGES)


def _row(name: str, scene: Scene, earlier: Sequence[tuple[str, Scene]]) -> Row:
    boxes = Boxes(
        boxes=[shape.box for shape in scene.shapes],
        labels=[shape.kind for shape in scene.shapes],
        attributes=[shape.colour for shape in scene.shapes],
        drawn_on=[SIDE, SIDE],
    )
    captions = describe(scene, random.Random(f"{name} captions"))
    return Row(name, captions=captions, boxes=boxes, examples=examples_of(name, scene, earlier))


def _jpeg(name: str) -> bytes:
    return encode_jpeg(draw(make_scene(name)), subsampling="444")


def describe(scene: Scene, rng: random.Random) -> list[str]:
    """Five captions. Each names every shape's colour and kind, and a lone shape's place too."""

    def shuffled() -> list[Shape]:
        return rng.sample(scene.shapes, len(scene.shapes))

    def listed(*, size: bool, place: bool) -> str:
        *others, last = (shape.phrase(size, place or len(scene.shapes) == 1) for shape in shuffled())
        return f"{', '.join(others)} and {last}" if others else last

    first, *others = shuffled()
    if others:
        rest = "".join(f", with {shape.phrase(False, True)}" for shape in others[1:])
        related = f"{first.phrase()} {_relation(first, others[0])} {others[0].phrase()}{rest}"
    else:
        related = f"{first.phrase(size=True, place=True)}, on its own"
    how_many = ("one shape", "two shapes", "three shapes")[len(others)]
    return [
        f"{rng.choice(('', 'a picture of ', 'a drawing of '))}{listed(size=False, place=False)}",
        f"{how_many}: {listed(size=True, place=False)}",
        f"there is {listed(size=False, place=True)}",
        f"{rng.choice(('the picture shows', 'we can see'))} {listed(size=True, place=True)}",
        related,
    ]


def _relation(shape: Shape, other: Shape) -> str:
    if abs(shape.x - other.x) > abs(shape.y - other.y):
        return "to the left of" if shape.x < other.x else "to the right of"
    return "above" if shape.y < other.y else "below"


def draw(scene: Scene) -> np.ndarray:
    side = SIDE * OVERSAMPLING
    image = Image.new("RGB", (side, side), (scene.background,) * 3)
    canvas = ImageDraw.Draw(image)
    for shape in scene.shapes:
        points = (OUTLINES[shape.kind] * shape.radius + (shape.x, shape.y)) * side
        canvas.polygon(points.ravel().tolist(), fill=COLOURS[shape.colour])
    return np.array(image.reduce(OVERSAMPLING))


def _ring(radii: list[float]) -> np.ndarray:
    """Points at equal angles from the top, stretched to touch every side of the box."""
    angles = np.linspace(0, math.tau, len(radii), endpoint=False)
    points = np.stack([np.sin(angles), -np.cos(angles)], axis=1) * np.array(radii)[:, None]
    return 2 * (points - points.min(axis=0)) / np.ptp(points, axis=0) - 1


# [points, 2] as x, y in -1..1
OUTLINES = {
    "circle": _ring([1.0] * 48),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "triangle": _ring([1.0] * 3),
    "star": _ring([1.0, 0.45] * 5),
    "cross": np.array(
        [
            (-1, -3),
            (1, -3),
            (1, -1),
            (3, -1),
            (3, 1),
            (1, 1),
            (1, 3),
            (-1, 3),
            (-1, 1),
            (-3, 1),
            (-3, -1),
            (-1, -1),
        ]
    )
    / 3,
}
