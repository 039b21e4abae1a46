"""The scene graphs of a run's examples: from the dataset's column where it has one, or else parsed."""

import threading
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.examples import NO_SAMPLE, Examples
from vltk.batches.mixture import dataset_of, with_images
from vltk.batches.parsing import Graph, Node, load_parser, parse_captions, read_graph
from vltk.batches.tokenizer import CHARACTERS_PER_TOKEN
from vltk.sources.gather import SCENE_GRAPH
from vltk.store.artifact import Artifact

MOST_REMEMBERED = 500_000  # parses, of about 1 kB each


class SceneGraphs:
    def __init__(self, inputs: Sequence[Artifact], parser: str, max_tokens: int) -> None:
        self._parser, self._longest = parser, max_tokens * CHARACTERS_PER_TOKEN
        self._given = pa.concat_arrays([_column(one) for one in with_images(inputs)])  # [samples]
        for text in self._given.drop_null():  # a bad cell is refused now, and not hours into the run
            read_graph(text.as_py())
        if self._given.null_count == len(self._given):
            load_parser(parser)
        self._parsed: dict[str, Graph] = {"": ()}
        self._lock = threading.Lock()  # batches are loaded on several threads

    def of(self, examples: Examples) -> list[Graph]:
        """An image whose cell is empty has no graph, unless the whole column is."""
        if self._given.null_count < len(self._given):
            samples = examples["sample"]
            cells = self._given.take(pa.array(samples, mask=samples == NO_SAMPLE))
            return [read_graph(cell or "") for cell in cells.to_pylist()]
        texts = [text[: self._longest] for text in examples.texts()]
        with self._lock:
            new = [text for text in dict.fromkeys(texts) if text not in self._parsed]
            parsed = dict(zip(new, parse_captions(new, self._parser), strict=True))
            if len(self._parsed) < MOST_REMEMBERED:
                self._parsed |= parsed
            return [parsed[text] if text in parsed else self._parsed[text] for text in texts]

    def common_phrases(self, examples: Examples, least: int, limit: int) -> list[Node]:
        """The attributes and relations of at least `least` captions, judged from `limit` of them.

        Each has its parts in the order in which they are said.
        """
        sample = examples.spread(limit)
        counts = Counter(
            tuple(part.lower() for part in (node[::-1] if len(node) == 2 else node))
            for graph in self.of(sample)
            for node in graph
            if len(node) > 1
        )
        least = max(int(np.ceil(least * len(sample) / len(examples))), min(least, 2))
        return sorted(phrase for phrase, count in counts.items() if count >= least)


def _column(artifact: Artifact) -> pa.Array:
    """A cell for each of its samples. Features may lack a few of their dataset's."""
    dataset, parts = dataset_of(artifact), []
    for shard, own in zip(dataset.shards, artifact.shards, strict=True):
        keys, cells = dataset.stored_in(shard, ["key", SCENE_GRAPH]).columns
        rows = pc.index_in(artifact.stored_in(own, ["key"])["key"], keys)
        parts += cells.cast(pa.large_string()).take(rows).chunks
    return pa.chunked_array(parts, pa.large_string()).combine_chunks()
