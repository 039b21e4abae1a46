"""Losses as sums and counts, so that parts of a batch add up to exactly the whole."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import on_device_of
from vltk.objectives.pairs import belongs


@dataclass(frozen=True)
class Coupling:
    """How a loss that ties samples to one another is computed over the global batch."""

    vectors: tuple[Tensor, ...]  # each [part, width]
    loss: Callable[..., "Loss"]  # of those of the whole batch; it may use no weights


@dataclass(frozen=True)
class Loss:
    total: Tensor
    count: float
    correct: Tensor | float = 0  # how many of the targets had the highest logit
    guessed: float = 0  # how many would have, by chance; 0 where accuracy means nothing
    coupling: Coupling | None = None  # if so, the other fields hold only when the part is the whole
    logits: Tensor | None = None  # [targets, classes], for a teacher or an adversary to compare
    weight: float = 1  # that `total` already has, and that a teacher's term needs too

    def weighted(self, weight: float) -> "Loss":
        return replace(self, total=weight * self.total, weight=weight * self.weight)

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(
            self.total + other.total,
            self.count + other.count,
            self.correct + other.correct,
            self.guessed + other.guessed,
        )

    @property
    def mean(self) -> Tensor:
        return self.total / (self.count or 1)


# FSDP collects gradients only if it finds tensors in the output, and older torch does not look into these.
for _container in (Coupling, Loss):
    torch.export.register_dataclass(_container)


def classification(logits: Tensor, targets: Tensor | np.ndarray, smoothing: float = 0) -> Loss:
    if isinstance(targets, np.ndarray):
        targets = on_device_of(logits, targets.astype(np.int64))
    total = F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=smoothing)
    # Only held-out runs report accuracy, and a search through the vocabulary is not free.
    correct = 0 if torch.is_grad_enabled() else (logits.argmax(1) == targets).sum()
    return Loss(total, len(targets), correct, len(targets) / logits.shape[1], logits=logits)


def region_labels(logits: Tensor, detector_scores: Tensor, count: float, by_confidence: bool) -> Loss:
    """Cross-entropy to the detector's best class, perhaps weighted by its confidence in it."""
    confidence, labels = detector_scores.float().max(1)
    each = F.cross_entropy(logits.float(), labels, reduction="none")
    return Loss(each @ confidence if by_confidence else each.sum(), count, logits=logits)


def distribution(logits: Tensor, detector_scores: Tensor, count: float) -> Loss:
    """The divergence from the detector's scores, which are scaled to add up to 1."""
    targets = F.normalize(detector_scores.float(), p=1)
    return Loss(F.kl_div(logits.float().log_softmax(1), targets, reduction="sum"), count, logits=logits)


def regression(predicted: Tensor, features: Tensor, count: float, kind: str = "smooth") -> Loss:
    if kind == "kl":
        return distribution(predicted, features.float().softmax(1), count)
    distance = F.smooth_l1_loss if kind == "smooth" else F.mse_loss
    return Loss(distance(predicted.float(), features.float(), reduction="sum") / features.shape[1], count)


def contrast(texts: Tensor, images: Tensor, batch: Batch) -> Loss:
    """Cross-entropy both ways over the products of the batch's text and image vectors.

    Other pairs that the batch holds to be true are left out, not counted as negatives.
    """

    def among(places: np.ndarray, texts: Tensor, images: Tensor) -> Loss:
        others = on_device_of(texts, other_true_pairs(batch, places))
        logits = (texts @ images.T).masked_fill(others, -torch.inf)
        diagonal = torch.arange(len(logits), device=logits.device)
        total = sum(F.cross_entropy(side, diagonal, reduction="sum") for side in (logits, logits.T))
        return Loss(torch.as_tensor(total), 2 * len(logits), logits=logits)

    return coupled(among, batch, texts, images)


def coupled(among: Callable[..., Loss], batch: Batch, *vectors: Tensor) -> Loss:
    """`among` is the loss of the samples at some places, given their vectors.

    Its `logits`, if it has any, are [texts, images]. They mean nothing for a part, and so are left out.
    """
    whole = Coupling(vectors, partial(among, np.arange(len(batch.image_ids))))
    return replace(among(batch.places, *vectors), coupling=whole, logits=None)


def other_true_pairs(batch: Batch, places: np.ndarray) -> np.ndarray:
    """[texts, images]."""
    return belongs(batch, places)[:, places].T & ~np.eye(len(places), dtype=bool)
