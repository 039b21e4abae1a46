"""Where rows come from: named datasets, URL lists and folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from vltk.errors import unknown

if TYPE_CHECKING:
    from vltk.sources.source import Request, Source


@dataclass(frozen=True)
class Dataset:
    module: str  # has `source(request) -> Source`
    summary: str
    splits: tuple[str, ...]


DATASETS = {
    "shapes": Dataset(
        "vltk.sources.shapes",
        "Generated scenes of coloured shapes, with captions and boxes",
        ("train", "val"),
    ),
    "flickr8k": Dataset(
        "vltk.sources.flickr8k", "8,000 Flickr photos with five captions each", ("train", "dev", "test")
    ),
    "cc3m": Dataset(
        "vltk.sources.cc3m", "Conceptual Captions: 3.3 million URLs with alt text", ("train", "validation")
    ),
}


def find_source(names: Sequence[str], request: "Request") -> "Source":
    """A dataset's name wins over a folder of that name, which is written `./name`."""
    from vltk.sources import folder, url_list  # `vltk list` needs only the table above

    if len(names) == 1:
        name, path = names[0], Path(names[0]).expanduser()
        if name in DATASETS or (name.lower() in DATASETS and not path.exists()):
            return import_module(DATASETS[name.lower()].module).source(request)
        if name and path.is_dir():
            return folder.source(path, request)
        if not path.exists() and name.replace("-", "").replace("_", "").isalnum():
            raise unknown("dataset, file or folder", name, DATASETS)
    return url_list.source(url_list.find_lists(names), request)
