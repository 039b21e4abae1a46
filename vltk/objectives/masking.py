"""Hiding words and regions for the model to recover."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vltk.batches.draws import Draws
from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream, on_device_of, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual

# Of the chosen tokens or regions, these shares are blanked and replaced at random. The rest stay.
BLANKED, REPLACED = 0.8, 0.1


@dataclass(frozen=True)
class Masked:
    stream: Stream  # what the model sees
    chosen: np.ndarray  # [tokens], bool: what it must predict
    original: Tensor

    @classmethod
    def nowhere(cls, stream: Stream) -> "Masked":
        return cls(stream, np.zeros(len(stream.values), bool), stream.values)

    def targets(self, sequences: np.ndarray, counted: np.ndarray | None = None) -> tuple[np.ndarray, Tensor]:
        """The chosen rows of `stream.select(sequences)`, in its `counted` sequences, and their originals."""
        layout, rows = self.stream.layout.select(sequences)
        found = np.flatnonzero(self.chosen[rows] & (True if counted is None else counted[layout.owners]))
        return found, take(self.original, rows[found])


def choose_words(
    batch: Batch,
    tokenizer: Tokenizer,
    rate: float,
    whole_words: bool = False,
    longest_span: int = 1,
    at_least_one: bool = False,
) -> np.ndarray:
    """About `rate` of the pieces, or of the words with all their pieces. Never [CLS] or [SEP].

    They are chosen in runs whose length is uniform from 1 to `longest_span`.
    """
    layout = batch.text.layout
    begins = ~tokenizer.continues(batch.tokens) if whole_words else np.ones(len(batch.tokens), bool)
    begins[layout.firsts] = True
    units, starts = begins.cumsum() - 1, np.flatnonzero(begins)  # each token's unit; each unit's first token
    owners, where = layout.owners[starts], (layout.owners[starts], layout.positions[starts])
    lots = batch.draws.uniform("word", *where)
    lots[np.isin(starts, [layout.firsts, layout.lasts])] = np.inf
    anchors = _below(lots, 2 * rate / (longest_span + 1), owners, at_least_one)
    chosen, lengths = anchors.copy(), 1 + batch.draws.below(longest_span, "span", *where)
    for shift in range(1, longest_span):
        chosen[shift:] |= (anchors & (lengths > shift))[:-shift] & (owners[shift:] == owners[:-shift])
    chosen = chosen[units]
    chosen[layout.firsts] = chosen[layout.lasts] = False
    return chosen


def _below(lots: np.ndarray, rate: float, owners: np.ndarray, at_least_one: bool) -> np.ndarray:
    """With `at_least_one`, also the lowest of each owner's lots, unless it is infinite."""
    if not at_least_one:
        return lots < rate
    lowest = np.minimum.reduceat(lots, np.flatnonzero(np.diff(owners, prepend=-1)))
    return (lots < rate) | ((lots == lowest[owners]) & np.isfinite(lots))


def mask_words(batch: Batch, tokenizer: Tokenizer, chosen: np.ndarray) -> Masked:
    layout = batch.text.layout
    return mask_tokens(batch.text, batch.draws, (layout.owners, layout.positions), tokenizer, chosen)


def mask_tokens(
    text: Stream, draws: Draws, where: tuple[np.ndarray, ...], tokenizer: Tokenizer, chosen: np.ndarray
) -> Masked:
    """`where` are the coordinates of each token's draws."""
    fate = draws.uniform("word fate", *where)
    stand_ins = np.where(fate < BLANKED, tokenizer.mask_id, draws.below(tokenizer.size, "word id", *where))
    changed = on_device_of(text.values, chosen & (fate < BLANKED + REPLACED))
    tokens = torch.where(changed, on_device_of(text.values, stand_ins), text.values)
    return Masked(text.with_values(tokens), chosen, text.values)


def region_lots(batch: Batch, layout: Layout, purpose: str) -> np.ndarray:
    return batch.draws.uniform(purpose, batch.places[layout.owners], layout.positions)


def ranks_within(layout: Layout, lots: np.ndarray) -> np.ndarray:
    """Each token's rank in its sequence, from 0 for the lowest lot."""
    ranks = np.empty(len(lots), np.int64)
    ranks[np.lexsort((lots, layout.owners))] = layout.positions
    return ranks


def choose_regions(batch: Batch, layout: Layout, rate: float, at_least_one: bool = False) -> np.ndarray:
    return _below(region_lots(batch, layout, "region"), rate, layout.owners, at_least_one)


def with_overlapping(chosen: np.ndarray, boxes: Stream, least_iou: float) -> np.ndarray:
    """`chosen`, and the regions that show so much of a chosen one that they would give it away."""
    corners, anchors = boxes.values.float().cpu().numpy(), np.flatnonzero(chosen)
    beside, rows = boxes.layout.select(boxes.layout.owners[anchors])
    one, other = corners[anchors[beside.owners]], corners[rows]
    shared = (np.minimum(one, other)[:, 2:] - np.maximum(one, other)[:, :2]).clip(0).prod(1)
    union = (one[:, 2:] - one[:, :2]).prod(1) + (other[:, 2:] - other[:, :2]).prod(1) - shared
    grown = chosen.copy()
    grown[rows[(shared >= least_iou * union) & (shared > 0)]] = True
    return grown


def mask_regions(
    batch: Batch,
    features: Stream,
    spare: Tensor,
    chosen: np.ndarray,
    blanked: float = BLANKED,
    replaced: float = REPLACED,
) -> Masked:
    """Blank chosen regions with zeros, and mark them `masked`, or replace them with a `spare` feature.

    All are marked `chosen`, so that a system that reads their classes can leave those out.
    """
    fate = region_lots(batch, features.layout, "region fate")
    changed = np.flatnonzero(chosen & (fate < blanked + replaced))
    rows = (len(spare) * region_lots(batch, features.layout, "spare region")).astype(np.int64)
    is_blank = chosen & (fate < blanked)
    stand_ins = take(spare, rows[changed]).masked_fill(on_device_of(spare, is_blank[changed, None]), 0)
    seen = features.values.index_copy(0, on_device_of(spare, changed), stand_ins)
    stream = features.with_values(seen).with_marks(masked=is_blank, chosen=chosen)
    return Masked(stream, chosen, features.values)


def sample_regions(batch: Batch, visual: Visual, most: int | np.ndarray) -> Visual:
    """At most `most` regions of each image, or its own number, drawn at random and kept in their order."""
    whole = next(iter(visual.values())).layout
    counts = np.minimum(whole.lengths, most)
    rows = np.flatnonzero(ranks_within(whole, region_lots(batch, whole, "sample")) < counts[whole.owners])
    layout = Layout(counts, marks={k: one[rows] for k, one in whole.marks.items()})
    alike = (name for name, stream in visual.items() if np.array_equal(stream.layout.lengths, whole.lengths))
    return visual | {name: Stream(take(visual[name].values, rows), layout) for name in alike}
