"""The image-text examples of a dataset: its captions and questions, each joined to its stored image."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import VltkError
from vltk.store.artifact import Artifact
from vltk.store.splits import resolve_splits

TEXT_COLUMNS = {"captions": "caption", "qa": "question"}  # by table
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "split": pa.string(),
        "text": pa.large_string(),
        "answers": pa.list_(pa.string()),  # null for a caption
        "sample": pa.int32(),  # its image's number among the stored samples
        "image": pa.int32(),  # equal for samples with the same content
    }
)


@dataclass(frozen=True)
class Examples:
    table: pa.Table  # in SCHEMA, in the order of the samples on disk

    @classmethod
    def read(cls, dataset: Artifact, visuals: Artifact) -> "Examples":
        """Every example with text whose image is stored in `visuals`: the dataset or its features."""
        samples = visuals.stored(["key", "sha256"])
        content = pc.dictionary_encode(samples["sha256"]).combine_chunks().indices
        parts = [SCHEMA.empty_table()]
        for name in sorted(TEXT_COLUMNS.keys() & dataset.table_names()):
            table = dataset.table(name)
            sample = pc.index_in(pc.list_element(table["media"], 0), value_set=samples["key"])
            answers = table["answers"] if name == "qa" else pa.nulls(len(table))
            columns = [
                table["id"],
                table["split"],
                table[TEXT_COLUMNS[name]],
                answers,
                sample,
                content.take(sample),
            ]
            parts.append(pa.table(columns, SCHEMA.names).cast(SCHEMA))
        usable = pc.field("sample").is_valid() & (pc.utf8_trim_whitespace(pc.field("text")) != "")
        examples = cls(pa.concat_tables(parts).filter(usable).sort_by("sample").combine_chunks())
        if not examples:
            raise VltkError(
                f"{dataset.path} has no image with a caption or a question: fetch it with captions."
            )
        return examples

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column].to_numpy()

    def texts(self) -> list[str]:
        return self.table["text"].to_pylist()

    def image_count(self) -> int:
        return len(np.unique(self["image"]))

    def splits(self) -> list[str]:
        return pc.unique(self.table["split"]).to_pylist()

    def take(self, numbers: np.ndarray) -> "Examples":
        return Examples(self.table.take(numbers))

    def captions(self) -> "Examples":
        return Examples(self.table.filter(pc.field("answers").is_null()))

    def in_splits(self, names: str) -> "Examples":
        return Examples(self.table.filter(pc.field("split").isin(resolve_splits(names, self.splits()))))

    def for_training(self, splits: str) -> "Examples":
        """Those in `splits`, less any whose image has a copy in another split, where it may be scored."""
        inside = self.in_splits(splits)
        elsewhere = self.table.filter(~pc.field("split").isin(inside.splits()))["image"].to_numpy()
        return inside.take(np.flatnonzero(~np.isin(inside["image"], elsewhere)))

    def content_hashes(self, visuals: Artifact) -> pa.Array:
        return pc.unique(visuals.stored(["sha256"])["sha256"].take(self["sample"]))

    def spread(self, limit: int) -> "Examples":
        """At most `limit` examples, evenly spaced."""
        return self.take(np.linspace(0, len(self) - 1, min(limit, len(self))).astype(np.int64))

    def commonest_answers(self, limit: int) -> list[str]:
        counts: Counter[str] = Counter()
        for entry in pc.value_counts(pc.list_flatten(self.table["answers"])).to_pylist():
            counts[normal_answer(entry["values"])] += entry["counts"]
        return sorted(counts, key=lambda answer: (-counts[answer], answer))[:limit]


def normal_answer(answer: str) -> str:
    return answer.strip().lower().removesuffix(".")
