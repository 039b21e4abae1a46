"""An artifact as a `torch.utils.data.Dataset`, for people with a training loop of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.mixture import dataset_of
from vltk.batches.visuals import StoredFeatures
from vltk.errors import UsageError, unknown
from vltk.media.images import decode_image
from vltk.store.artifact import Artifact, PathLike
from vltk.store.samples import Samples
from vltk.store.shards import MEMBERS
from vltk.store.splits import resolve_splits

Item = dict[str, Any]


class ArtifactDataset(torch.utils.data.Dataset[Any]):
    """An item for each example of a dataset's `table`: its columns, and its media.

    From a dataset that is `image`, RGB bytes as [3, height, width], or `video`, the file's bytes. From
    features it is a tensor for each member. Where a table's examples have several images, each is a list.
    Without `table`, the only table of text is read, or else `captions`; if there is none, the items are the
    samples themselves.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        table: str | None = None,
        split: str | None = None,
        transform: Callable[[Item], Any] | None = None,
    ) -> None:
        artifact = Artifact.open(path, "dataset", "features")
        dataset, self._transform = dataset_of(artifact), transform
        self._media = dataset.media
        rows = _rows(dataset, table)
        if split:
            splits = resolve_splits(split, pc.unique(rows["split"]).to_pylist())
            rows = rows.filter(pc.field("split").isin(splits))
        self._features = StoredFeatures([artifact]) if artifact.kind == "features" else None
        if self._media != "text":
            member = MEMBERS[self._media]
            self._samples = self._features.samples if self._features else Samples(artifact, [member])
            media = rows["media"].combine_chunks()
            numbers = pc.index_in(media.flatten(), self._samples.columns["key"])
            lengths = pc.list_value_length(media).to_numpy()
            offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
            is_whole = np.ones(len(rows), bool)  # features may lack a few images
            is_whole[pc.list_parent_indices(media).filter(numbers.is_null()).to_numpy()] = False
            self._numbers = pa.ListArray.from_arrays(offsets, numbers).filter(is_whole)
            self._has_several, rows = lengths.max(initial=1) > 1, rows.filter(is_whole)
        self._rows = rows.combine_chunks()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        (row,) = self._rows.slice(index, 1).to_pylist()
        item = {name: value for name, value in row.items() if self._rows[name].null_count < len(self)}
        if self._media != "text":
            each = [self._load(np.array([number])) for number in self._numbers[index].as_py()]
            for name in each[0]:
                if name in item:  # a table's own boxes beside those of the regions
                    item[f"example_{name}"] = item[name]
                item[name] = [one[name] for one in each] if self._has_several else each[0][name]
        return self._transform(item) if self._transform else item

    def _load(self, number: np.ndarray) -> Item:
        if self._features:
            return {name: stream.values for name, stream in self._features.load(number).items()}
        (data,) = self._samples.read(number)[0].values()
        if self._media == "video":
            return {"video": data}
        return {"image": torch.tensor(decode_image(data)).permute(2, 0, 1)}


def _rows(dataset: Artifact, table: str | None) -> pa.Table:
    names = dataset.table_names()
    if table is not None and table not in names:
        raise unknown("table", table, names)
    of_text = [name for name in names if name != "boxes"]
    if table or "captions" in of_text or len(of_text) == 1:
        return dataset.table(table or ("captions" if "captions" in of_text else of_text[0]))
    if of_text:
        raise UsageError(f"{dataset.path} has the tables {', '.join(of_text)}: choose one with table=.")
    stored = dataset.stored(["key", "source_id", "split"])
    media = pa.ListArray.from_arrays(
        np.arange(len(stored) + 1, dtype=np.int32), stored["key"].combine_chunks()
    )
    return pa.table({"id": stored["source_id"], "media": media, "split": stored["split"]})
