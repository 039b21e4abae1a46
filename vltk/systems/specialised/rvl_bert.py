"""RVL-BERT (Chiou et al., 2021): VL-BERT, whose words see what they name and not the whole image.

It pretrains as VL-BERT does. The two modules below are trained with the head of `relationships`.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Stream, on_device_of, take
from vltk.nn.layers import LayerNorm, Linear
from vltk.objectives.losses import Loss
from vltk.systems.one_stream import vl_bert


class MaskAttention(nn.Module):
    """A term weighs its image's regions, and is taught to weigh each by how much of it lies in its box."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.term, self.region = (nn.Sequential(Linear(width, width), LayerNorm(width)) for _ in range(2))

    def forward(
        self, terms: Tensor, term_boxes: np.ndarray, owners: np.ndarray, regions: Stream, boxes: np.ndarray
    ) -> tuple[Tensor, Loss]:
        """Each term's picture. `owners` are their images among `regions`, whose boxes are `boxes`."""
        seen, rows = regions.layout.select(owners)
        keys, queries = take(self.region(regions.values), rows), take(self.term(terms), seen.owners)
        weights = (torch.linalg.vecdot(keys.float(), queries.float()) * keys.shape[1] ** -0.5).sigmoid()
        masks = on_device_of(weights, _share_inside(boxes[rows], term_boxes[seen.owners]))
        weighted = Stream(weights[:, None] * take(regions.values, rows), seen).mean()
        pictures = weighted / Stream(weights[:, None], seen).mean().clamp(min=1e-6)
        return pictures, Loss(F.mse_loss(weights, masks, reduction="sum"), len(rows))


def _share_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = (np.minimum(boxes, others)[:, 2:] - np.maximum(boxes, others)[:, :2]).clip(0).prod(1)
    return shared / (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(1e-12)


class SpatialModule(nn.Module):
    """A vector for two boxes, and nothing else of the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.subject, self.object = Linear(4, width), Linear(4, width)
        self.hidden, self.output = Linear(width, width), Linear(width, width)

    def forward(self, subjects: Tensor, objects: Tensor) -> Tensor:
        return self.output(self.hidden(self.subject(subjects, "relu") + self.object(objects, "relu"), "relu"))


class RvlBert(vl_bert.VlBert):
    def last_states(self, texts: Stream, images: Stream, pictures: Tensor) -> Tensor:
        """The final state of each encoded text's last token, where every word has its own of `pictures`."""
        joined = self.embed_showing(texts, images, self.word_picture_norm(pictures))
        return self.stack(joined, joined.layout.lasts)


PRESETS = vl_bert.PRESETS
SYSTEM = RvlBert
