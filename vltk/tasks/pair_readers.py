"""Two ways to a state for each ordered pair of an example's labelled boxes.

Each is called with the pairs' subjects and objects, as numbers among all the batch's boxes, and also gives
any losses of its own.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from vltk.batches.streams import Layout, Stream, on_device_of, take
from vltk.metrics.retrieval import blocks
from vltk.nn.layers import Linear
from vltk.objectives.losses import Loss
from vltk.systems.specialised.rvl_bert import MaskAttention, RvlBert, SpatialModule
from vltk.systems.system import System
from vltk.tasks.candidates import PAIRS_AT_ONCE
from vltk.tasks.regions import NO_REGION, Seen, blend, boxes_of_regions, nearest_regions
from vltk.tasks.spans import Spans
from vltk.tasks.task import Task, TaskBatch

BETWEEN = ", "
GEOMETRY = 12  # two boxes, and where each corner of one is from the other's


def _labels(batch: TaskBatch) -> list[list[str]]:
    return [row.get("labels") or ["object"] * len(row["boxes"]) for row in batch.rows]


class AllAtOnce(nn.Module):
    """The system reads an image once, with all its labels as the text."""

    def __init__(self, system: System) -> None:
        super().__init__()
        width, thing = system.region_width, system.region_width + system.text_width
        self.subject, self.object = Linear(thing, width), Linear(thing, width)
        self.geometry = Linear(GEOMETRY, width)

    def forward(
        self, task: Task, batch: TaskBatch, subjects: np.ndarray, objects: np.ndarray
    ) -> tuple[Tensor, dict[str, Loss]]:
        things, boxes = self._things(task, batch), np.concatenate(batch["boxes"], dtype=np.float32)
        geometry = np.hstack([boxes[subjects], boxes[objects], boxes[objects] - boxes[subjects]])
        states = take(self.subject(things), subjects) + take(self.object(things), objects)
        return states + self.geometry(on_device_of(states, geometry)), {}

    def _things(self, task: Task, batch: TaskBatch) -> Tensor:
        """For each box, the states of its place in the image and of its label."""
        labels = _labels(batch)
        tokens = task.tokens(texts := list(map(BETWEEN.join, labels)))
        spans, regions = Spans.of(texts, tokens, task.system.tokenizer), boxes_of_regions(task.system, batch)
        named = [
            (at, end - len(label + BETWEEN), end - len(BETWEEN))
            for at, own in enumerate(labels)
            for label, end in zip(own, accumulate(len(label + BETWEEN) for label in own), strict=True)
        ]
        mentions = np.full(len(tokens.values), NO_REGION)
        for span, region in zip(
            named, np.concatenate(list(map(nearest_regions, batch["boxes"], regions))), strict=True
        ):
            mentions[spans.rows(*span)] = region
        seen = Seen.of(task, batch, tokens.with_marks(mentions=mentions))
        looks = torch.cat(list(map(blend, batch["boxes"], regions, seen.by_image(seen.regions))))
        return torch.cat([looks, spans.means(seen.words, named)], 1)


class PairByPair(nn.Module):
    """RVL-BERT reads two labels and a mask, with the whole image, the subject, both, and the object."""

    def __init__(self, system: System) -> None:
        super().__init__()
        width = system.region_width
        self.attention, self.spatial = MaskAttention(width), SpatialModule(width)
        self.merge = Linear(2 * width, width)

    def forward(
        self, task: Task, batch: TaskBatch, subjects: np.ndarray, objects: np.ndarray
    ) -> tuple[Tensor, dict[str, Loss]]:
        system, images = task.system, task.encode_images(batch)
        assert isinstance(system, RvlBert)
        labels, places = [one for own in _labels(batch) for one in own], boxes_of_regions(system, batch)
        boxes = np.concatenate(batch["boxes"], dtype=np.float32)
        owners = Layout(list(map(len, batch["boxes"]))).owners
        wholes = take(images.values, images.layout.firsts).float()
        regions = images.only(images.layout.positions > 0)
        terms = task.tokens(labels)
        terms = terms.with_values(system.text_embedder.words(terms.values))
        focused, masks = self.attention(terms.mean(), boxes, owners, regions, np.concatenate(places))

        ends = np.stack([boxes[subjects], boxes[objects]], 1)
        around = np.hstack([ends.min(1)[:, :2], ends.max(1)[:, 2:]])
        triplets = np.stack([ends[:, 0], around, ends[:, 1]], 1)
        counts = np.bincount(owners[subjects], minlength=len(batch))
        by_image = (own.reshape(-1, 4) for own in np.split(triplets, counts.cumsum()[:-1]))
        looks = torch.cat(
            list(map(blend, by_image, places, torch.split(regions.values, list(map(len, places)))))
        )
        shown = torch.cat([take(wholes, owners[subjects])[:, None], looks.unflatten(0, (-1, 3))], 1)

        states = [wholes[:0]]
        for part in blocks(len(subjects), PAIRS_AT_ONCE):
            text, sides = _asking(
                task, [(labels[a], labels[b]) for a, b in zip(subjects[part], objects[part], strict=True)]
            )
            each = torch.stack(
                [shown[part, 0], take(focused, subjects[part]), take(focused, objects[part])], 1
            )
            pictures = take(each.flatten(0, 1), 3 * text.layout.owners + sides)
            four = Stream(shown[part].flatten(0, 1), Layout(np.full(len(each), 4)))
            states.append(system.last_states(system.encode_text(text), four, pictures).float())
        spatial = self.spatial(*on_device_of(wholes, ends).unbind(1))
        return self.merge(torch.cat([torch.cat(states), spatial], 1)), {"mask": masks}


def _asking(task: Task, labels: list[tuple[str, str]]) -> tuple[Stream, np.ndarray]:
    """Two labels and a mask, and for each token 1 if it names the subject, 2 if the object, or else 0."""
    tokenizer, text = task.system.tokenizer, task.tokens(labels)
    layout, tokens = text.layout, text.values.cpu().numpy()
    sides = (1 + layout.marks["segment"]) * ~np.isin(tokens, [tokenizer.start_id, tokenizer.end_id])
    tokens[layout.lasts] = tokenizer.mask_id
    asked = Stream(on_device_of(text.values, tokens), layout)
    return asked.with_marks(segment=(tokens == tokenizer.mask_id).astype(np.int64)), sides
