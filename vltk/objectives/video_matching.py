"""Losses that match texts with videos or with moments, and masked frames with what they showed."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of, padded
from vltk.objectives.losses import Loss, classification, coupled, other_true_pairs


def frame_contrast(predicted: Tensor, frames: Stream, targets: np.ndarray, others: Tensor) -> Loss:
    """Each prediction must find its row of `frames`, among its own video's and the `others`."""
    owners = frames.layout.owners
    logits = predicted @ torch.cat([frames.values, others]).detach().to(predicted.dtype).T
    is_foreign = np.pad(owners[targets, None] != owners, [(0, 0), (0, len(others))])
    logits = (logits * predicted.shape[1] ** -0.5).masked_fill(on_device_of(logits, is_foreign), -torch.inf)
    return replace(classification(logits, targets), guessed=float((1 / (~is_foreign).sum(1)).sum()))


def best_frames(queries: Tensor, frames: Tensor) -> Tensor:
    """[queries, videos]: the highest cosine with any of [videos, frames, width]."""
    return (F.normalize(frames.float(), dim=2) @ F.normalize(queries).T).amax(1).T


def global_matching(queries: Tensor, frames: Stream, batch: Batch, margin: float, most_frames: int) -> Loss:
    """A true pair's best frame must beat that of each wrong video, and of each wrong text, by the margin."""

    def among(places: np.ndarray, queries: Tensor, videos: Tensor) -> Loss:
        scores = best_frames(queries, videos.unflatten(1, (most_frames, -1)))
        is_wrong = ~(other_true_pairs(batch, places) | np.eye(len(places), dtype=bool))
        true = scores.diagonal()
        hinges = F.relu(margin + scores - true[:, None]) + F.relu(margin + scores - true)
        return Loss((hinges * on_device_of(hinges, is_wrong)).sum(), 2 * int(is_wrong.sum()))

    return coupled(among, batch, queries, padded(frames, most_frames).flatten(1).float())


def local_matching(logits: Tensor, frames: Layout, is_during: np.ndarray) -> Loss:
    """Cross-entropy on the first and last of the frames that are `is_during`, in the videos that have any."""
    firsts = np.minimum.reduceat(np.where(is_during, frames.positions, logits.shape[2]), frames.firsts)
    lasts = np.maximum.reduceat(np.where(is_during, frames.positions, -1), frames.firsts)
    asked = np.flatnonzero(lasts >= 0)
    ends = np.stack([firsts, lasts], 1)[asked].ravel()
    loss = classification(logits[on_device_of(logits, asked)].flatten(0, 1), ends)
    return replace(loss, guessed=float((2 / frames.lengths[asked]).sum()))


def mil_nce(bags: Stream, size: int, videos: Tensor, batch: Batch) -> Loss:
    """Any text of a video's bag may be the one that fits it (Miech et al., 2020).

    A bag holds up to `size` text vectors, the example's own first. The negatives are the other bags' texts
    with this video, and the other videos with its own text.
    """

    def among(places: np.ndarray, flat: Tensor, videos: Tensor) -> Loss:
        slots = flat.unflatten(1, (size, -1))
        texts, is_filled = slots[..., :-1], slots[..., -1] > 0
        others = on_device_of(flat, other_true_pairs(batch, places))  # [bags, videos]
        own = torch.eye(len(places), dtype=torch.bool, device=flat.device)
        scores = texts @ videos.T  # [bags, size, videos]
        by_bag = scores.masked_fill(~is_filled[..., None], -torch.inf).logsumexp(1)
        wrong_videos = scores[:, 0].masked_fill(others | own, -torch.inf)
        logits = by_bag.masked_fill(others, -torch.inf)
        candidates = torch.cat([logits.T, wrong_videos], 1)
        return Loss((candidates.logsumexp(1) - by_bag.diagonal()).sum(), len(places), logits=logits)

    is_filled = on_device_of(videos, np.arange(size) < bags.layout.lengths[:, None])
    return coupled(among, batch, torch.cat([padded(bags, size), is_filled[..., None]], 2).flatten(1), videos)
