"""Kaleido-BERT's patches, from a grid of 1 by 1 to one of 5 by 5, and the task of each scale."""

import math
from collections.abc import Collection
from itertools import permutations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of, take
from vltk.features.cells import cell_boxes
from vltk.objectives.losses import Loss, classification, regression
from vltk.objectives.masking import Masked

ROTATION, JIGSAW, CAMOUFLAGE, GREY, BLANK = (
    f"region_{name}" for name in ("rotation", "jigsaw", "camouflage", "grey", "blank")
)
SCALES = {ROTATION: 1, JIGSAW: 2, CAMOUFLAGE: 3, GREY: 4, BLANK: 5}  # the side of each task's grid
SPOILED = {CAMOUFLAGE: 1, GREY: 2, BLANK: 3}  # patches in an image
COLOUR_GRID = 4  # a patch's colours are predicted in so many squares a side
HEAD_WIDTHS = {ROTATION: 4, JIGSAW: 4, CAMOUFLAGE: 1} | dict.fromkeys((GREY, BLANK), 3 * COLOUR_GRID**2)
BOXES = np.concatenate([cell_boxes((side, side)) for side in SCALES.values()]).astype(np.float32)
SIDES = np.concatenate([np.full(side**2, side) for side in SCALES.values()])  # [patches]
PATCHES = {name: np.flatnonzero(side == SIDES) for name, side in SCALES.items()}
ORDERS = np.array(list(permutations(range(4))))
MID_GREY = 127.5


def cut(patches: Stream, side: int) -> Tensor:
    """Square images, as they are loaded, to [images * 55, side, side, 3]."""
    count, loaded = len(patches.layout), math.isqrt(patches.values.shape[1] // 3)
    grid = math.isqrt(len(patches.values) // count)
    lines = patches.values.view(count, grid, grid, loaded, 3 * loaded).transpose(2, 3)
    images = lines.reshape(count, grid * loaded, grid * loaded, 3).permute(0, 3, 1, 2).float()
    scales = []
    for each in SCALES.values():
        resized = F.adaptive_avg_pool2d(images, each * side).permute(0, 2, 3, 1)
        squares = resized.reshape(count, each, side, each, 3 * side).transpose(2, 3)
        scales.append(squares.reshape(count, each**2, side, side, 3))
    return torch.cat(scales, 1).flatten(0, 1)


def guide(affinities: np.ndarray, is_shown: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    """Each patch's odds of being spoiled, so that a word and its patch are not hidden together.

    `affinities` are logits, [images, words, patches], and the others [images, words].
    """
    odds = np.ones((len(affinities), len(SIDES)))
    for patches in map(PATCHES.__getitem__, SPOILED):
        logits = affinities[..., patches]
        attention = np.exp(logits) / np.exp(logits).sum(2, keepdims=True)
        is_needed = ((logits == logits.max(2, keepdims=True)) & is_hidden[..., None]).any(1)
        odds[:, patches] = (attention * is_shown[..., None]).max(1) * ~is_needed
    return odds


def spoil(batch: Batch, patches: Stream, spare: Tensor, tasks: Collection[str], odds: np.ndarray) -> Masked:
    """The mark `answer` is the number of the turn, order or foreign patch, on all that scale's patches."""
    original, draws, places = patches.values, batch.draws, batch.places
    seen, chosen, answers = original.clone(), np.zeros(len(original), bool), np.zeros(len(original), np.int64)
    urges = np.log(odds + 1e-30) + draws.gumbel("kaleido", places[:, None], np.arange(len(SIDES)))
    for task in tasks:
        rows = patches.layout.firsts[:, None] + PATCHES[task]
        drawn = (-urges[:, PATCHES[task]]).argsort(1)[:, : SPOILED.get(task)]
        changed = rows.ravel() if task not in SPOILED else np.take_along_axis(rows, drawn, 1).ravel()
        chosen[changed if task in (GREY, BLANK) else rows] = True
        before = take(original, changed)
        if task == ROTATION:
            answers[changed] = turns = draws.below(4, task, places)
            every = torch.cat([before.rot90(turn, (1, 2)) for turn in range(4)])
            after = take(every, turns * len(before) + np.arange(len(before)))
        elif task == JIGSAW:
            answers[rows] = orders = draws.below(len(ORDERS), task, places[:, None])
            after = take(original, np.take_along_axis(rows, ORDERS[orders[:, 0]], 1).ravel())
        elif task == CAMOUFLAGE:
            answers[rows] = drawn
            donors = np.flatnonzero(np.resize(SIDES, len(spare)) == SCALES[task])
            after = take(spare, donors[draws.below(len(donors), task, places)])
        elif task == GREY:
            after = before.mean(3, keepdim=True).expand_as(before)
        else:
            after = torch.zeros_like(before)
        seen.index_copy_(0, on_device_of(seen, changed), after)
    return Masked(patches.with_values(seen).with_marks(answer=answers), chosen, original)


def loss(task: str, head: nn.Module, hidden: Tensor, sources: np.ndarray, spoiled: Masked) -> Loss:
    """`sources` gives each state's row among the patches."""
    own = np.flatnonzero(SIDES[sources % len(SIDES)] == SCALES[task])
    outputs, rows, each = head(take(hidden, own)).float(), sources[own], len(PATCHES[task])
    if task in (GREY, BLANK):
        colours = F.adaptive_avg_pool2d(take(spoiled.original, rows).permute(0, 3, 1, 2), COLOUR_GRID)
        return regression(outputs, colours.flatten(1) / MID_GREY - 1, len(rows), "squared")
    logits = outputs.reshape(len(rows) // each, each * HEAD_WIDTHS[task])
    if task == JIGSAW:  # an order's logit is the sum of those of each patch's former place
        logits = logits @ on_device_of(logits, np.eye(4, dtype=np.float32)[ORDERS].reshape(len(ORDERS), -1)).T
    return classification(logits, spoiled.stream.layout.marks["answer"][rows[::each]])
