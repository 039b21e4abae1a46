"""Weights to and from other libraries: pretrained towers, and whole models as transformers saves them.

The module of each system in COUNTERPARTS has `describe` and `read` for importing, and `write` for exporting.
Those of the systems that come only as their authors' checkpoints have the first two.
"""

from importlib import import_module
from types import ModuleType

# Named as their `model_type`.
COUNTERPARTS = ("lxmert", "visualbert", "vilt", "clip", "align", "siglip", "flava")
SHARED_MODULES = {"vinvl": "oscar"}


def counterpart(arch: str) -> ModuleType:
    return import_module(f"vltk.convert.{SHARED_MODULES.get(arch, arch)}")
