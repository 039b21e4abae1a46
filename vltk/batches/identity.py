"""Which stored images are the same picture: those with the same content, or the same original id."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.store.artifact import Artifact

HASH_DIGITS = 16  # 64 bits tell billions of images apart


def image_ids(datasets: Sequence[Artifact]) -> list[np.ndarray]:
    """A number for each stored sample of each dataset, equal for one picture wherever it is stored."""
    hashes, origins, counts = [], [], []
    for dataset in datasets:
        counts.append(0)
        for shard in dataset.shards:
            part = dataset.stored_in(shard, ["sha256", "origins"])
            digits = "".join(pc.utf8_slice_codeunits(part["sha256"], 0, HASH_DIGITS).to_pylist())
            hashes.append(np.frombuffer(bytes.fromhex(digits), np.int64))
            origins += part["origins"].cast(pa.list_(pa.string())).chunks
            counts[-1] += len(part)
    content = pa.array(np.concatenate(hashes)).dictionary_encode().indices.to_numpy()
    named = pa.chunked_array(origins, pa.list_(pa.string())).combine_chunks()
    ids = _merge(content, pc.list_parent_indices(named).to_numpy(), named.flatten().dictionary_encode())
    return np.split(ids, np.cumsum(counts)[:-1])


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
