"""MiniVLM (Wang et al., 2020): Oscar at MiniLM's size. Its large teachers only write the data."""

from vltk.systems.one_stream.base import sizes
from vltk.systems.one_stream.oscar import SHORT_RUN, Oscar, OscarPreset

PRESETS = sizes(OscarPreset(width=384), **SHORT_RUN, heads=4)  # narrow heads, as in MiniLM
SYSTEM = Oscar
