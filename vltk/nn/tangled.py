"""ActBERT's tangled attention, in which words and regions meet only in what the actions ask of them."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from vltk.batches.streams import Stream, join, take
from vltk.nn.attention import Across, Attention, Grid, round_rows
from vltk.nn.encoders import UNREAD, Stack, Stage
from vltk.nn.layers import Shape

WORDS, REGIONS, ACTIONS = range(3)  # the order of the streams in every list here
HEARS = {WORDS: [REGIONS], REGIONS: [WORDS], ACTIONS: [WORDS, REGIONS]}  # whose answers each stream is given


class Question(nn.Module):
    """A row for each action: what it finds in another stream."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.attention, self.norm = shape.heads, Attention(shape), shape.layer_norm()

    def forward(self, actions: Stream, asked: Stream) -> Tensor:
        own, other = (Grid(one.layout, self.heads, one.values.device) for one in (actions, asked))
        mixed = Across(own, round_rows(asked.values), other).attend(
            self.attention, round_rows(actions.values)
        )
        return self.norm(self.attention.out(mixed))[: own.tokens]


class Tangled(Stage):
    """The last layers of three stacks, each of which attends over its own tokens and the answers it hears.

    The stacks stay whole, for a tower to fill. Here are only the questions.
    """

    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Question(shape) for _ in range(2 * depth))

    def forward(
        self, streams: Sequence[Stream], keep: Sequence[np.ndarray], stacks: Sequence[Stack]
    ) -> list[Tensor]:
        """The kept states of each stream. Sequence i of one meets sequence i of the others."""
        if self.is_skipped:
            return [take(one.values, rows) for one, rows in zip(streams, keep, strict=True)]
        for at in range(-len(self.layers) // 2, 0):
            answers = [
                streams[ACTIONS].with_values(
                    self.run(self.layers[2 * at + side], streams[ACTIONS], streams[side])
                )
                for side in (WORDS, REGIONS)
            ]
            states = [
                self._listen(stacks[side], at, streams[side], [answers[one] for one in heard], keep[side])
                for side, heard in HEARS.items()
            ]
            streams = list(map(Stream.with_values, streams, states))
        return states

    def _listen(self, stack: Stack, at: int, own: Stream, heard: list[Stream], keep: np.ndarray) -> Tensor:
        """`keep` applies in the last layer."""
        if at == -1 and keep is UNREAD:
            return own.values[:0]
        joined = join(own, *heard)
        rows = joined.layout.heads(own.layout.lengths)[keep if at == -1 else slice(None)]
        return stack.partway(joined, slice(at, at + 1 or None), rows)
