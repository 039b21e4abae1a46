"""The steps of an instructional video: CrossTask's recall (Zhukov et al., 2019) and COIN's frame accuracy."""

from math import ceil, floor
from typing import Any

import numpy as np

from vltk.metrics.examples import Findings, Paired
from vltk.metrics.measures import mean_over_classes, ratio

BACKGROUND = ""
SLACK_SECONDS, SLACK_SHARE = 2, 0.1  # labels are rounded, and copies of a video differ a little in length


def latest_end(duration: Any) -> Any:
    """The latest that a label may end and still be of a video that lasts so long."""
    return duration + np.maximum(SLACK_SECONDS, SLACK_SHARE * duration)


def localisation(examples: Paired) -> Findings:
    """A prediction is a time for each of the task's steps. Those that the video lacks do not count."""
    fits = (len(times) == len(labels) for times, labels in examples.having("labels"))
    examples.require(fits, "have one time for each of the task's steps")
    found, among = [], []
    for times, *spans in examples.having("steps", "starts", "ends"):
        hit = {
            step for step, start, end in zip(*spans, strict=True) if floor(start) <= times[step] < ceil(end)
        }
        found.append(len(hit))
        among.append(len(set(spans[0])))
    tasks = examples["task"]
    return {"recall": mean_over_classes(found, among, tasks)}, {
        "tasks": len(set(tasks)),
        "recall": "of the steps that occur, to whole seconds, pooled within a task and averaged over tasks",
    }


def segmentation(examples: Paired, whole_videos: bool = False) -> Findings:
    """A prediction is a step's label for each second of the video, and empty for the background.

    A step counts as far as the prediction goes. Unless they are known to be of `whole_videos`, one that stops
    well before its last step is taken to be cut short.
    """
    fits = (whole_videos or max(ends) <= latest_end(len(labels)) for labels, ends in examples.having("ends"))
    examples.require(fits, "have a label for each second up to the end of the reference's last step")
    counts = []
    for given, labels, *spans in examples.having("labels", "steps", "starts", "ends"):
        middles, true = np.arange(len(given)) + 0.5, np.full(len(given), BACKGROUND, object)
        for step, start, end in zip(*spans, strict=True):
            true[(start <= middles) & (middles < end)] = labels[step]
        right, in_step = true == np.array(given, object), true != BACKGROUND
        counts.append([right.sum(), len(given), (right & in_step).sum(), in_step.sum()])
    right, frames, right_in_step, in_step = np.array(counts).T
    measures = {
        "accuracy": ratio(right, frames),
        "accuracy_in_steps": ratio(right_in_step, in_step),
        "all_background": ratio(frames - in_step, frames),
    }
    return measures, {
        "frames": int(frames.sum()),
        "accuracy": "at the middle of each second, with background",
    }
