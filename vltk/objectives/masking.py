"""Hiding words and regions for the model to recover."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vltk.batches.loader import Batch
from vltk.batches.streams import Stream, on_device_of, take
from vltk.batches.tokenizer import Tokenizer

# Of the chosen tokens or regions, these shares are blanked and replaced at random. The rest stay.
BLANKED, REPLACED = 0.8, 0.1


@dataclass(frozen=True)
class Masked:
    stream: Stream  # what the model sees
    chosen: np.ndarray  # [tokens], bool: what it must predict
    original: Tensor

    def targets(self, sequences: np.ndarray, counted: np.ndarray | None = None) -> tuple[np.ndarray, Tensor]:
        """The chosen rows of `stream.select(sequences)`, in its `counted` sequences, and their originals."""
        layout, rows = self.stream.layout.select(sequences)
        found = np.flatnonzero(self.chosen[rows] & (True if counted is None else counted[layout.owners]))
        return found, take(self.original, rows[found])


def choose_words(batch: Batch, tokenizer: Tokenizer, rate: float, whole_words: bool = False) -> np.ndarray:
    """Each piece, or each word with all its pieces, with probability `rate`. Never [CLS] or [SEP]."""
    layout = batch.text.layout
    deciding = np.arange(len(layout.positions))
    if whole_words:
        continues = tokenizer.continues(batch.tokens)
        deciding = np.maximum.accumulate(np.where(continues, 0, deciding))
    chosen = batch.draws.uniform("word", layout.owners, layout.positions[deciding]) < rate
    chosen[layout.firsts] = chosen[layout.lasts] = False
    return chosen


def mask_words(batch: Batch, tokenizer: Tokenizer, chosen: np.ndarray) -> Masked:
    text, where = batch.text, (batch.text.layout.owners, batch.text.layout.positions)
    fate = batch.draws.uniform("word fate", *where)
    stand_ins = np.where(
        fate < BLANKED, tokenizer.mask_id, batch.draws.below(tokenizer.size, "word id", *where)
    )
    changed = on_device_of(text.values, chosen & (fate < BLANKED + REPLACED))
    tokens = torch.where(changed, on_device_of(text.values, stand_ins), text.values)
    return Masked(text.with_values(tokens), chosen, text.values)


def mask_regions(batch: Batch, features: Stream, spare: Tensor, rate: float) -> Masked:
    """Blank chosen regions with zeros, or replace them with one of the `spare` features."""
    where = (batch.places[features.layout.owners], features.layout.positions)
    chosen = batch.draws.uniform("region", *where) < rate
    fate = batch.draws.uniform("region fate", *where)
    changed = np.flatnonzero(chosen & (fate < BLANKED + REPLACED))
    # Row 0 is the blank.
    rows = np.where(fate < BLANKED, 0, 1 + batch.draws.below(len(spare), "spare region", *where))[changed]
    stand_ins = take(torch.cat([torch.zeros_like(spare[:1]), spare]), rows)
    seen = features.values.index_copy(0, on_device_of(spare, changed), stand_ins)
    return Masked(features.with_values(seen), chosen, features.values)
