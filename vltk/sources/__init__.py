"""Where rows come from: named datasets, URL lists and folders."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from vltk.errors import VltkError, unknown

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


def find_source(name: str, request: "Request") -> "Source":
    """A dataset's name wins over a folder of that name, which is written `./name`."""
    path = Path(name).expanduser()
    if name in DATASETS or (name.lower() in DATASETS and not path.exists()):
        return import_module(DATASETS[name.lower()].module).source(request)
    if "://" in name:
        raise VltkError(f"{name} is not a local file: download the list, and name the copy.")
    if not path.exists():
        if name.replace("-", "").replace("_", "").isalnum():
            raise unknown("dataset, file or folder", name, DATASETS)
        raise VltkError(f"{name} does not exist: name a URL list, a folder of images or a dataset.")
    return import_module(f"vltk.sources.{'folder' if path.is_dir() else 'url_list'}").source(path, request)
