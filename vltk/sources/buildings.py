"""What navigation moves through: viewpoints, each with a panorama, and the links between them.

A heading turns clockwise from the y axis, and z is up, as in Matterport3D. A view's box is its part of a
panorama that spans a full turn from left to right, and half a turn from top to bottom.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from vltk.metrics.navigation import Graph, distances, graph_of
from vltk.sources.cells import BadCell
from vltk.sources.source import Row

VIEW_ANGLE = math.pi / 6  # between two of Room-to-Room's views
LEFT_EDGE = -VIEW_ANGLE / 2  # a panorama's first heading, so that none of those views is cut in two
# Twelve headings from 0: first looking down, then level, then up.
VIEW_BOXES = [[at / 12, top / 6, (at + 1) / 12, (top + 1) / 6] for top in (3.5, 2.5, 1.5) for at in range(12)]


def check_episode(example: Mapping[str, Any], images: int) -> None:
    """Of a user's row for the table `paths`. Raises `BadCell`."""
    names, positions, links = (example[column] for column in ("viewpoints", "positions", "links"))
    if not len(names) == len(set(names)) == len(positions) == len(links) == images:
        raise BadCell("each viewpoint needs a name of its own, an image, a position and a list of links")
    if not all(one and len(one) == 3 and None not in one for one in positions):
        raise BadCell("each position must be x, y and z")
    if not all(own is not None and all(at in range(len(names)) for at in own) for own in links):
        raise BadCell("its links must be positions among its viewpoints, from 0")
    path, graph = example.get("path") or names[:1], graph_of(names, positions, links)
    if path[0] != names[0]:
        raise BadCell(f"its first viewpoint must be its start, {path[0]!r}")
    for here, there in pairwise(path):
        if there not in graph[here]:
            raise BadCell(f"its path goes from {here!r} to {there!r}, which have no link")


def directions_of(boxes: Any) -> tuple[Any, Any]:
    """The headings and elevations of the middles of an array's or a tensor's boxes."""
    left, top, right, bottom = boxes.T
    return LEFT_EDGE + (left + right) * math.pi, (1 - top - bottom) * math.pi / 2


def direction_between(here: Sequence[float], there: Sequence[float]) -> tuple[float, float]:
    east, north, up = (far - near for near, far in zip(here, there, strict=True))
    return math.atan2(east, north), math.atan2(up, math.hypot(east, north))


def shortest_paths(graph: Graph, origin: str) -> list[list[str]]:
    """One to each other viewpoint that can be reached."""
    lengths, paths = distances(graph, origin), {origin: [origin]}
    for place, length in lengths.items():  # the nearest first
        for neighbour, step in graph[place].items():
            if neighbour not in paths and length + step == lengths[neighbour]:
                paths[neighbour] = [*paths[place], neighbour]
    return list(paths.values())[1:]


class Building(NamedTuple):
    viewpoints: list[str]
    positions: list[list[float]]  # x, y, z in metres
    links: list[list[int]]  # each viewpoint's neighbours, by number

    @classmethod
    def from_connectivity(cls, places: Sequence[Any]) -> "Building":
        """From one of Matterport's `connectivity` files, in which a pose is a 4 x 4 matrix."""
        links = [[at for at, is_open in enumerate(place["unobstructed"]) if is_open] for place in places]
        whole = cls([one["image_id"] for one in places], [one["pose"][3:12:4] for one in places], links)
        return whole._only([at for at, place in enumerate(places) if place["included"]])

    @property
    def graph(self) -> Graph:
        return graph_of(*self)

    def episode(self, scan: str, path: Sequence[str], heading: float) -> dict[str, Any]:
        """A row of the table `paths`, but for its instruction. A path that is secret is only its start."""
        start = self.viewpoints.index(path[0])
        own = self._only([start, *(at for at in range(len(self.viewpoints)) if at != start)])
        route = {"scan": scan, "heading": heading, "path": list(path) if len(path) > 1 else None}
        return own._asdict() | route | {"media": own.locations(scan), "is_last": True}

    def locations(self, scan: str) -> list[str]:
        return [f"{scan}_{name}" for name in self.viewpoints]

    def rows(self, scan: str, episodes: Sequence[dict[str, Any]]) -> Iterator[Row]:
        """One for each viewpoint. The last carries the episodes, which need them all."""
        *others, last = self.locations(scan)
        yield from (Row(location, group=scan) for location in others)
        yield Row(last, group=scan, examples=[("paths", episode) for episode in episodes])

    def _only(self, chosen: Sequence[int]) -> "Building":
        numbers = {at: number for number, at in enumerate(chosen)}
        links = [[numbers[other] for other in self.links[at] if other in numbers] for at in chosen]
        return Building([self.viewpoints[at] for at in chosen], [self.positions[at] for at in chosen], links)
