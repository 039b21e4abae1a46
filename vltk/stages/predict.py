"""The predict stage: what a model says of a user's own photos or videos, with no dataset."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vltk.batches.examples import NO_SAMPLE, Examples
from vltk.batches.task_loader import Row, TaskLoader
from vltk.errors import UsageError
from vltk.media.images import ImageInfo
from vltk.nn.packing import fixed_weights
from vltk.sources.tables import TABLES
from vltk.stages.in_use import ModelInUse, require_texts
from vltk.stages.raw_media import RawMedia, in_stored_frame
from vltk.store.artifact import PathLike
from vltk.store.paths import listed
from vltk.tasks import TASKS, find_task
from vltk.tasks.corpus_moments import CorpusMoments
from vltk.tasks.ranker import no_progress
from vltk.tasks.task import Task
from vltk.tasks.tuned import tuned_for

# By the column that each fills. A task that needs any other has no form for one photo.
OPTIONS = dict.fromkeys(("question", "sentence", "sentence1", "text", "caption"), "--text") | {
    "choices": "--choice",
    "labels": "--choice",
    "boxes": "--box",
}
OPTIONAL = ("boxes", "text")  # taken by any task whose table has them
NOT_CHOOSING = ("steps", "relationships")  # the tasks that use every --choice
POINTING = ("referring", "phrases")  # the tables of tasks that predict boxes


def predict(
    model: PathLike,
    photos: PathLike | Sequence[PathLike] = (),
    *,
    text: str | Sequence[str] = (),
    choices: Sequence[str] = (),
    boxes: Sequence[Sequence[float]] = (),
    task: str | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Row]:
    """A row for each photo or video with each text: its `photos`, `text`, `task` and `prediction`.

    The keywords are the options of `vltk predict`. Boxes, in and out, are in pixels of the upright photo.
    """
    return Predictor(model, **options)(
        photos, text=text, choices=choices, boxes=boxes, task=task, settings=settings
    )


class Predictor:
    """`predict`, with the model loaded once. Its options are those for the weights and the hardware."""

    def __init__(self, model: PathLike, **options: Any) -> None:
        self._model = ModelInUse.open(model, **options)
        self._media = RawMedia(self._model.trained, self._model.system, self._model.hardware)

    def __call__(
        self,
        photos: PathLike | Sequence[PathLike] = (),
        *,
        text: str | Sequence[str] = (),
        choices: Sequence[str] = (),
        boxes: Sequence[Sequence[float]] = (),
        task: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> list[Row]:
        paths, texts, choices = listed(photos), require_texts(text), require_texts(choices)
        name, settings = task or self._usual_task(texts, choices), dict(settings or {})
        if name == "classification" and choices and name not in tuned_for(self._model.system):
            if any("|" in choice for choice in choices):
                raise UsageError("A class's name cannot hold |: give a --choice for each class.")
            settings, choices = settings | {"classes": "|".join(choices)}, []
        _check_inputs(name, {"--text": texts, "--choice": choices, "--box": boxes}, self._media.needs_boxes)
        groups = _groups(name, len(paths))
        wordings: Sequence[str | None] = texts if texts else (None,)
        chosen, asked = self._model.task(name, settings), list(product(groups, wordings))
        given = {"--choice": choices or None}
        with self._media.opened(paths, boxes) as (source, infos):
            if paths and (reason := _obstacle(name, are_videos=not infos)):
                raise UsageError(f"{name} {reason}: give it those, or name another --task.")
            rows = [
                _row(
                    chosen,
                    group,
                    given
                    | {"--text": one, "--box": in_stored_frame(boxes, infos[group[0]]) if boxes else None},
                )
                | {"id": str(number)}
                for number, (group, one) in enumerate(asked)
            ]
            loader = TaskLoader(
                Examples(pa.Table.from_pylist(rows)), source, self._model.hardware.device, name
            )
            with fixed_weights(), torch.no_grad():
                found = list(chosen.each_prediction(loader, no_progress))
        for (group, _), row in zip(asked, found, strict=True):
            row.pop("id", None)
            if chosen.table in POINTING:
                row["prediction"] = _in_photo(row["prediction"], infos[group[0]])
            for span in row["prediction"] if isinstance(chosen, CorpusMoments) else ():
                span["video"] = str(paths[int(span["video"])])
        return [
            {"photos": [str(paths[at]) for at in group], "text": one, "task": name} | row
            for (group, one), row in zip(asked, found, strict=True)
        ]

    def _usual_task(self, texts: list[str], choices: list[str]) -> str:
        """The first of the model's own that takes what was given, or else what a pretrained model can do."""
        given = {option for option, values in (("--text", texts), ("--choice", choices)) if values}
        own = tuned_for(self._model.system)
        if own and not {*own} <= {"retrieval", "multilingual-retrieval"}:
            return next((name for name in own if _options_of(name) - {"--box"} == given), own[0])
        if not given and self._model.system.describes:
            return "captioning"
        if not given:
            raise UsageError(
                "This model has no head that describes a photo: give --text to score a match, or "
                "--choice for each class, or train one with `vltk finetune --task captioning`."
            )
        return "choices" if len(given) == 2 else "classification" if choices else "retrieval"


