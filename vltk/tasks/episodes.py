"""Episodes of navigation: where their agents stand, and what is seen from there or along a path."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from vltk.batches.streams import Layout, Stream, on_device_of
from vltk.batches.visuals import Visual, VisualSource
from vltk.metrics.navigation import distances, graph_of
from vltk.sources.buildings import direction_between, directions_of
from vltk.systems.navigation.base import ANGLES, Sight
from vltk.systems.navigation.vln_bert import ROUTE
from vltk.tasks.task import Row

Path = Sequence[str]


class Episode:
    """A row of the table `paths`."""

    def __init__(self, row: Row) -> None:
        names = row["viewpoints"]
        self.row, self.start, self.graph = row, names[0], graph_of(names, row["positions"], row["links"])
        self.samples = dict(zip(names, row["samples"], strict=True))
        self._positions = dict(zip(names, row["positions"], strict=True))

    @cached_property
    def to_goal(self) -> dict[str, float]:
        return distances(self.graph, self.row["path"][-1])

    def direction(self, here: str, there: str) -> tuple[float, float]:
        return direction_between(self._positions[here], self._positions[there])

    def headings(self, path: Path) -> list[float]:
        """The way that one faces on arriving at each viewpoint."""
        return [self.row["heading"], *(self.direction(*move)[0] for move in pairwise(path))]


@dataclass
class Walker:
    episode: Episode
    path: list[str]
    last_turn: Sequence[float] = (0.0, 0.0)

    @property
    def heading(self) -> float:
        return self.episode.headings(self.path[-2:])[-1]

    @property
    def neighbours(self) -> list[str]:
        return list(self.episode.graph[self.path[-1]])

    def turns(self) -> np.ndarray:
        """[options, 2]: none for stopping, and then the direction of each neighbour from its heading."""
        ways = [(self.heading, 0), *(self.episode.direction(self.path[-1], one) for one in self.neighbours)]
        return (np.array(ways) - (self.heading, 0)).astype(np.float32)

    def take(self, option: int) -> None:
        if option:
            self.last_turn = self.turns()[option].tolist()
            self.path.append(self.neighbours[option - 1])


@dataclass(frozen=True)
class Eyes:
    source: VisualSource
    device: torch.device

    def panoramas(self, samples: Sequence[int], headings: Sequence[float]) -> Visual:
        """As they are seen by those who face these ways."""
        distinct, numbers = np.unique(samples, return_inverse=True)
        loaded = self.source.load(distinct, self.device)
        features, boxes = (loaded[name].select(numbers) for name in ("features", "boxes"))
        across, up = directions_of(boxes.values.float())
        across = across - on_device_of(across, np.array(headings, np.float32)[boxes.layout.owners])
        return {"features": features, "boxes": boxes, ANGLES: boxes.with_values(torch.stack([across, up], 1))}

    def sight(self, walkers: Sequence[Walker]) -> Sight:
        samples = [one.episode.samples[one.path[-1]] for one in walkers]
        views = self.panoramas(samples, [one.heading for one in walkers])
        turns, layout = [one.turns() for one in walkers], views[ANGLES].layout
        seen = np.split(_on_sphere(views[ANGLES].values.cpu().numpy()), layout.offsets[1:-1])
        nearest = [(_on_sphere(ways) @ own.T).argmax(1) for ways, own in zip(turns, seen, strict=True)]
        options, last_turns = Stream.pack(turns), np.array([one.last_turn for one in walkers], np.float32)
        rows = layout.firsts[options.layout.owners] + np.concatenate(nearest)
        angles = options.to(self.device).values
        return Sight(views, options.layout, rows, angles, on_device_of(angles, last_turns))

    def along(self, ways: Sequence[tuple[Episode, Path]]) -> Visual:
        """A sequence for each path, with the views of all its viewpoints."""
        stops = Layout([len(path) for _, path in ways])
        headings = [heading for episode, path in ways for heading in episode.headings(path)]
        views = self.panoramas([episode.samples[name] for episode, path in ways for name in path], headings)
        angles, owners = views[ANGLES].values, views[ANGLES].layout.owners
        goes_on = stops.positions < stops.lengths[stops.owners] - 1
        notes = np.stack([np.diff(headings, append=0), goes_on, stops.positions], 1).astype(np.float32)
        turn, has_next, number = on_device_of(angles, notes[owners]).T
        onward = angles[:, 0] - turn
        route = torch.stack([has_next * onward.sin(), has_next * onward.cos(), number], 1)
        layout = Layout(np.bincount(stops.owners[owners]))
        values = {name: one.values for name, one in views.items()} | {ROUTE: route}
        return {name: Stream(one, layout) for name, one in values.items()}


def _on_sphere(angles: np.ndarray) -> np.ndarray:
    heading, elevation = angles.T
    level = np.cos(elevation)
    return np.stack([level * np.sin(heading), level * np.cos(heading), np.sin(elevation)], 1)


def exploring(paths: Sequence[Path], chosen: Path) -> list[str]:
    """A walk along all the paths from one start, by way of where they part, to the end of the chosen one."""
    walk, last = [chosen[0]], chosen[:1]
    for path in [*sorted(map(list, paths)), chosen]:
        pairs = enumerate(zip(last, path, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(last), len(path)))
        walk += [*reversed(last[shared - 1 : -1]), *path[shared:]]
        last = path
    return walk
