"""The published systems. Each family's package lists its own."""

from vltk.errors import unknown
from vltk.systems import (
    dual,
    generative,
    grids,
    navigation,
    one_stream,
    painting,
    specialised,
    two_streams,
    video,
)
from vltk.systems.entry import Entry

__all__ = ["SIZES", "SYSTEMS", "Entry", "find_system"]

SIZES = ("tiny", "small", "base", "large")
SYSTEMS = (
    two_streams.SYSTEMS
    | one_stream.SYSTEMS
    | grids.SYSTEMS
    | dual.SYSTEMS
    | generative.SYSTEMS
    | painting.SYSTEMS
    | specialised.SYSTEMS
    | navigation.SYSTEMS
    | video.SYSTEMS
)


def find_system(name: str) -> Entry:
    if name not in SYSTEMS:
        raise unknown("architecture", name, SYSTEMS)
    return SYSTEMS[name]
