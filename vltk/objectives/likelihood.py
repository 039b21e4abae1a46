"""How likely a writer finds a text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vltk.batches.streams import Layout, Stream
from vltk.nn.decoding.writers import Writer, following
from vltk.objectives.losses import Loss, classification

LOGITS_AT_ONCE = 4_000_000


def next_tokens(writer: Writer, context: Stream, text: Stream, smoothing: float = 0) -> Loss:
    """Cross-entropy on each token but a text's first."""
    return classification(writer.logits(writer.states(context, text)), following(text), smoothing)


def log_likelihoods(writer: Writer, states: Tensor, text: Stream) -> Tensor:
    """Each text's mean log-probability a token. A sum would always favour the shorter of two texts."""
    rows = max(LOGITS_AT_ONCE // writer.tokenizer.size, 1)
    each = [
        F.cross_entropy(writer.logits(some).float(), targets, reduction="none")
        for some, targets in zip(states.split(rows), following(text).split(rows), strict=True)
    ]
    return -Stream(torch.cat(each)[:, None], Layout(text.layout.lengths - 1)).mean()[:, 0]
