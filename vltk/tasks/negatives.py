"""Wrong texts for a task's images, drawn from the whole batch however that is divided."""

from dataclasses import replace

import numpy as np

from vltk.batches.loader import NO_ANSWER, Batch
from vltk.batches.streams import Stream
from vltk.batches.task_loader import TaskBatch
from vltk.objectives.pairs import belongs


def as_pairs(batch: TaskBatch, text: Stream) -> Batch:
    """The batch as pretraining has it. `text` is that of all its rows."""
    answers, tokens = np.full(len(batch.all_rows), NO_ANSWER), text.values.cpu().numpy()
    return Batch(batch.draws, text, tokens, batch.image_ids, answers, batch.places, batch.visual, {})


def equal_texts(pairs: Batch) -> np.ndarray:
    """[global batch, global batch]."""
    everyone = np.arange(len(pairs.image_ids))
    return belongs(replace(pairs, image_ids=everyone), everyone)


def wrong_texts(
    pairs: Batch, count: int, is_right: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """[images, count]: distinct texts of the batch, and whether each is wrong, as few may be.

    `is_right` is [images, global batch]. Without it, a text is right if the batch gives it to that image.
    """
    is_wrong = ~(belongs(pairs, pairs.places) if is_right is None else is_right)
    lots = pairs.draws.uniform("negatives", pairs.places[:, None], np.arange(is_wrong.shape[1]))
    chosen = (lots - is_wrong).argsort(1)[:, :count]
    return chosen, np.take_along_axis(is_wrong, chosen, 1)
