"""Captioning: cross-entropy on the true captions, or self-critical training on CIDEr-D."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch.nn.functional as F

from vltk.batches.examples import Examples
from vltk.batches.spelling import spell
from vltk.batches.streams import Stream, on_device_of
from vltk.errors import UsageError
from vltk.metrics.cider import CiderReward
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.decoding.writers import following
from vltk.nn.encoders import are_layers_skipped
from vltk.nn.packing import fixed_weights
from vltk.objectives.losses import Loss
from vltk.systems.system import System
from vltk.tasks.task import TaskBatch, TaskLoader, no_head
from vltk.tasks.writing import WritingSettings, WritingTask

# The reward counts the end as a word. If it did not, captions would learn to trail off in "with a".
ENDING = " endofcaption"


@dataclass(frozen=True)
class CaptionSettings(WritingSettings):
    length_penalty: float = 0.0
    new_decoder: bool = False  # even where the system can write by itself
    self_critical: bool = False
    samples: int = 5  # of each example, in self-critical training

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples < 2:
            raise UsageError("samples must be at least 2, since each is judged against the others.")

    @property
    def pace(self) -> float:
        return 0.05 if self.self_critical else 1  # its gradient is far noisier


class Captioning(WritingTask):
    table, inputs, targets = "captions", (), ("caption",)
    defaults = CaptionSettings()
    has_zero_shot = True
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        name: {"split": "test"} for name in ("coco-karpathy", "flickr30k", "flickr8k", "msrvtt")
    }

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        if zero_shot and (settings.new_decoder or not system.describes):
            raise no_head("captioning")
        own = None if settings.new_decoder else system.writer()
        if own is None:
            self.writer = self.new_decoder(system.image_width)
        else:
            vars(self)["writer"] = own  # not a part of the task: its weights are the system's

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return None

    def context(self, batch: TaskBatch) -> Stream:
        return self.encode_images(batch)

    def meet(self, examples: Examples) -> None:
        if self.settings.self_critical:
            self.image_ids, owners = np.unique(examples["image"], return_inverse=True)
            references: list[list[str]] = [[] for _ in self.image_ids]
            for owner, caption in zip(owners, examples.table["caption"].to_pylist(), strict=True):
                references[owner].append(caption + ENDING)
            self.reward = CiderReward(references)

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        if self.settings.self_critical and self.training:
            return {"self_critical": self._self_critical(batch)}
        return super().forward(batch)

    def _self_critical(self, batch: TaskBatch) -> Loss:
        """A sample is made likelier by as much as its reward beats the mean of its example's others."""
        if hasattr(self.system, "unshard"):  # its ranks would wait for ever on one that had finished sampling
            raise UsageError("Self-critical training cannot run with --fsdp: leave that out.")
        writer, tokenizer, samples = self.writer, self.writer.tokenizer, self.settings.samples
        context, owners = self.context(batch), np.arange(len(batch)).repeat(samples)
        if are_layers_skipped():  # only the count is wanted
            return Loss(context.values.new_zeros(()), len(owners))
        with fixed_weights():
            strategy, most = Strategy(temperature=1, samples=samples), self.most_written - 1
            written = search(
                writer.generator(context), most, tokenizer.end_id, strategy, batch.draws, batch.places
            )
        captions = [
            spell(tokenizer, one.tokens) + ENDING * int(one.tokens[-1] == tokenizer.end_id) for one in written
        ]
        images = self.image_ids.searchsorted(batch.image_ids[batch.places])
        rewards = self.reward(captions, images[owners]).reshape(-1, samples)
        advantages = (rewards - rewards.mean(1, keepdims=True)).ravel() * samples / (samples - 1)

        text = Stream.pack([np.append(tokenizer.start_id, one.tokens) for one in written]).to(self.device)
        logits = writer.writable_logits(writer.states(context.select(owners), text))
        weights = on_device_of(logits, advantages.repeat(text.layout.lengths - 1).astype(np.float32))
        return Loss(F.cross_entropy(logits, following(text), reduction="none") @ weights, len(owners))

    def predict_all(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> pa.Table:
        """A row for each image, under the image's id, however many captions it has."""
        firsts = np.sort(np.unique(loader.examples["sample"], return_index=True)[1])
        table = loader.examples.take(firsts).table
        table = table.set_column(table.column_names.index("id"), "id", pc.list_element(table["media"], 0))
        predictions = super().predict_all(replace(loader, examples=Examples(table)), on_progress)
        on_progress(len(loader.examples) - len(table))
        return predictions


TASK = Captioning
