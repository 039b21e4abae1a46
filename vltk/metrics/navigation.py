"""Room-to-Room's scores (Anderson et al., 2018), with distances along the graph of viewpoints."""

import math
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import groupby, pairwise

import numpy as np

from vltk.errors import UsageError
from vltk.metrics.examples import Findings, Paired
from vltk.metrics.measures import mean

NEAR = 3.0  # metres

Graph = Mapping[str, Mapping[str, float]]  # from each viewpoint, the distance to each of its neighbours


def graph_of(
    viewpoints: Sequence[str], positions: Sequence[Sequence[float]], links: Sequence[Sequence[int]]
) -> Graph:
    return {
        name: {viewpoints[at]: math.dist(position, positions[at]) for at in neighbours}
        for name, position, neighbours in zip(viewpoints, positions, links, strict=True)
    }


def distances(graph: Graph, origin: str) -> dict[str, float]:
    found: dict[str, float] = {}
    frontier = [(0.0, origin)]
    while frontier:
        distance, place = heappop(frontier)
        if place not in found:
            found[place] = distance
            for neighbour, step in graph[place].items():
                heappush(frontier, (distance + step, neighbour))
    return found


def navigation(examples: Paired, *, graphs: Mapping[str, Graph] | None = None) -> Findings:
    """A prediction lists the viewpoints visited. `graphs` has one for each `scan`, unless the rows do."""
    if graphs is None and all(examples["links"]):
        rows = {scan: own for _, scan, *own in examples.having("scan", "viewpoints", "positions", "links")}
        graphs = {scan: graph_of(*own) for scan, own in rows.items()}
    if graphs is None or (lacking := set(examples["scan"]) - graphs.keys()):
        which = "each scan" if graphs is None else min(lacking)
        raise UsageError(
            f"Navigation needs the graph of {which}: give --references its connectivity folder too."
        )
    maps, paths = [graphs[scan] for scan in examples["scan"]], examples["path"]
    walks = [[place for place, _ in groupby(walk)] for walk in examples.predicted]  # turning is not moving
    examples.require(
        (
            walk[:1] == path[:1] and all(b in graph.get(a, ()) for a, b in pairwise(walk))
            for walk, path, graph in zip(walks, paths, maps, strict=True)
        ),
        "begin at the start of its path, and move only between neighbouring viewpoints",
    )
    to_goal = [
        distances(graph, path[-1]) if path[-1] in graph else {}
        for graph, path in zip(maps, paths, strict=True)
    ]
    examples.require(
        map(dict.__contains__, to_goal, (path[0] for path in paths)), "be in its graph", "reference"
    )
    error, closest, shortest, walked = np.array(
        [
            (
                left[walk[-1]],
                min(map(left.__getitem__, walk)),
                left[walk[0]],
                sum(graph[a][b] for a, b in pairwise(walk)),
            )
            for walk, left, graph in zip(walks, to_goal, maps, strict=True)
        ]
    ).T
    efficiency = np.divide(shortest, walked, out=np.ones_like(walked), where=walked > shortest)
    measures = {
        "success_rate": mean(error < NEAR),
        "spl": mean((error < NEAR) * efficiency),
        "oracle_success_rate": mean(closest < NEAR),
        "error": mean(error, scale=1),
        "length": mean(walked, scale=1),
    }
    return measures, {
        "success": f"less than {NEAR} m from the goal",
        "scale": "0-100; error and length in metres",
    }
