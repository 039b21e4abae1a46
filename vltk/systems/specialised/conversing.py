"""Systems that read a dialogue turn by turn, and go on with their masked losses while they learn it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import ClassVar

import numpy as np
import torch

from vltk.batches.loader import Batch
from vltk.batches.streams import Layout, Stream
from vltk.objectives.losses import Loss
from vltk.systems.fusion import Fusion

CAPTION, QUESTION, ANSWER, ASKED, OPTION = range(5)  # the last two are of the round in hand
FIRST_ROUND = slice(1, 3)

Exchange = Sequence[str]  # a caption, and then a question and an answer for each round


class Conversing(Fusion):
    # For each kind of turn, the segment of its words, and that of the end token which closes it, if one does.
    turn_segments: ClassVar[Mapping[int, tuple[int, int | None]]]

    def transcribe(self, exchanges: Sequence[Exchange], most: int) -> Stream:
        """On the host, with the marks `segment`, `turn` and `is_cut`."""
        strings = list(dict.fromkeys(chain.from_iterable(exchanges)))
        encoded, end = self.tokenizer.encode(strings, most), self.tokenizer.end_id
        framed = np.split(encoded.values.numpy(), encoded.layout.offsets[1:-1])
        words = {string: own[1:-1].tolist() for string, own in zip(strings, framed, strict=True)}
        tokens, runs, lengths = [], [], []
        for exchange in exchanges:
            said = _fitted(whole := [words[string] for string in exchange], most)
            turns = [CAPTION, *[QUESTION, ANSWER] * (len(said) // 2 - 1), ASKED, OPTION]
            is_cut = said != whole
            parts = [([self.tokenizer.start_id], 0, CAPTION)]
            for turn, own in zip(turns, said, strict=True):
                segment, closing = self.turn_segments[turn]
                parts += [(own, segment, turn)] + ([] if closing is None else [([end], closing, turn)])
            tokens += [token for own, *_ in parts for token in own]
            runs += [(len(own), segment, turn, is_cut) for own, segment, turn in parts]
            lengths.append(sum(len(own) for own, *_ in parts))
        counts, *notes = np.array(runs).T
        marks = dict(zip(("segment", "turn", "is_cut"), (one.repeat(counts) for one in notes), strict=True))
        return Stream(torch.tensor(tokens), Layout(lengths, marks=marks))

    def under_drawn_masks(self, text: Stream, lots: np.ndarray) -> Stream:
        """The texts as they are attended to in training, given a number in [0, 1) for each."""
        return text

    def choose_words(self, batch: Batch) -> np.ndarray:
        return super().choose_words(batch) & (batch.tokens != self.tokenizer.end_id)

    def dialogue_losses(self, batch: Batch) -> dict[str, Loss]:
        """Those beside the choice of an answer, weighted. The texts are transcripts with true answers."""
        masked = frozenset(name for name in self.objectives if name == "mlm" or name in self.region_heads)
        losses = Fusion.forward(self, replace(batch, objectives=masked)) if masked else {}
        return {name: loss.weighted(self.weight(name)) for name, loss in losses.items()}


def _fitted(said: list[list[int]], most: int) -> list[list[int]]:
    """The oldest rounds go first, and then the ends of the longest turns."""
    said = list(said)
    while (over := 1 + sum(len(own) + 1 for own in said) - most) > 0 and len(said) > 3:
        del said[FIRST_ROUND]
    for _ in range(over):
        longest = max(range(len(said)), key=lambda at: len(said[at]))
        said[longest] = said[longest][:-1]
    return said
