"""A model on its device, with the examples that it is to be scored on."""

from dataclasses import dataclass
from typing import Self

from vltk.batches.examples import Examples
from vltk.batches.mixture import dataset_of
from vltk.batches.videos import VideoSource
from vltk.devices import PRECISIONS
from vltk.errors import UsageError
from vltk.nn.layers import set_precision
from vltk.stages.evaluate.objectives import ObjectivesExam
from vltk.stages.evaluate.overlap import Overlap, validated_split
from vltk.stages.evaluate.request import Request
from vltk.stages.evaluate.retrieval import obstacle_in
from vltk.stages.evaluate.task import TaskExam
from vltk.stages.hardware import Hardware
from vltk.stages.model_inputs import visual_source
from vltk.stages.task_data import examples_to_score
from vltk.stages.untrained import refuse_untrained
from vltk.store.artifact import Artifact
from vltk.store.splits import resolve_splits
from vltk.systems.system import System
from vltk.tasks import find_task
from vltk.tasks.corpus_moments import CorpusMoments
from vltk.tasks.retrieval import Retrieval
from vltk.train.saved import WEIGHTS, load_model


@dataclass(frozen=True)
class Sitting:
    system: System
    hardware: Hardware
    request: Request
    source: Artifact
    overlap: Overlap
    held_out: str | None  # the split that its training was validated on
    splits: list[str]
    examples: Examples  # all of those splits'

    @classmethod
    def open(
        cls,
        trained: Artifact,
        which: str,
        source: Artifact,
        request: Request,
        split: str | None,
        hardware: Hardware,
    ) -> Self:
        task, dataset = request.task, dataset_of(source)
        overlap, held_out = Overlap.between(trained, dataset), validated_split(trained, task, dataset)
        examples = (
            examples_to_score(task, source, overlap.ids)
            if task
            else Examples.read(dataset, source, overlap.ids)
        )
        splits = resolve_splits(split or request.split_among(examples.splits(), held_out), examples.splits())
        system = load_model(trained.path, WEIGHTS[which]).to(hardware.device)
        set_precision(system, PRECISIONS[hardware.precision])
        refuse_untrained(trained, system, task)
        return cls(
            system, hardware, request, source, overlap, held_out, splits, examples.in_splits("+".join(splits))
        )

    @property
    def split(self) -> str:
        return "+".join(self.splits)

    def exam(
        self, some: Examples, shuffle_images: bool = False, shuffle_frames: bool = False
    ) -> ObjectivesExam | TaskExam:
        system = self.system
        hardware = self.hardware
        task = self.request.task
        settings = self.request.settings
        is_blind = task and find_task(task).images == 0
        shown = None if is_blind else visual_source([self.source], system, hardware.cores)
        if not task:
            assert shown
            return ObjectivesExam(system, some, shown, hardware.device, settings["gallery"] or None)
        if isinstance(shown, VideoSource):
            shown.shuffles_frames = shuffle_frames
        exam = TaskExam(system, some, self.examples, shown, hardware.device, task, settings, shuffle_images)
        if isinstance(exam.task, CorpusMoments) and len(some) == len(self.examples):
            videos = Examples.read_images(dataset_of(self.source), self.source, self.overlap.ids)
            videos = videos.where(videos.are_in(self.splits))
            exam.task.others = dict(zip(videos["id"], videos["sample"], strict=True))
        if isinstance(exam.task, Retrieval) and (obstacle := obstacle_in(exam.examples)):
            raise UsageError(f"There is no retrieval, since {obstacle}: choose another --split.")
        return exam
