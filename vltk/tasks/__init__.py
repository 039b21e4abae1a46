"""What a model can be fine-tuned for and scored on. The table is read without importing torch."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from vltk.errors import unknown

if TYPE_CHECKING:
    from vltk.sources.task_cells import TaskColumns
    from vltk.tasks.task import Task

PRETRAINING = "pretraining"  # not a task: `eval` then scores a model's own objectives


@dataclass(frozen=True)
class Entry:
    module: str  # under `vltk.tasks`; its class is `TASK`
    summary: str
    needs_video: bool = False


TASKS = {
    "vqa": Entry("vqa", "Answer a question about an image, against several annotators"),
    "gqa": Entry("gqa", "Answer a compositional question, with one right answer"),
    "nlvr2": Entry("nlvr2", "Say whether a sentence is true of two images"),
    "entailment": Entry("entailment", "Say whether an image entails or contradicts a sentence"),
    "vcr": Entry("vcr", "Choose an answer, and then its rationale"),
    "choices": Entry("choices", "Choose among a question's given answers"),
    "retrieval": Entry("retrieval", "Recall at 1, 5 and 10, from text to image and back"),
    "multilingual-retrieval": Entry("multilingual_retrieval", "Retrieval by the captions' translations"),
    "referring": Entry("referring", "Point at what an expression refers to"),
    "grounding": Entry("grounding", "Point at each phrase of a caption"),
    "captioning": Entry("captioning", "Describe an image"),
    "generation": Entry("generation", "Paint a picture for a caption: FID and Inception Score"),
    "dialogue": Entry("dialogue", "Rank the answers in each round of a dialogue about an image"),
    "relationships": Entry("relationships", "Name the relation between two objects"),
    "translation": Entry("translation", "Translate a caption, with its image in view"),
    "classification": Entry("classification", "Name an image's class, zero-shot or by a linear probe"),
    "glue": Entry("glue", "Classify or score a text or a pair of texts"),
    "foils": Entry("foils", "Prefer a true caption to a slightly wrong one, with no training"),
    "scene-text": Entry("scene_text", "Answer a question about the text in an image, given its OCR words"),
    "navigation": Entry("navigation", "Follow an instruction through a building: success rate and SPL"),
    "video-qa": Entry("video_qa", "Answer a question about a video", needs_video=True),
    "moments": Entry("moments", "Find the span of a video that a text describes", needs_video=True),
    "corpus-moments": Entry("corpus_moments", "Find that span among many videos", needs_video=True),
    "steps": Entry("steps", "Find when each step of a task is done", needs_video=True),
    "segmentation": Entry("segmentation", "Name the action in each second of a video", needs_video=True),
    "sentiment": Entry("sentiment", "Score the opinion that a clip expresses", needs_video=True),
}


def find_task(name: str) -> "type[Task]":
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return import_module(f"vltk.tasks.{TASKS[name].module}").TASK


def task_columns(name: str) -> "TaskColumns":
    from vltk.sources.task_cells import TaskColumns

    task = find_task(name)
    return TaskColumns(name, task.table, task.inputs, task.targets, task.images, TASKS[name].needs_video)
