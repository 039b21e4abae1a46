"""What is said in videos, and when."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.frames import SPAN
from vltk.batches.mixture import dataset_of
from vltk.batches.streams import Layout, Stream
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.untimed import timed_lines
from vltk.store.artifact import Artifact
from vltk.store.parquet import concat

SUBTITLES = "subtitles"  # the table, and the stream of the lines that are said while the frames are shown
NARRATION = "narration"  # the stream of the lines on either side of an example that is itself a line
LINE = "line"  # the mark that numbers the lines of a sequence
SCHEMA = pa.schema(
    {"sample": pa.int64(), "start": pa.float32(), "end": pa.float32(), "text": pa.large_string()}
)


class Subtitles:
    """The lines of the samples of some datasets or features, numbered as `Samples` does."""

    def __init__(self, inputs: Sequence[Artifact]) -> None:
        parts, before = [SCHEMA.empty_table()], 0
        for one in inputs:
            keys = one.stored(["key"])["key"]
            dataset = dataset_of(one) if one.manifest.inputs else one
            if shards := [shard for shard in dataset.shards if SUBTITLES in shard.table_names()]:
                table = concat(
                    [timed_lines(dataset, shard, ["media", "start", "end", "text"]) for shard in shards]
                )
                samples = pc.add(pc.index_in(pc.list_element(table["media"], 0), keys), before)
                parts.append(table.append_column("sample", samples).select(SCHEMA.names).cast(SCHEMA))
            before += len(keys)
        table = pa.concat_tables(parts).drop_null().sort_by([("sample", "ascending"), ("start", "ascending")])
        self._texts = table["text"].combine_chunks()
        self._spans = np.stack([table["start"].to_numpy(), table["end"].to_numpy()], 1)
        self._videos = Layout(np.bincount(table["sample"].to_numpy(), minlength=before))

    def texts_of(self, samples: np.ndarray) -> list[str]:
        return self._texts.take(self._videos.select(samples)[1]).to_pylist()

    def during(self, sample: int, window: np.ndarray | None, but: np.ndarray | None) -> np.ndarray:
        """The lines that share time with any span of `window`, except for the one whose span is `but`."""
        lines = np.arange(*self._videos.offsets[sample : sample + 2])
        starts, ends = self._spans[lines].T[..., None]
        is_kept = np.ones(len(lines), bool) if but is None else (self._spans[lines] != but).any(1)
        if window is not None:
            is_kept &= ((starts < window[:, 1]) & (ends > window[:, 0])).any(1)
        return lines[is_kept]

    def beside(self, sample: int, span: np.ndarray | None, count: int) -> np.ndarray:
        """Up to `count` lines before the one that has this span, and as many after it."""
        if span is None:
            return np.empty(0, np.int64)
        lines = self.during(sample, None, but=span)
        at = self._spans[lines, 0].searchsorted(span[0])
        return lines[max(at - count, 0) : at + count]

    def stream(self, lines: Sequence[np.ndarray], tokenizer: Tokenizer, max_tokens: int) -> Stream:
        """A sequence for each of `lines`, in which they stand end to end, each encoded as a text."""
        videos, flat = Layout(list(map(len, lines))), np.concatenate(lines)
        texts = tokenizer.encode(self._texts.take(flat).to_pylist(), max_tokens)
        owners = texts.layout.owners
        marks = {LINE: videos.positions[owners], SPAN: self._spans[flat][owners]}
        lengths = np.bincount(videos.owners[owners], minlength=len(lines))
        return Stream(texts.values, Layout(lengths, marks=marks))


def lines_in(stream: Stream | None, device: torch.device) -> tuple[Stream, np.ndarray, np.ndarray]:
    """A sequence for each line, the number of the video that each is in, and their [lines, 2] seconds."""
    if stream is None:
        nothing = Stream(torch.zeros(0, dtype=torch.long, device=device), Layout([]))
        return nothing, np.empty(0, np.int64), np.empty((0, 2), np.float32)
    layout = stream.layout
    firsts = np.flatnonzero((layout.positions == 0) | (np.diff(layout.marks[LINE], prepend=0) != 0))
    lines = Stream(stream.values, Layout(np.diff(firsts, append=len(stream.values))))
    return lines, layout.owners[firsts], layout.marks[SPAN][firsts]
