"""What the tasks that write a text have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from vltk.batches.examples import Examples
from vltk.batches.spelling import choose_pieces, spell, tokenizer_of
from vltk.batches.streams import Stream
from vltk.errors import UsageError, VltkError
from vltk.nn.decoding.search import Strategy, Written, search
from vltk.nn.decoding.writers import POSITIONS, DecoderWriter, Writer
from vltk.nn.packing import fixed_weights
from vltk.objectives.likelihood import next_tokens
from vltk.objectives.losses import Loss
from vltk.tasks.task import Row, Settings, Task, TaskBatch, TaskLoader


@dataclass(frozen=True)
class WritingSettings(Settings):
    head_layers: int = 3  # of a new decoder
    head_vocabulary: int = 8192  # the most pieces that it is given, if there are not more characters
    label_smoothing: float = 0.1
    beams: int = 5
    length_penalty: float = 1.0

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "beams", "length_penalty")

    def __post_init__(self) -> None:
        if self.label_smoothing >= 1 or not 3 <= self.max_tokens <= POSITIONS:
            raise UsageError(f"label_smoothing must be below 1, and max_tokens from 3 to {POSITIONS}.")
        if self.head_layers < 1:
            raise UsageError("head_layers must be at least 1.")
        Strategy(self.beams, self.length_penalty)


class WritingTask(Task):
    """Its one target column holds the text. Its labels are the vocabulary of a new decoder."""

    label_rows = ("writer.embedder.words.", "writer.word_head.bias")
    writer: Writer

    @classmethod
    def labels_of(cls, examples: Examples, settings: Any) -> list[str]:
        chunks = examples.table[cls.targets[0]].chunks
        return choose_pieces((text for one in chunks for text in one.to_pylist()), settings.head_vocabulary)

    def new_decoder(self, context_width: int) -> Writer:
        preset = self.system.preset
        shape = replace(self.shape(preset.width), heads=preset.heads, norm="pre", eps=1e-5)
        return DecoderWriter(shape, self.settings.head_layers, tokenizer_of(self.labels), context_width)

    def context(self, batch: TaskBatch) -> Stream:
        """What each example's text is written from."""
        raise NotImplementedError

    @property
    def most_written(self) -> int:
        """With the start and end tokens."""
        return self.settings.max_tokens if isinstance(self.writer, DecoderWriter) else self.max_tokens

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        text = self.writer.tokenizer.encode(batch[self.targets[0]], self.most_written).to(self.device)
        smoothing = self.settings.label_smoothing * self.training
        return {"words": next_tokens(self.writer, self.context(batch), text, smoothing)}

    def predict(self, batch: TaskBatch) -> list[Row]:
        strategy = Strategy(self.settings.beams, self.settings.length_penalty)
        with fixed_weights():
            written = write(self.writer, self.context(batch), self.most_written - 1, strategy)
        return [{"prediction": spell(self.writer.tokenizer, one.tokens)} for one in written]

    def predict_all(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> pa.Table:
        with fixed_weights():
            return super().predict_all(loader, on_progress)


def write(writer: Writer, context: Stream, most_tokens: int, strategy: Strategy) -> list[Written]:
    with fixed_weights():
        written = search(writer.generator(context), most_tokens, writer.tokenizer.end_id, strategy)
    if any(np.isnan(one.log_probability) for one in written):
        raise VltkError("The model's scores are not numbers: train it again at a lower learning_rate.")
    return written
