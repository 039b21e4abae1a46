"""Room-to-Room (Anderson et al., 2018), from its episodes and Matterport3D's graphs of viewpoints.

The panoramas are not read: each viewpoint is stored as a blank, to which `import` joins its views' features.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from PIL import Image

from vltk.errors import VltkError
from vltk.sources.buildings import Building
from vltk.sources.catalogue.holdings import File, Holdings, OwnCopy
from vltk.sources.catalogue.named import NOT_AS_PUBLISHED, not_as_published
from vltk.sources.source import TRAIN, Listing, Obtain, Request, Row, Source
from vltk.store.splits import resolve_splits

SPLITS = {split: File(f"R2R_{split}.json") for split in (TRAIN, "val_seen", "val_unseen", "test")}
SCORED = 3  # of a path's instructions; a few have more
WANTED = "give --from a folder with its files R2R_SPLIT.json and Matterport3DSimulator's folder connectivity"


def source(request: Request) -> Source:
    identity = request.identity("r2r", "from_") | {"source": "r2r"}
    if request.from_ is None:
        raise VltkError(f"Room-to-Room is not downloaded: {WANTED}.")
    own = OwnCopy(request.from_)

    def open_(limit: int | None, obtain: Obtain) -> Listing:
        files = Holdings(own, obtain, is_limited=False)
        splits = [split for split, file in SPLITS.items() if files.owns(file)]
        if not splits:
            raise VltkError(f"{request.from_} has no episodes of Room-to-Room: {WANTED}.")
        if request.split:
            asked = resolve_splits(request.split, splits)
            splits = [split for split in splits if split in asked]
        try:
            rows = _rows(files, splits)
        except NOT_AS_PUBLISHED as error:
            raise not_as_published(files, "Room-to-Room", error) from None
        counts = {split: len(found) for split, found in rows.items()}
        return Listing(counts, lambda split: iter(rows[split]), read=_blank)

    return Source("r2r", identity | {"files": own.fingerprint()}, open_)


def _rows(files: Holdings, splits: list[str]) -> dict[str, list[Row]]:
    """A building is in the first split that has it, as val_seen's are in train."""
    homes: dict[str, tuple[str, Building]] = {}
    episodes: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for split in splits:
        for record in files.value(SPLITS[split]):
            if (scan := record["scan"]) not in homes:
                episodes_file = files.last_opened
                places = files.value(File(f"{scan}_connectivity.json"))
                homes[scan] = split, Building.from_connectivity(places)
                files.last_opened = episodes_file
            episodes[scan] += _episodes(record, split, homes[scan][1])
    rows: dict[str, list[Row]] = {split: [] for split in splits}
    for scan, (split, building) in homes.items():
        rows[split] += building.rows(scan, episodes[scan])
    return rows


def _episodes(record: dict[str, Any], split: str, building: Building) -> Iterator[dict[str, Any]]:
    graph, path = building.graph, record["path"]
    if path[0] not in graph or any(there not in graph[here] for here, there in pairwise(path)):
        raise ValueError(f"path {record['path_id']} leaves the graph of {record['scan']}")
    episode = building.episode(record["scan"], path, float(record["heading"])) | {"split": split}
    for at, text in enumerate(record["instructions"][: None if split == TRAIN else SCORED]):
        yield episode | {"id": f"{record['path_id']}_{at}", "instruction": text.strip()}


def _blank(location: str) -> bytes:
    """Its comment makes it a picture of its own."""
    Image.new("RGB", (32, 32), "grey").save(file := io.BytesIO(), "JPEG", comment=location)
    return file.getvalue()
