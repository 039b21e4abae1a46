"""A dataset's examples: its captions and questions, each joined to its stored image, or else what it has."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.identity import image_ids
from vltk.errors import VltkError
from vltk.store.artifact import Artifact
from vltk.store.splits import resolve_splits

Modality = Literal["pairs", "images", "texts"]

TEXT_COLUMNS = {"captions": "caption", "qa": "question"}  # by table
NO_SAMPLE = -1
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "split": pa.dictionary(pa.int32(), pa.string()),
        "text": pa.large_string(),  # empty for an image alone
        "answers": pa.list_(pa.string()),  # null for a caption
        "sample": pa.int32(),  # its image's number among the stored samples, or NO_SAMPLE
        "image": pa.int32(),  # equal for one picture
    }
)
HAS_TEXT = pc.utf8_trim_whitespace(pc.field("text")) != ""


def modality_of(dataset: Artifact) -> Modality:
    if dataset.manifest.details.get("media") == "text":
        return "texts"
    return "pairs" if TEXT_COLUMNS.keys() & dataset.table_names() else "images"


def no_pairs(dataset: Artifact) -> VltkError:
    return VltkError(f"{dataset.path} has no image with a caption or a question: fetch it with captions.")


@dataclass(frozen=True)
class Examples:
    table: pa.Table  # in SCHEMA, in the order of the samples on disk

    @classmethod
    def read(cls, dataset: Artifact, visuals: Artifact, ids: np.ndarray | None = None) -> "Examples":
        """Every example with text whose image is stored in `visuals`: the dataset or its features.

        `ids` are the dataset's `image_ids`, where they must agree with those of other datasets.
        """
        parts = []
        for name in sorted(TEXT_COLUMNS.keys() & dataset.table_names()):
            table = dataset.table(name, ["id", "split", "media", TEXT_COLUMNS[name], "answers"])
            answers = table["answers"].cast(SCHEMA.field("answers").type)
            columns = table.select(["id", "split"]).append_column("text", table[TEXT_COLUMNS[name]])
            columns = columns.append_column("answers", answers.fill_null([]) if name == "qa" else answers)
            parts.append(columns.append_column("key", pc.list_element(table["media"], 0)).filter(HAS_TEXT))
        if not parts or not (examples := cls._joined(pa.concat_tables(parts), dataset, visuals, ids)):
            raise no_pairs(dataset)
        return examples

    @classmethod
    def read_images(cls, dataset: Artifact, visuals: Artifact, ids: np.ndarray) -> "Examples":
        """An example with no text for each image."""
        stored = dataset.stored(["key", "split"])
        blank = {"id": stored["key"], "text": pa.repeat("", len(stored)), "answers": pa.nulls(len(stored))}
        return cls._joined(
            pa.table(blank | {name: stored[name] for name in ("key", "split")}), dataset, visuals, ids
        )

    @classmethod
    def read_texts(cls, corpus: Artifact) -> "Examples":
        table = corpus.table("text", ["id", "split", "text", "answers"]).filter(HAS_TEXT)
        for name in ("sample", "image"):
            table = table.append_column(name, pa.repeat(NO_SAMPLE, len(table)))
        return cls(table.cast(SCHEMA).combine_chunks())

    @classmethod
    def _joined(
        cls, table: pa.Table, dataset: Artifact, visuals: Artifact, ids: np.ndarray | None
    ) -> "Examples":
        ids = image_ids([dataset])[0] if ids is None else ids
        keys = visuals.stored(["key"])["key"]
        if visuals.kind == "features":  # which may lack a few of the images
            sources = pc.index_in(keys, value_set=dataset.stored(["key"])["key"])
        sample = pc.index_in(table["key"], value_set=keys)
        image = pa.array(ids).take(sources.take(sample) if visuals.kind == "features" else sample)
        table = table.append_column("sample", sample).append_column("image", image)
        table = table.select(SCHEMA.names).cast(SCHEMA).filter(pc.field("image").is_valid())
        return cls(table.sort_by("sample").combine_chunks())

    @classmethod
    def concat(cls, parts: Iterable["Examples"]) -> "Examples":
        return cls(pa.concat_tables([part.table for part in parts]).combine_chunks())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table[column].to_numpy()

    def texts(self) -> list[str]:
        return self.table["text"].to_pylist()

    def images(self) -> np.ndarray:
        """Each picture's id, in the order of their first examples."""
        return pc.unique(self.table["image"]).to_numpy()

    def splits(self) -> list[str]:
        return pc.unique(self.table["split"]).to_pylist()

    def take(self, numbers: np.ndarray) -> "Examples":
        return Examples(self.table.take(numbers))

    def where(self, chosen: np.ndarray) -> "Examples":
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def after(self, samples: int) -> "Examples":
        """The same, where that many samples of other artifacts are numbered before its own."""
        moved = pc.add(self.table["sample"], pa.scalar(samples, pa.int32()))
        return Examples(self.table.set_column(SCHEMA.get_field_index("sample"), "sample", moved))

    def captions(self) -> "Examples":
        return Examples(self.table.filter(pc.field("answers").is_null()))

    def in_splits(self, names: str) -> "Examples":
        return self.where(self.are_in(resolve_splits(names, self.splits())))

    def are_in(self, splits: Collection[str]) -> np.ndarray:
        return pc.is_in(self.table["split"], pa.array(list(splits), pa.string())).to_numpy()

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