def _obstacle(name: str, are_videos: bool) -> str | None:
    if TASKS[name].needs_video and not are_videos:
        return "reads videos"
    return "points into photos" if are_videos and find_task(name).table in POINTING else None


def _options_of(name: str) -> set[str | None]:
    return {OPTIONS.get(column) for column in find_task(name).inputs}


def _optional_columns(table: str) -> list[str]:
    own = (*OPTIONAL, "labels") if table == "relationships" else OPTIONAL
    return [column for column, _ in TABLES[table] if column in own]


def _check_inputs(name: str, given: Mapping[str, Sequence[Any]], needs_boxes: bool) -> None:
    if name == "generation":
        raise UsageError("Pictures are painted by `vltk generate`: use that, or name another --task.")
    needed = _options_of(name)
    if None in needed or name == "scene-text":  # whose OCR words may be none, and so are not needed
        raise UsageError(f"{name} reads more than a photo and a text: give its rows to `vltk eval --data`.")
    if needs_boxes and find_task(name).images != 0:
        needed.add("--box")
    optional = {OPTIONS[column] for column in _optional_columns(find_task(name).table)}
    for option, values in given.items():
        if option in needed and not values:
            reason = "This model has no detector, and so" if option == "--box" and needs_boxes else name
            raise UsageError(f"{reason} needs {option}: give it.")
        if values and option not in needed | optional:
            raise UsageError(
                f"This model's task, {name}, takes no {option}: leave it out, or name another --task."
            )
    if name == "relationships" and len(given["--choice"]) not in (0, len(given["--box"])):
        raise UsageError("Each --choice is the label of a box: give one for each --box, in their order.")
    if len(given["--choice"]) == 1 and name not in NOT_CHOOSING:
        raise UsageError("One --choice leaves nothing to choose: give two or more.")


def _groups(name: str, photos: int) -> list[list[int]]:
    """The photos of each example."""
    if (each := find_task(name).images) is None:
        each = photos or 1
    if not each and photos:
        raise UsageError(f"{name} reads text alone: leave out the photos.")
    if each and (not photos or photos % each):
        one = "a video" if TASKS[name].needs_video else "a photo"
        raise UsageError(f"{name} reads {one if each == 1 else f'{each} photos'} at a time: name {each}.")
    return np.arange(photos).reshape(-1, each).tolist() if each else [[]]


def _row(task: Task, group: list[int], given: Mapping[str, Any]) -> Row:
    """An unlabelled example, in the columns of the task's table."""
    row: Row = dict.fromkeys(name for name, _ in TABLES[task.table])
    row |= {column: given[OPTIONS[column]] for column in (*task.inputs, *_optional_columns(task.table))}
    first = group[0] if group else NO_SAMPLE
    return row | {
        "media": list(map(str, group)),
        "samples": group,
        "images": group,
        "sample": first,
        "image": first,
    }


def _in_photo(boxes: Any, info: ImageInfo) -> Any:
    """A box, or several, from 0..1 of the stored picture to pixels of the upright photo."""
    corner, far = np.tile(info.window[:2], 2), np.tile(info.window[2:], 2)
    size = np.tile([info.original_width, info.original_height], 2)
    return ((corner + np.array(boxes) * (far - corner)).clip(0, 1) * size).round(1).tolist()
