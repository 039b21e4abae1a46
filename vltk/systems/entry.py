"""A line of the table of systems, which is read without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from vltk.systems.presets import Preset

TRANSFORMERS, DESCRIPTION = "against transformers", "from its description"


@dataclass(frozen=True)
class Entry:
    module: str  # under `vltk.systems`; it has `PRESETS`, by size, and `SYSTEM`, its model
    reads: Literal["features", "pixels"]
    summary: str
    checked: str
    departs: str  # from the paper
    task: str  # one that the paper reports
    parameters: float | None = None  # in millions at `base`, without heads, where the count is known
    extraction: Mapping[str, Any] = field(default_factory=dict)  # of its features, if it is given a dataset
    video: bool = False  # whether it reads frames in time, and any other features that are joined to them
    joins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # streams, with any extraction

    def load(self) -> ModuleType:
        return import_module(f"vltk.systems.{self.module}")

    def preset(self, size: str) -> "Preset":
        """A system lists `large` only if its paper's is not `base` enlarged in the usual way."""
        presets = self.load().PRESETS
        return presets["base"].enlarged() if size == "large" and size not in presets else presets[size]
