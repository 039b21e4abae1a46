"""Contrastive losses beyond the plain one: with smoothed labels, with sigmoids, and against queues."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import on_device_of
from vltk.nn.momentum import Queue
from vltk.objectives.losses import Loss, coupled, other_true_pairs


def smoothed_contrast(texts: Tensor, images: Tensor, batch: Batch, smoothing: float) -> Loss:
    """As `contrast`, with a share of each target spread evenly over the candidates."""

    def among(places: np.ndarray, texts: Tensor, images: Tensor) -> Loss:
        others = on_device_of(texts, other_true_pairs(batch, places))
        logits, total = (texts @ images.T).masked_fill(others, -torch.inf), texts.new_zeros(())
        for side in (0, 1):
            surprise = -logits.log_softmax(side).masked_fill(others, 0)
            spread = surprise.sum(side) / (~others).sum(side)
            total = total + torch.lerp(surprise.diagonal(), spread, smoothing).sum()
        return Loss(total, 2 * len(places), logits=logits)

    return coupled(among, batch, texts, images)


def sigmoid_contrast(texts: Tensor, images: Tensor, bias: Tensor, batch: Batch) -> Loss:
    """Each text and image is a binary question of its own (Zhai et al., 2023). The count is of true pairs."""

    def among(places: np.ndarray, texts: Tensor, images: Tensor, biases: Tensor) -> Loss:
        signs = 2 * torch.eye(len(places), device=texts.device) - 1
        logits, others = texts @ images.T + biases, on_device_of(texts, other_true_pairs(batch, places))
        return Loss(-F.logsigmoid(signs * logits).masked_fill(others, 0).sum(), len(places), logits=logits)

    return coupled(among, batch, texts, images, bias.expand(len(texts), 1))


def queued_contrast(
    queries: Sequence[Tensor], keys: Sequence[Tensor], queues: Sequence[Queue], batch: Batch
) -> Loss:
    """Each of `queries`, [part, width], must find its own row of `keys` once those have joined their queue.

    Other keys from the same image or the same text are left out, not counted as negatives.
    """
    sides = len(queues)

    def among(places: np.ndarray, *vectors: Tensor) -> Loss:
        ids = on_device_of(vectors[0], _ids(batch, places))
        own, total = torch.arange(len(places), device=ids.device), vectors[0].new_zeros(())
        for queue, asking, newest in zip(queues, vectors[:sides], vectors[sides:], strict=True):
            candidates, their_ids, filled = queue.with_newest(
                newest, ids, len(places) == len(batch.image_ids)
            )
            unfit = ((ids[:, None] == their_ids).any(2) | ~filled).fill_diagonal_(False)
            logits = (asking @ candidates.T).masked_fill(unfit, -torch.inf)
            total = total + F.cross_entropy(logits, own, reduction="sum")
        return Loss(total, sides * len(places), logits=vectors[0] @ vectors[sides].T)

    return coupled(among, batch, *queries, *keys)


def _ids(batch: Batch, places: np.ndarray) -> np.ndarray:
    """[places, 2]: numbers for the image and the text that mean the same in every step."""
    texts = batch.text.layout.split(batch.tokens)
    digests = b"".join(blake2b(texts[place].tobytes(), digest_size=8).digest() for place in places)
    return np.stack([batch.image_ids[places].astype(np.int64), np.frombuffer(digests, np.int64)], 1)
