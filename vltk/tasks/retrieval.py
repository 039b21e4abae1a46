"""Retrieval between texts and images or videos, zero-shot or fine-tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.examples import Examples
from vltk.batches.streams import Stream, on_device_of
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import VisualSource
from vltk.errors import UsageError, unknown
from vltk.metrics.measures import Scored
from vltk.metrics.recalls import score_rankings
from vltk.nn.layers import Linear
from vltk.objectives.decisions import decision
from vltk.objectives.losses import Loss, contrast
from vltk.systems.system import System
from vltk.tasks import task
from vltk.tasks.galleries import Galleries, Shortlist
from vltk.tasks.negatives import as_pairs, wrong_texts
from vltk.tasks.ranker import Ranker, finite, in_shares
from vltk.tasks.task import Row, Task, TaskBatch, TaskLoader

MARGIN = 0.2
WHOLE_TEST = {"split": "test", "gallery": 0}
# COCO's "1K" is a gallery of 1000: five folds, in the dataset's order.
OFFICIAL = {
    "coco-karpathy": WHOLE_TEST | {"shuffled": False},
    "flickr30k": WHOLE_TEST,
    "flickr8k": WHOLE_TEST,
    "msrvtt": WHOLE_TEST,
    "msrvtt-1ka": WHOLE_TEST,
    "youcook2": {"split": "val", "gallery": 0},
}


def _softmax(scores: Tensor, is_wrong: Tensor) -> Loss:
    """ViLBERT's and ViLT's. In each of these, column 0 of [images, captions] is the right caption."""
    logits = torch.cat([scores[:, :1], scores[:, 1:].masked_fill(~is_wrong, -torch.inf)], 1)
    return Loss(-logits.log_softmax(1)[:, 0].sum(), len(scores), logits=logits)


def _binary(scores: Tensor, is_wrong: Tensor) -> Loss:
    """Oscar's. Unlike the others it makes scores comparable between images, which a text's query needs."""
    wrong = (F.softplus(scores[:, 1:]) * is_wrong).sum(1) / is_wrong.sum(1).clamp(min=1)
    return Loss((F.softplus(-scores[:, 0]) + wrong).sum(), 2 * len(scores))


def _hinge(scores: Tensor, is_wrong: Tensor) -> Loss:
    """UNITER's."""
    chances = scores.sigmoid()
    return Loss(((MARGIN + chances[:, 1:] - chances[:, :1]).relu() * is_wrong).sum(), is_wrong.numel())


LOSSES = {"softmax": _softmax, "binary": _binary, "hinge": _hinge}


@dataclass(frozen=True)
class Settings(task.Settings):
    max_tokens: int = 0  # 0 is as in pretraining
    loss: str = "softmax+binary"  # of a fusion model
    negatives: int = 3  # wrong captions for each image
    candidates: int = 8  # drawn from the batch; the model's best scores among them are the negatives
    gallery: int = 100  # 0 is all the images
    shuffled: bool = True  # whether images are dealt into galleries at random, or in order
    shortlist: int = 0  # if not 0, only so many of a query's best by contrastive vectors are scored

    when_scoring: ClassVar[tuple[str, ...]] = ("max_tokens", "gallery", "shuffled", "shortlist")

    def __post_init__(self) -> None:
        for name in {*self.loss.split("+")} - LOSSES.keys():
            raise unknown("retrieval loss", name, LOSSES)
        if self.negatives < 1:
            raise UsageError(f"negatives must be at least 1, not {self.negatives}.")
        if self.gallery == 1:
            raise UsageError("gallery must be at least 2, or else 0 for all the images.")


