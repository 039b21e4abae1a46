"""The published systems. Each module has `PRESETS`, by size, and `SYSTEM`, its model."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Literal

from vltk.errors import unknown

SIZES = ("tiny", "small", "base")


@dataclass(frozen=True)
class Entry:
    module: str
    reads: Literal["features", "pixels"]
    summary: str
    checked: str

    def load(self) -> ModuleType:
        return import_module(f"vltk.systems.{self.module}")


SYSTEMS = {
    "lxmert": Entry("lxmert", "features", "Two streams with tied cross-attention", "against transformers"),
    "unified-vlp": Entry(
        "unified_vlp", "features", "One stream, two attention masks", "from its description"
    ),
    "vilt": Entry("vilt", "pixels", "One stream on raw patches", "against transformers"),
    "clip": Entry("clip", "pixels", "Dual encoder with a contrastive loss", "against transformers"),
}


def find_system(name: str) -> Entry:
    if name not in SYSTEMS:
        raise unknown("architecture", name, SYSTEMS)
    return SYSTEMS[name]
