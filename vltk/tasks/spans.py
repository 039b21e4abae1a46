"""From characters to tokens, for tasks whose examples point into their text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from torch import Tensor

from vltk.batches.streams import Layout, Stream, take
from vltk.batches.tokenizer import Tokenizer
from vltk.tasks.task import Text

NO_CHARACTER = -1


@dataclass(frozen=True)
class Spans:
    layout: Layout
    characters: np.ndarray  # [tokens]: where each one ends in its string, which may be one side of a pair

    @classmethod
    def of(cls, texts: Sequence[Text], tokens: Stream, tokenizer: Tokenizer) -> "Spans":
        """`tokens` are those of `Task.tokens`, and so may have been cut."""
        strings = [side for text in texts for side in ([text] if isinstance(text, str) else text)]
        special, layout = [tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id], tokens.layout
        is_word = ~np.isin(tokens.values.cpu().numpy(), special)
        string_of = layout.owners * (len(strings) // len(texts)) + layout.marks["segment"]
        kept = np.bincount(string_of[is_word], minlength=len(strings))
        ends = (
            (end - 1 for token, (_, end) in zip(one.ids, one.offsets, strict=True) if token not in special)
            for one in tokenizer.backend.encode_batch(strings, add_special_tokens=False)
        )
        characters = np.full(len(is_word), NO_CHARACTER)
        characters[is_word] = list(chain.from_iterable(map(islice, ends, kept)))
        return cls(layout, characters)

    def rows(self, text: int, start: int, end: int, segment: int = 0) -> np.ndarray:
        """Those of the tokens of `string[start:end]` that were kept."""
        own = np.arange(*self.layout.offsets[text : text + 2])
        at = self.characters[own]
        return own[(start <= at) & (at < end) & (self.layout.marks["segment"][own] == segment)]

    def means(self, words: Tensor, spans: Sequence[tuple[int, int, int]]) -> Tensor:
        """The mean state of each text's span, or its start token's where all the span was cut."""
        rows = [
            found if len(found := self.rows(text, start, end)) else self.layout.firsts[[text]]
            for text, start, end in spans
        ]
        return Stream(take(words, np.concatenate(rows)), Layout(list(map(len, rows)))).mean()