class Retrieval(Task):
    table, inputs, targets = "captions", ("caption",), ()
    defaults = Settings()
    has_zero_shot = True
    validated = 1000
    official = OFFICIAL
    settings: Settings

    def __init__(self, system: System, settings: Settings, labels: Any = (), zero_shot: bool = False) -> None:
        super().__init__(system, settings, labels, zero_shot)
        # A system that has learned to match goes on from that, with its own head.
        self.head = None if system.ranks_by else Linear(system.pooled_width, 1)
        self.shortlister: Ranker | None = None  # another model, whose vectors choose the shortlist
        self._protocol: dict[str, Any] = {}
        self._is_of_videos = False  # whose papers also give the median rank

    @classmethod
    def obstacle(cls, system: System, zero_shot: bool) -> str | None:
        return None if system.ranks_by or (system.fuses and not zero_shot) else "it has no score for a pair"

    @property
    def max_tokens(self) -> int:
        return super().max_tokens or self.system.preset.max_tokens

    def forward(self, batch: TaskBatch) -> dict[str, Loss]:
        system, pairs = self.system, as_pairs(batch, self.tokens([row["caption"] for row in batch.all_rows]))
        if not system.fuses:
            return system(pairs)
        images = system.encode_images(batch.visual)
        wrong, is_wrong = wrong_texts(pairs, max(self.settings.candidates, self.settings.negatives))
        # A caption is encoded once, however many images it meets.
        needed, numbers = np.unique(np.column_stack([batch.places, wrong]), return_inverse=True)
        texts, numbers = system.encode_text(pairs.text.select(needed)), numbers.reshape(len(batch), -1)
        if wrong.shape[1] > self.settings.negatives:
            hardest = self._hardest(texts, images, numbers[:, 1:], is_wrong)
            numbers = np.column_stack([numbers[:, 0], np.take_along_axis(numbers[:, 1:], hardest, 1)])
            is_wrong = np.take_along_axis(is_wrong, hardest, 1)
        scores = self._each_with_its(texts, images, numbers)
        losses = {
            name: LOSSES[name](scores, on_device_of(scores, is_wrong))
            for name in self.settings.loss.split("+")
        }
        if system.has_vectors:  # which must stay good enough to choose a shortlist
            own = system.text_vectors(texts.select(numbers[:, 0]))
            losses["contrastive"] = contrast(own, system.image_vectors(images), pairs)
        return losses

    def pair_scores(self, texts: Stream, images: Stream) -> Tensor:
        if not self.head:
            return self.system.pair_scores(texts, images)
        # In fp32, where a ranking is not full of ties.
        return (
            self.system.fuse(texts, images).pooled.float() @ self.head.weight[0].float()
            + self.head.bias.float()
        )

    def ranker(self, source: VisualSource | None) -> Ranker:
        return Ranker(self.system, source, self.tokens, self.pair_scores if self.head else None)

    def predict(self, batch: TaskBatch) -> list[Row]:
        """Each caption's score with its own image."""
        texts = self.system.encode_text(self.tokens(batch["caption"]))
        scores = finite(self.pair_scores(texts, self.encode_images(batch)))
        return [{"prediction": score} for score in scores.tolist()]

    def predict_all(self, loader: TaskLoader, on_progress: Callable[[int], None]) -> pa.Table:
        """A row for each query, in both directions."""
        settings, ranker = self.settings, self.ranker(loader.source)
        galleries = Galleries(loader.examples, "caption", settings.gallery, settings.shuffled)
        advance = in_shares(on_progress, len(loader.examples), galleries.pairs(settings.shortlist))
        self._is_of_videos = isinstance(loader.source, VideoSource) and loader.source.has_videos
        predictions, self._protocol = galleries.rank(ranker, advance, self.shortlist(ranker))
        return predictions

    def work(self, examples: Examples) -> int:
        if not self.system.fuses:
            return len(examples)
        return Galleries(examples, "caption", self.settings.gallery).pairs(self.settings.shortlist)

    def score(self, rows: pa.Table, predictions: pa.Table, intervals: bool = True) -> Scored:
        return score_rankings(rows, predictions, intervals, medians=self._is_of_videos)

    def shortlist(self, own: Ranker) -> Shortlist | None:
        if not self.settings.shortlist:
            return None
        chooser = self.shortlister or own
        if not chooser.system.has_vectors:
            raise UsageError(
                "A shortlist is chosen by contrastive vectors, which this model lacks: "
                "name a dual encoder with --shortlist-model."
            )
        return Shortlist(self.settings.shortlist, chooser)

    @property
    def protocol(self) -> dict[str, Any]:
        return self._protocol | ({"shortlist": self.settings.shortlist} if self.settings.shortlist else {})

    @decision
    @torch.no_grad()
    def _hardest(
        self, texts: Stream, images: Stream, numbers: np.ndarray, is_wrong: np.ndarray
    ) -> np.ndarray:
        if self.system.has_vectors:
            products = self.system.image_vectors(images) @ self.system.text_vectors(texts).T
            scores = products.gather(1, on_device_of(products, numbers))
        else:
            scores = self._each_with_its(texts, images, numbers)
        hardness = np.where(is_wrong, scores.cpu().numpy(), -np.inf)
        return (-hardness).argsort(1, kind="stable")[:, : self.settings.negatives]

    def _each_with_its(self, texts: Stream, images: Stream, numbers: np.ndarray) -> Tensor:
        """The score of each image with the texts in its row of `numbers`."""
        owners = np.repeat(np.arange(len(numbers)), numbers.shape[1])
        return self.pair_scores(texts.select(numbers.ravel()), images.select(owners)).view(numbers.shape)


TASK = Retrieval
