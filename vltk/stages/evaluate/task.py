"""Scoring a model on a task, with its own head or zero-shot."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vltk.batches.examples import HELD_OUT_SEED, Examples
from vltk.batches.task_loader import TaskLoader
from vltk.batches.visuals import VisualSource
from vltk.errors import UsageError
from vltk.metrics.recalls import Outcomes
from vltk.metrics.scoring import SCORERS, is_labelled
from vltk.nn.packing import fixed_weights
from vltk.progress import ProgressBar, say
from vltk.stages.evaluate.breakdown import GroupScorer
from vltk.stages.evaluate.retrieval import ranking_seconds
from vltk.stages.hardware import Hardware, forward_flops
from vltk.stages.task_data import chosen
from vltk.store.artifact import Artifact
from vltk.systems.system import System
from vltk.tasks.retrieval import Retrieval
from vltk.tasks.tuned import task_of

TRIAL_IMAGES = 2


class TaskExam:
    def __init__(
        self,
        model: System,
        rows: Examples,
        all_rows: Examples,
        visuals: VisualSource | None,
        device: torch.device,
        name: str,
        settings: Mapping[str, Any],
        shuffle_images: bool,
    ) -> None:
        """A zero-shot task takes its labels from `all_rows`, so that --limit does not make it easier."""
        self.task = task_of(model, name, settings, all_rows)
        self.examples = chosen(name, rows, self.task.settings, training=False)
        shown = _with_other_images(self.examples) if shuffle_images else self.examples
        self._loader, self._is_shuffled = TaskLoader(shown, visuals, device, name), shuffle_images

    @property
    def size(self) -> int:
        """As a dataset's authors count it."""
        by_image = self.task.table == "captions"
        return len(np.unique(self.examples["sample"])) if by_image else len(self.examples)

    def flops(self) -> float:
        trial = replace(self._loader, examples=self._loader.examples.of_some_images(TRIAL_IMAGES))
        flops = forward_flops(self.task.system, lambda: self.task.predict_all(trial, lambda count: None))
        return flops * self.task.work(self.examples) / self.task.work(trial.examples)

    def seconds(self, hardware: Hardware) -> float:
        task, ranking = self.task, 0.0
        if isinstance(task, Retrieval):
            ranking = ranking_seconds(task.system, self.examples, task.settings.gallery, hardware)
        return hardware.seconds(task.system, self.flops()) + ranking

    @property
    def has_answers(self) -> bool:
        task = self.task  # VisDial's test has a list of targets, in which each is null.
        is_given = self.examples.have(task.targets).any()
        return bool(is_given) and (task.name not in SCORERS or is_labelled(task.name, self.examples.table))

    def grouped_rows(self) -> pa.Table:
        if not self.has_answers:
            raise UsageError(f"This split has no {' and '.join(self.task.targets)} to score: leave out --by.")
        return self.examples.table

    def group_scorer(self, report: Mapping[str, Any], predictions: pa.Table) -> GroupScorer:
        rows = self.examples.table
        if isinstance(self.task, Retrieval):
            return Outcomes(rows, predictions, medians="t2i_median_rank" in report["scores"]).scored
        places = pc.index_in(rows["id"], predictions["id"])
        if self.task.name == "captioning":  # whose predictions are by image
            places = pc.index_in(pc.list_element(rows["media"], 0), predictions["id"])
        own, predictions = places.to_numpy(), predictions.combine_chunks()
        score = self.task.part_scorer(rows)
        return lambda chosen: score(rows.take(chosen), predictions.take(np.unique(own[chosen])))

    def run(self) -> tuple[dict[str, Any], pa.Table]:
        """The scores with their own part of the protocol, and the predictions."""
        task, rows = self.task, self.examples.table
        task.cut_texts = set()
        with ProgressBar(task.name, len(rows), "examples") as bar, fixed_weights():
            predictions = task.predict_all(self._loader, bar.advance)
        if self.has_answers:
            report = task.score(rows, predictions).report(task.name)
        else:
            say(f"eval: this split has no {' and '.join(task.targets)}, so there are only predictions.")
            report = {"task": task.name, "scores": {}, "protocol": {}}
        own = {"zero_shot": task.zero_shot, "settings": asdict(task.settings)} | task.protocol
        report["protocol"] |= own | ({"shuffled_images": True} if self._is_shuffled else {})
        if task.cut_texts:
            report["protocol"] |= {"texts_cut": len(task.cut_texts), "cut_at": task.max_tokens}
        return report, predictions


def with_paths(predictions: pa.Table, rows: pa.Table, dataset: Artifact) -> pa.Table:
    """Each prediction with the paths or URLs of its example's files, since an id may be only a key."""
    if "id" not in predictions.column_names or dataset.media == "text":
        return predictions
    places = pc.index_in(predictions["id"], rows["id"])
    if "caption" in rows.column_names and places.null_count:  # these are by image
        places = pc.index_in(predictions["id"], pc.list_element(rows["media"], 0))
    media, stored = rows["media"].take(places).combine_chunks(), dataset.stored(["key", "url"])
    paths = stored["url"].take(pc.index_in(media.values, stored["key"])).combine_chunks()
    return predictions.append_column("paths", pa.ListArray.from_arrays(media.offsets, paths))


def _with_other_images(examples: Examples) -> Examples:
    """Each image takes the place of the next in a fixed random order. All else stays as it is."""
    samples, images = examples.every("samples"), examples.every("images")
    _, firsts, numbers = np.unique(images, return_index=True, return_inverse=True)
    if len(firsts) < 2:
        raise UsageError("These examples have fewer than two images: leave out --shuffle-images.")
    order = np.random.default_rng(HELD_OUT_SEED).permutation(len(firsts))
    others = samples[firsts[np.roll(order, 1)[order.argsort()]]][numbers]
    offsets = np.append(0, pc.list_value_length(examples.table["samples"]).to_numpy().cumsum()).astype(
        np.int32
    )
    table = examples.table.drop_columns(["samples", "sample"])
    table = table.append_column("samples", pa.ListArray.from_arrays(offsets, others))
    return Examples(table.append_column("sample", pa.array(others.take(offsets[:-1], mode="clip"))))
