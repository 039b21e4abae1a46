"""Weights to and from other libraries: pretrained towers, and whole models as transformers saves them.

The module of each system in COUNTERPARTS has `describe` and `read` for importing, and `write` for exporting.
"""

from importlib import import_module
from types import ModuleType

COUNTERPARTS = ("lxmert", "vilt", "clip", "align", "siglip")  # a system's name is also its `model_type`


def counterpart(arch: str) -> ModuleType:
    return import_module(f"vltk.convert.{arch}")
