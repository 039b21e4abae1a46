"""Image classification: zero-shot from the classes' names, or by a linear layer on the system's features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.examples import Examples
from vltk.batches.streams import Layout, Stream
from vltk.errors import UsageError, VltkError
from vltk.metrics.labels import TOP
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss, classification
from vltk.systems.system import System
from vltk.tasks.candidates import PAIRS_AT_ONCE, Matching, pair_scores
from vltk.tasks.ranker import finite
from vltk.tasks.regions import Seen
from vltk.tasks.task import Row, Settings, Task, TaskBatch

NAME = "{}"


@dataclass(frozen=True)
class ClassificationSettings(Settings):
    prompts: str = "a photo of a {}."  # zero-shot; several have | between them
    classes: str = ""  # zero-shot, with | between them. By default, those of the examples


def _listed(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split("|")))))


class Classification(Task):
    table = "classification"
    inputs = ()
    targets = ("label",)
    defaults = ClassificationSettings()
    recipe: ClassVar[dict[str, Any]] = {"freeze": "all", "muon": False, "learning_rate": 5e-3, "head_rate": 1}
    has_zero_shot = True
    label_rows = ("head.",)
    settings: ClassificationSettings

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels or _listed(settings.classes), zero_shot)
        if len(self.labels) < 2:
            raise VltkError(
                "There must be two classes or more: label the examples, or --set 'classes=cat|dog'."
            )
        self.prompts = _listed(settings.prompts)
        if not self.prompts or not all(NAME in prompt for prompt in self.prompts):
            raise UsageError(f"Each of the prompts needs {NAME} where the class's name goes.")
        if not zero_shot:
            width = system.pooled_width + system.region_width if system.fuses else system.image_width
            self.head = Linear(width, len(self.labels))

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return Matching.obstacle(system, zero_shot) if zero_shot else None

    @classmethod
    def labels_of(cls, examples: Examples, settings: ClassificationSettings) -> list[str]:
        found = (
            pc.drop_null(examples.table["label"]).unique().to_pylist()
            if "label" in examples.table.column_names
            else []
        )
        return sorted({*found, *_listed(settings.classes)})

    def start(self) -> None:
        self.head.weight.zero_()

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        return {
            "label": classification(self._logits(batch), np.array([numbers[one] for one in batch["label"]]))
        }

    def predict(self, batch: TaskBatch) -> list[Row]:
        logits = self._similarities(batch) if self.zero_shot else self._logits(batch)
        best = finite(logits).topk(min(TOP, len(self.labels))).indices.tolist()
        return [{"prediction": [self.labels[number] for number in own]} for own in best]

    def _logits(self, batch: TaskBatch) -> Tensor:
        """A frozen system has no dropout, as when it is scored."""
        system, was_training = self.system, self.system.training
        own = (one for name, one in system.named_parameters() if not name.startswith("tasks."))
        system.train(was_training and any(parameter.requires_grad for parameter in own))
        features = self._features(batch)
        system.train(was_training)
        return self.head(features).float()

    def _features(self, batch: TaskBatch) -> Tensor:
        """A fusion encoder reads the image beside an empty text."""
        if not self.system.fuses:
            return self.encode_images(batch).mean()
        seen = Seen.of(self, batch, self.tokens([""] * len(batch)))
        return torch.cat([seen.pooled.float(), Stream(seen.regions, Layout(seen.counts)).mean()], 1)

    @cached_property
    def _prompted(self) -> Stream:
        names = (label.replace("_", " ") for label in self.labels)
        return self.tokens([prompt.replace(NAME, name) for name in names for prompt in self.prompts])

    @cached_property
    def _class_vectors(self) -> Tensor:
        """The mean of each class's prompts, at unit length again."""
        system, numbers = self.system, np.arange(len(self._prompted.layout))
        parts = np.split(numbers, numbers[PAIRS_AT_ONCE::PAIRS_AT_ONCE])
        vectors = torch.cat(
            [system.text_vectors(system.encode_text(self._prompted.select(one))) for one in parts]
        )
        return F.normalize(F.normalize(vectors).view(len(self.labels), len(self.prompts), -1).mean(1))

    @property
    def _by_vectors(self) -> bool:
        return self.system.has_vectors and not self.system.fuses

    def _similarities(self, batch: TaskBatch) -> Tensor:
        encoded = self.encode_images(batch)
        if self._by_vectors:
            return self.system.image_vectors(encoded) @ self._class_vectors.T
        images, texts = np.indices((len(batch), len(self._prompted.layout))).reshape(2, -1)
        scores = pair_scores(self.system, self.system.pair_scores, self._prompted, encoded, texts, images)
        return scores.view(len(batch), len(self.labels), -1).mean(2)

    @property
    def protocol(self) -> dict[str, Any]:
        if not self.zero_shot:
            return {"head": "one linear layer"}
        ensemble = (
            "the mean of the prompts' vectors" if self._by_vectors else "the mean of the prompts' scores"
        )
        return {"ranked_by": self.system.ranks_by, "ensemble": ensemble, "candidates": len(self.labels)}


TASK = Classification
