"""A dataset's examples: its captions and questions, each joined to its stored image, or else what it has."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.batches.identity import image_ids
from vltk.batches.untimed import timed_lines
from vltk.errors import VltkError
from vltk.store.artifact import Artifact
from vltk.store.parquet import concat
from vltk.store.shards import CARRIER, Shard
from vltk.store.splits import resolve_splits

Modality = Literal["pairs", "images", "texts"]

TEXT_COLUMNS = {"captions": "caption", "qa": "question"}  # by table
NARRATED = "subtitles"  # the table whose lines are the examples of a video that has no other text
NO_SAMPLE = -1
HELD_OUT_SEED = 0  # every model meets the same examples, masks and negatives
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "split": pa.dictionary(pa.int32(), pa.string()),
        "text": pa.large_string(),  # empty for an image alone
        "answers": pa.list_(pa.string()),  # null for a caption
        "start": pa.float32(),  # null but for a line of narration
        "end": pa.float32(),
        "sample": pa.int32(),  # its image's number among the stored samples, or NO_SAMPLE
        "image": pa.int32(),  # equal for one picture
    }
)
KEYED = ["id", "split", "text", "answers", "key", "start", "end"]  # before the join
HAS_IMAGE = pc.field("sample").is_valid() & pc.field("image").is_valid()
HAS_TEXT = pc.utf8_trim_whitespace(pc.field("text")) != ""


def modality_of(dataset: Artifact) -> Modality:
    if dataset.media == "text":
        return "texts"
    return "pairs" if {*TEXT_COLUMNS, NARRATED} & {*dataset.table_names()} else "images"


def no_pairs(dataset: Artifact) -> VltkError:
    return VltkError(f"{dataset.path} has no image with a caption or a question: fetch it with captions.")


@dataclass(frozen=True)
class Examples:
    table: pa.Table  # in SCHEMA, or as `read_table` makes it, in the order of the samples on disk

    @classmethod
    def read(cls, dataset: Artifact, visuals: Artifact, ids: np.ndarray | None = None) -> "Examples":
        """Every example with text whose image is stored in `visuals`: the dataset or its features.

        `ids` are the dataset's `image_ids`, where they must agree with those of other datasets.
        """

        def with_text(shard: Shard) -> Iterator[pa.Table]:
            told = []
            for name in sorted(TEXT_COLUMNS.keys() & shard.table_names()):
                table = dataset.table_in(shard, name, ["id", "split", "media", TEXT_COLUMNS[name], "answers"])
                identifiers, splits, media, texts, answers = table.columns
                answers = answers.cast(SCHEMA.field("answers").type)
                columns = identifiers, splits, texts, answers.fill_null([]) if name == "qa" else answers
                yield (table := _untimed(*columns, pc.list_element(media, 0)).filter(HAS_TEXT))
                told += table["key"].chunks
            if NARRATED in shard.table_names():
                table = timed_lines(dataset, shard, ["id", "split", "text", "media", "start", "end"])
                table = table.append_column("key", pc.list_element(table["media"], 0))
                table = table.append_column(
                    "answers", pa.repeat(pa.scalar([], pa.list_(pa.string())), len(table))
                )
                is_told = pc.field("key").isin(pa.chunked_array(told, pa.string()).combine_chunks())
                yield table.select(KEYED).filter(HAS_TEXT & ~is_told)

        if not (examples := cls._joined(with_text, dataset, visuals, ids)):
            raise no_pairs(dataset)
        return examples

    @classmethod
    def read_images(cls, dataset: Artifact, visuals: Artifact, ids: np.ndarray) -> "Examples":
        """An example with no text for each image."""

        def without_text(shard: Shard) -> Iterator[pa.Table]:
            keys, splits = dataset.stored_in(shard, ["key", "split"]).columns
            yield _untimed(keys, splits, pa.repeat("", len(keys)), pa.nulls(len(keys)), keys)

        return cls._joined(without_text, dataset, visuals, ids)

    @classmethod
    def read_texts(cls, corpus: Artifact) -> "Examples":
        table = corpus.table("text", ["id", "split", "text", "answers"]).filter(HAS_TEXT)
        for name in ("start", "end"):
            table = table.append_column(name, pa.nulls(len(table)))
        for name in ("sample", "image"):
            table = table.append_column(name, pa.repeat(NO_SAMPLE, len(table)))
        return cls(table.cast(SCHEMA))

    @classmethod
    def read_table(cls, dataset: Artifact, visuals: Artifact, name: str, ids: np.ndarray) -> "Examples":
        """A task's rows whose images are all stored in `visuals`, with their `samples` and `images`.

        `sample` and `image` are those of a row's first, or NO_SAMPLE.
        """
        table = dataset.table(name)
        table = table.drop_columns([CARRIER] * (CARRIER in table.column_names))
        media = table["media"].combine_chunks()
        keys, counts = media.flatten(), pc.list_value_length(media).to_numpy()
        samples, stored = (pc.index_in(keys, one.stored(["key"])["key"]) for one in (visuals, dataset))
        offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        for column, values in (("sample", samples), ("image", pa.array(ids, pa.int32()).take(stored))):
            firsts = values.take(pa.array(offsets[:-1], mask=counts == 0)).fill_null(NO_SAMPLE)
            table = table.append_column(f"{column}s", pa.ListArray.from_arrays(offsets, values))
            table = table.append_column(column, firsts)
        is_whole = np.ones(len(table), bool)
        is_whole[np.repeat(np.arange(len(table)), counts)[samples.is_null().to_numpy(False)]] = False
        return cls(table.filter(is_whole).sort_by("sample"))

    @classmethod
    def _joined(
        cls,
        read: Callable[[Shard], Iterable[pa.Table]],
        dataset: Artifact,
        visuals: Artifact,
        ids: np.ndarray | None,
    ) -> "Examples":
        """A shard at a time, which bounds the memory: an example lies in the shard of its image."""
        ids = image_ids([dataset])[0] if ids is None else ids
        parts, images_before, samples_before = [SCHEMA.empty_table()], 0, 0
        for shard, its_visuals in zip(dataset.shards, visuals.shards, strict=True):
            keys = seen = dataset.stored_in(shard, ["key"])["key"]
            if visuals.kind == "features":  # which may lack a few of the images
                seen = visuals.stored_in(its_visuals, ["key"])["key"]
            own_ids, found = pa.array(ids[images_before : images_before + len(keys)]), []
            for table in read(shard):
                table = table.append_column("sample", pc.add(pc.index_in(table["key"], seen), samples_before))
                table = table.append_column("image", own_ids.take(pc.index_in(table["key"], keys)))
                found.append(table.select(SCHEMA.names).cast(SCHEMA))
            if found:
                parts.append(pa.concat_tables(found).filter(HAS_IMAGE).sort_by("sample"))
            images_before, samples_before = images_before + len(keys), samples_before + len(seen)
        return cls(pa.concat_tables(parts))

    @classmethod
    def concat(cls, parts: Iterable["Examples"]) -> "Examples":
        return cls(concat(part.table for part in parts).combine_chunks())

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
        """It is quick only after `concat`, which puts the shards' parts end to end."""
        return Examples(self.table.take(numbers))

    def where(self, chosen: np.ndarray) -> "Examples":
        return self if chosen.all() else Examples(self.table.filter(chosen))

    def after(self, samples: int) -> "Examples":
        """The same, where that many samples of other artifacts are numbered before its own."""
        moved = pc.add(self.table["sample"], pa.scalar(samples, pa.int32()))
        moved = pc.if_else(pc.equal(self.table["sample"], NO_SAMPLE), self.table["sample"], moved)
        table = self.table.set_column(self.table.column_names.index("sample"), "sample", moved)
        if "samples" in table.column_names:
            offsets = np.concatenate([[0], pc.list_value_length(table["samples"]).to_numpy().cumsum()])
            lists = pa.ListArray.from_arrays(offsets.astype(np.int32), self.every("samples") + samples)
            table = table.set_column(table.column_names.index("samples"), "samples", lists)
        return Examples(table)

    def every(self, column: Literal["samples", "images"]) -> np.ndarray:
        """Those of each example in turn, however many it has."""
        if column in self.table.column_names:
            return pc.list_flatten(self.table[column]).to_numpy()
        return self[column[:-1]][self["sample"] != NO_SAMPLE]

    def show(self, images: np.ndarray) -> np.ndarray:
        """Whether each example has one of these images."""
        if "images" not in self.table.column_names:
            return np.isin(self["image"], images)
        owners = pc.list_parent_indices(self.table["images"]).to_numpy()
        return np.bincount(owners[np.isin(self.every("images"), images)], minlength=len(self)) > 0

    def have(self, columns: Iterable[str]) -> np.ndarray:
        """Whether each example has a value in all these columns. An empty list or text is none."""
        found = np.ones(len(self), bool)
        for values in map(self.table.column, columns):
            size = pc.list_value_length if pa.types.is_list(values.type) else pc.utf8_length
            is_sized = pa.types.is_list(values.type) or pa.types.is_string(values.type)
            found &= (size(values).fill_null(0) if is_sized else values.is_valid()).to_numpy().astype(bool)
        return found

    def of_some_images(self, images: int | None = None, examples: int | None = None) -> "Examples":
        """All the examples of a fixed random choice of images, up to so many of either."""
        owners = np.where(self["image"] == NO_SAMPLE, -1 - np.arange(len(self)), self["image"])
        names, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        order = np.random.default_rng(HELD_OUT_SEED).permutation(firsts.argsort())[:images]
        order = order[counts[order].cumsum() - counts[order] < (examples or len(self))]
        return self.take(np.flatnonzero(np.isin(owners, names[order])))

    def captions(self) -> "Examples":
        return Examples(self.table.filter(pc.field("answers").is_null()))

    def without_questions(self) -> "Examples":
        """Unless there is nothing else."""
        others = Examples(self.table.filter(pc.field("answers").is_null() | pc.field("start").is_valid()))
        return others or self

    def spans(self) -> np.ndarray | None:
        """[examples, 2] seconds of their videos, or NaN, if the table has such columns."""
        if not {"start", "end"} <= {*self.table.column_names}:
            return None
        return np.stack([self["start"], self["end"]], 1).astype(np.float32)

    def in_splits(self, names: str) -> "Examples":
        return self.concat([self.where(self.are_in(resolve_splits(names, self.splits())))])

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


def _untimed(*columns: pa.Array | pa.ChunkedArray) -> pa.Table:
    return pa.table([*columns, *2 * [pa.nulls(len(columns[0]))]], KEYED)


def normal_answer(answer: str) -> str:
    return answer.strip().lower().removesuffix(".")
