"""Frames to vectors, and a text's place among them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltk.batches.streams import Stream, is_padding, on_device_of, padded, take
from vltk.nn.layers import Dropout, Linear, Shape
from vltk.nn.perturbation import perturbed

KERNEL = 5  # frames, of the convolutions that find a span's ends


class FrameEmbedder(nn.Module):
    """A frame's projection plus its position, normalised. A learned vector stands for a `masked` frame.

    With `changes`, each frame's difference from the one before is projected too. It gives the features of
    still pictures the sense of motion that those of a video network have.
    """

    def __init__(self, shape: Shape, feature_width: int, positions: int, changes: bool) -> None:
        super().__init__()
        self.scale = feature_width**-0.5  # so that at first a frame does not drown its position
        self.features = Linear(feature_width, shape.width)
        self.changes = Linear(feature_width, shape.width, bias=False) if changes else None
        self.mask, self.positions = nn.Embedding(1, shape.width), nn.Embedding(positions, shape.width)
        self.norm, self.dropout = shape.layer_norm(), Dropout(shape.dropout)

    def forward(self, features: Stream) -> Stream:
        return self.place(self.project(features))

    def project(self, features: Stream) -> Stream:
        layout = features.layout
        values = perturbed("images", features.values, layout) * self.scale
        vectors, is_masked = self.features(values), layout.marks.get("masked", np.zeros(len(values), bool))
        if self.changes:
            rows = np.arange(len(values))
            is_known = (layout.positions > 0) & ~is_masked & ~is_masked[rows - 1]
            vectors = vectors + self.changes(values - take(values, rows - is_known))
        return features.with_values(vectors + on_device_of(vectors, is_masked[:, None]) * self.mask.weight)

    def place(self, frames: Stream) -> Stream:
        positions = frames.layout.positions.clip(max=self.positions.num_embeddings - 1)
        vectors = frames.values + self.positions(on_device_of(frames.values, positions))
        return frames.with_values(self.dropout(self.norm(vectors)))


class MomentHead(nn.Module):
    """HERO's: a query is an attention-weighted mean of its words, and is compared with every frame."""

    def __init__(self, text_width: int, frame_width: int, finds_spans: bool) -> None:
        super().__init__()
        self.attention, self.query = Linear(text_width, 1, bias=False), Linear(text_width, frame_width)
        if finds_spans:
            self.probe, self.ends = Linear(frame_width, frame_width), Linear(KERNEL, 2, bias=False)

    def queries(self, words: Stream) -> Tensor:
        """[texts, frame width], in fp32."""
        scores = padded(words.with_values(self.attention(words.values))).float()
        weights = scores.masked_fill(is_padding(words.layout, scores)[..., None], -torch.inf).softmax(1)
        return self.query((weights * padded(words)).sum(1)).float()

    def span_logits(self, queries: Tensor, frames: Stream) -> Tensor:
        """[videos, start or end, longest]."""
        probes = take(self.probe(queries), frames.layout.owners).float()
        scores = torch.linalg.vecdot(probes, frames.values.float()) * probes.shape[1] ** -0.5
        beyond = is_padding(frames.layout, scores)
        curves = padded(frames.with_values(scores)).masked_fill(beyond, 0)
        windows = F.pad(curves, (KERNEL // 2, KERNEL // 2)).unfold(1, KERNEL, 1)
        return (windows @ self.ends.weight.float().T).mT.masked_fill(beyond[:, None], -torch.inf)
