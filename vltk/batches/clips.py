"""Stretches of videos as a visual source of their own, in which a sample is a clip."""

from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np
import torch

from vltk.batches.streams import Layout
from vltk.batches.videos import VideoSource
from vltk.batches.visuals import CPU, Visual
from vltk.store.samples import Samples


@dataclass(frozen=True)
class Clips:
    source: VideoSource
    videos: np.ndarray  # the numbers of stored samples
    owners: np.ndarray  # [clips], as places in `videos`
    spans: np.ndarray  # [clips, 2] seconds

    @classmethod
    def along(cls, source: VideoSource, videos: np.ndarray, seconds: float = inf, overlap: float = 0) -> Self:
        """Clips that cover each video, as long as `seconds` and the source allow. The last ends with it."""
        parts = []
        for spans in map(source.frame_spans, videos):
            wanted = max(seconds / float(spans[0, 1] - spans[0, 0]), 1)
            size = round(min(wanted, source.framing.max_frames, len(spans)))
            last = len(spans) - size
            firsts = np.append(np.arange(0, last, size - int(size * overlap)), last)
            parts.append(np.stack([spans[firsts, 0], spans[firsts + size - 1, 1]], 1))
        return cls(source, videos, Layout(list(map(len, parts))).owners, np.concatenate(parts))

    @classmethod
    def around_frames(cls, source: VideoSource, video: int, reach: int) -> Self:
        """A clip for each frame, with `reach` frames on either side if the source allows."""
        reach = int(min(reach, (source.framing.max_frames - 1) / 2))
        spans = source.frame_spans(video)
        places = np.arange(len(spans))
        bounds = spans[:, 0].take(places - reach, mode="clip"), spans[:, 1].take(places + reach, mode="clip")
        return cls(source, np.array([video]), np.zeros_like(places), np.stack(bounds, 1))

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def samples(self) -> Samples:
        return self.source.samples

    def load(self, numbers: np.ndarray, device: torch.device = CPU, lots: np.ndarray | None = None) -> Visual:
        return self.source.read(self.videos[self.owners[numbers]], list(self.spans[numbers, None]), device)
