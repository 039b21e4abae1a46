"""A trained model on its device, for the stages that answer a user at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from vltk.batches.visuals import VisualSource
from vltk.devices import PRECISIONS
from vltk.errors import UsageError
from vltk.nn.layers import set_precision
from vltk.stages.fetch.records import valid
from vltk.stages.hardware import Hardware
from vltk.stages.import_model import open_model
from vltk.stages.untrained import refuse_untrained
from vltk.store.artifact import Artifact, PathLike
from vltk.store.paths import listed
from vltk.systems.system import System
from vltk.tasks.ranker import Ranker
from vltk.tasks.retrieval import Retrieval
from vltk.tasks.task import Task
from vltk.tasks.tuned import task_of
from vltk.train.saved import WEIGHTS, load_model, which_weights


@dataclass(frozen=True)
class ModelInUse:
    trained: Artifact
    system: System
    hardware: Hardware

    @classmethod
    def open(
        cls,
        model: PathLike,
        *,
        best: bool = False,
        average: bool = False,
        workers: int | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> Self:
        trained, hardware = open_model(model), Hardware.claim(device, precision, workers)
        system = load_model(trained.path, WEIGHTS[which_weights(trained, best, average)]).to(hardware.device)
        set_precision(system, PRECISIONS[hardware.precision])
        return cls(trained, system, hardware)

    def task(self, name: str, settings: Mapping[str, Any] | None = None) -> Task:
        task = task_of(self.system, name, settings)
        refuse_untrained(self.trained, self.system, name)
        return task

    def ranker(self, source: VisualSource | None) -> Ranker:
        return cast(Retrieval, self.task("retrieval")).ranker(source)


def require_texts(given: str | Sequence[str]) -> list[str]:
    texts = [valid(text) for text in listed(given)]
    if not all(map(str.strip, texts)):
        raise UsageError("A text is empty: put some words in it.")
    return texts
