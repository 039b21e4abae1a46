"""Fashion-Gen (Rostamzadeh et al., 2018), from the HDF5 files of its withdrawn release."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from vltk.errors import VltkError
from vltk.sources.catalogue.holdings import OwnCopy
from vltk.sources.downloads import Obtain
from vltk.sources.gather import gather
from vltk.sources.source import Listing, Request, Row, Source, Unreadable

FILE_NAME = re.compile(r"fashiongen_\d+_\d+_(train|validation)\.h5$", re.IGNORECASE)
WANTED = "give --from a folder with fashiongen_256_256_train.h5 or fashiongen_256_256_validation.h5"
COLUMNS = ("productID", "description", "category", "subcategory")


def source(request: Request) -> Source:
    identity = request.identity("fashion-gen", "from_") | {"source": "fashion-gen"}
    if request.from_ is None:
        raise VltkError(f"Fashion-Gen has been withdrawn: if you have a copy, {WANTED}.")
    own = OwnCopy(request.from_)
    names = {found[1].lower(): name for name in own.names if (found := FILE_NAME.search(name))}
    if not names:
        raise VltkError(f"{request.from_} is not Fashion-Gen: {WANTED}.")
    folder = own.folder.path

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        listing = gather((row for split in names for row in _rows(folder, names[split], split, limit)), limit)
        listing.read = Pixels(folder)
        return listing

    return Source("fashion-gen", identity | {"files": own.folder.fingerprint(names.values())}, open_)


def _rows(folder: Path, name: str, split: str, limit: int | None) -> Iterator[Row]:
    try:
        with _open(folder / name) as file:
            columns = [file[f"input_{column}"][:limit].ravel().tolist() for column in COLUMNS]
    except (OSError, KeyError) as error:
        raise VltkError(f"{folder / name} is damaged, or not Fashion-Gen's ({error}): replace it.") from None
    for at, (product, *texts) in enumerate(zip(*columns, strict=True)):
        description, category, subcategory = (text.decode("latin-1").strip() for text in texts)
        extra = {"category": category, "subcategory": subcategory}
        yield Row(f"{name}/{at}", f"{split}-{at}", split, str(product), [description], extra=extra)


@dataclass(frozen=True)
class Pixels:
    folder: Path

    def __call__(self, location: str) -> bytes:
        name, _, at = location.rpartition("/")
        try:
            with _open(self.folder / name) as file:
                pixels = file["input_image"][int(at)]
        except (OSError, LookupError) as error:
            raise Unreadable(str(error)) from error
        Image.fromarray(pixels).save(picture := io.BytesIO(), "BMP")
        return picture.getvalue()


def _open(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise VltkError("Fashion-Gen's files are HDF5: install h5py (the extra `hdf5`).") from None
    return h5py.File(path, "r", locking=False)
