"""The `shapes-world` dataset: generated buildings, with a shape in each room, and ways through them."""

import itertools
import math
import random
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from vltk.media.images import encode_jpeg
from vltk.sources.buildings import LEFT_EDGE, Building, direction_between, shortest_paths
from vltk.sources.scenes import COLOURS, KINDS
from vltk.sources.shapes import OUTLINES, OVERSAMPLING
from vltk.sources.source import Listing, Obtain, Request, Row, Source

DEFAULT_VIEWPOINTS = 1200
ROOMS = list(itertools.product(range(2), range(4)))  # as many as there are colours
SPACING, DRIFT = 4.0, 0.3  # metres: no room is near enough to pass for another, and no two ways are as long
VIEWS, SIDE = 4, 32  # of a panorama, and of a view in pixels
VIEW_ANGLE = math.tau / VIEWS
EPISODES, MOST_MOVES = 16, 3  # in a building, and in an episode


def source(request: Request) -> Source:
    seed = request.seed or 0

    def rows(split: str) -> Iterator[Row]:
        for number in itertools.count():
            yield from _rows(f"{seed}-{split}-{number}")

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        return Listing(dict.fromkeys(("train", "val"), limit or DEFAULT_VIEWPOINTS), rows, read=_jpeg)

    identity = request.identity("shapes-world", "seed") | {"source": "shapes-world", "seed": seed}
    return Source("shapes-world", identity, open_, default_limit=DEFAULT_VIEWPOINTS)


def make_building(scan: str) -> tuple[Building, list[tuple[str, str]]]:
    """With the colour and kind of each room's shape. It is a function of its name alone."""
    rng, turn = random.Random(scan), LEFT_EDGE + VIEW_ANGLE / 2  # so a door is in the middle of a view
    axes = SPACING * np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
    positions = [[*(at + rng.uniform(-DRIFT, DRIFT) for at in (room @ axes).tolist()), 0.0] for room in ROOMS]
    links = [[at for at, other in enumerate(ROOMS) if math.dist(room, other) == 1] for room in ROOMS]
    shapes = [(colour, rng.choice(KINDS)) for colour in rng.sample(list(COLOURS), len(ROOMS))]
    return Building([str(at) for at in range(len(ROOMS))], positions, links), shapes


def _rows(scan: str) -> Iterator[Row]:
    (building, shapes), rng = make_building(scan), random.Random(f"{scan} episodes")
    names, graph, episodes = list(map(" ".join, shapes)), building.graph, []
    paths = [path for start in graph for path in shortest_paths(graph, start) if len(path) <= MOST_MOVES + 1]
    for number, path in enumerate(rng.sample(paths, EPISODES)):
        heading, _ = direction_between(*(building.positions[int(room)] for room in path[:2]))
        way = " then ".join(f"the {names[int(room)]}" for room in path[1:])
        told = {"id": f"{scan}-{number}", "instruction": f"{rng.choice(('go', 'walk'))} to {way}"}
        episodes.append(building.episode(scan, path, heading + rng.choice((-1, 0, 1)) * VIEW_ANGLE) | told)
    for row, doors in zip(building.rows(scan, episodes), building.links, strict=True):
        yield row._replace(captions=[" and ".join(f"the {names[room]}" for room in doors)])


def _jpeg(location: str) -> bytes:
    """Each view shows the shape of the next room that way, or else a wall."""
    scan, _, room = location.rpartition("_")
    (building, shapes), rng, side = make_building(scan), random.Random(location), SIDE * OVERSAMPLING
    image = Image.new("RGB", (VIEWS * side, side), (rng.randint(215, 245),) * 3)
    for other in building.links[int(room)]:
        heading, _ = direction_between(building.positions[int(room)], building.positions[other])
        view, (colour, kind) = (heading - LEFT_EDGE) % math.tau // VIEW_ANGLE, shapes[other]
        middle = view + rng.uniform(0.45, 0.55), rng.uniform(0.45, 0.55)
        points = (OUTLINES[kind] * rng.uniform(0.36, 0.44) + middle) * side
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=COLOURS[colour])
    return encode_jpeg(np.array(image.reduce(OVERSAMPLING)), subsampling="444")
