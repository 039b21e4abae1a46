"""Which stored images are the same picture: those with the same content, or the same original id."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.store.artifact import Artifact

HASH_DIGITS = 16  # 64 bits tell billions of images apart
COLUMNS = ["sha256", "origins", "url", "source_id"]
# The collections' own paths and addresses tell a photo's id, even in a folder, a list or foreign tars.
ID_IN_NAME = {
    "coco": r"(?:COCO_[a-z]+201\d_|(?:train|val|test)201[457]/)0{6,}(?P<id>[1-9]\d*)(?:\.\w+)?$",
    "vg": r"VG_100K(?:_2)?/(?P<id>\d+)(?:\.\w+)?$",
    "flickr": r"static\.?flickr\.com/(?:\d+/)+(?P<id>\d+)_",
}


def origins_of(rows: pa.Table) -> tuple[np.ndarray, pa.Array]:
    """Original ids such as `coco:9`, each with the number of its row. The rows have `COLUMNS`."""
    origins = rows["origins"].cast(pa.list_(pa.string())).combine_chunks()
    numbers, names = [pc.list_parent_indices(origins).to_numpy()], [origins.flatten()]
    for column in ("url", "source_id") if origins.null_count else ():
        texts = rows[column].cast(pa.string()).combine_chunks()
        for collection, pattern in ID_IN_NAME.items():
            found = np.flatnonzero(pc.match_substring_regex(texts, pattern).fill_null(False))
            ids = pc.extract_regex(texts.take(found), pattern).field("id")
            numbers.append(found)
            names.append(pc.binary_join_element_wise(collection, ids, ":"))
    return np.concatenate(numbers), pa.concat_arrays(names)


def image_ids(datasets: Sequence[Artifact], others: Sequence[pa.Table] = ()) -> list[np.ndarray]:
    """A number for each stored sample of each dataset, equal for one picture wherever it is stored.

    `others` are more index rows, with `COLUMNS`. Their numbers follow the datasets'.
    """

    def parts_of(dataset: Artifact) -> Iterator[pa.Table]:
        return (dataset.stored_in(shard, COLUMNS) for shard in dataset.shards)

    groups: list[Iterable[pa.Table]] = [*map(parts_of, datasets), *([rows] for rows in others)]
    hashes, samples, origins, ends, count = [], [], [], [], 0
    for parts in groups:
        for part in parts:
            digits = "".join(pc.utf8_slice_codeunits(part["sha256"], 0, HASH_DIGITS).to_pylist())
            hashes.append(np.frombuffer(bytes.fromhex(digits), np.int64))
            numbers, names = origins_of(part)
            samples.append(count + numbers)
            origins.append(names)
            count += len(part)
        ends.append(count)
    content = pa.array(np.concatenate(hashes)).dictionary_encode().indices.to_numpy()
    ids = _merge(content, np.concatenate(samples), pa.concat_arrays(origins).dictionary_encode())
    return np.split(ids, ends[:-1])


def _merge(content: np.ndarray, samples: np.ndarray, origins: pa.DictionaryArray) -> np.ndarray:
    """Give contents that share an origin their lowest number.

    Links form chains: GQA names a Visual Genome id, and only Visual Genome knows the COCO id for that.
    """
    contents, names = content[samples], origins.indices.to_numpy()
    lowest = np.arange(len(content), dtype=np.int32)  # by content
    while True:
        by_name = np.full(len(origins.dictionary), len(content), np.int32)
        np.minimum.at(by_name, names, lowest[contents])
        if np.array_equal(lowest[contents], by_name[names]):
            return lowest[content]
        np.minimum.at(lowest, contents, by_name[names])
