"""Finding a scene graph's nodes among a caption's tokens: to mask them, or to name them as phrases."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise, product
from typing import Any

import numpy as np

from vltk.batches.loader import Batch
from vltk.batches.parsing import Node
from vltk.batches.tokenizer import Tokenizer

MOST_PLACINGS = 512  # of one node's words, that are compared
MOST_BETWEEN = 2  # tokens between the parts of a phrase: "dog [runs on] the green [grass]"
NEXT_PART, FOUND = -1, -2  # keys of a trie, beside token ids


def with_nodes(batch: Batch, tokenizer: Tokenizer, chosen: np.ndarray, rate: float) -> np.ndarray:
    """`chosen`, and all the tokens of each node with probability `rate`.

    The objects that a chosen attribute or relation links stay visible, since they are its evidence.
    """
    chosen, visible = chosen.copy(), np.zeros_like(chosen)
    begins = np.append(~tokenizer.continues(batch.tokens), True).tolist()
    tokens, bounds = batch.tokens.tolist(), pairwise(batch.text.layout.offsets.tolist())
    for place, (graph, bound) in enumerate(zip(batch.graphs, bounds, strict=False)):
        for number in np.flatnonzero(batch.draws.uniform("node", place, np.arange(len(graph))) < rate):
            found = [_occurrences(tokenizer, part, tokens, begins, range(*bound)) for part in graph[number]]
            if spans := _closest(found):
                chosen[spans.pop(min(1, len(spans) - 1))] = True
                for span in spans:
                    visible[span] = True
    return chosen & ~visible


def _occurrences(
    tokenizer: Tokenizer, words: str, tokens: list[int], begins: list[bool], rows: range
) -> list[slice]:
    return [
        slice(start, stop)
        for pieces in spellings(tokenizer, words)
        for start in rows
        if tokens[start : (stop := start + len(pieces))] == pieces and begins[start] and begins[stop]
    ]


def _closest(found: list[list[slice]]) -> list[slice]:
    """Where a word comes twice, the node's parts are those that lie closest together."""
    placings = [
        one for one in islice(product(*found), MOST_PLACINGS) if len({s.start for s in one}) == len(one)
    ]
    return list(min(placings, key=lambda one: np.ptp([span.start for span in one]), default=()))


@lru_cache(maxsize=100_000)
def spellings(tokenizer: Tokenizer, words: str) -> list[list[int]]:
    """The tokens that `words` may have within a caption, which some tokenizers give by case and by space."""
    forms = [space + form for form in (words, words.lower(), words.capitalize()) for space in ("", " ")]
    encodings = (tuple(tokenizer.backend.encode(form, add_special_tokens=False).ids) for form in forms)
    return [list(pieces) for pieces in dict.fromkeys(encodings) if pieces]


class PhraseFinder:
    """A caption has a phrase if the parts come in order and close together, so no parser is needed."""

    def __init__(self, phrases: Sequence[Node], tokenizer: Tokenizer) -> None:
        self._trie: dict[int, Any] = {}
        for number, phrase in enumerate(phrases):
            for parts in product(*(spellings(tokenizer, part) for part in phrase)):
                branch = self._trie
                for key in [key for pieces in parts for key in (NEXT_PART, *pieces)][1:]:
                    branch = branch.setdefault(key, {})
                branch.setdefault(FOUND, number)

    def find(self, tokens: list[int], begins: list[bool]) -> list[int]:
        """The phrases' numbers, in the caption's order. `begins` marks the first token of each word."""

        def follow(branch: dict[int, Any], at: int) -> Iterator[int]:
            if at >= len(tokens):
                return
            if begins[at] and FOUND in branch:
                yield branch[FOUND]
            if begins[at] and NEXT_PART in branch:
                for start in range(at, min(at + MOST_BETWEEN + 1, len(tokens))):
                    yield from follow(branch[NEXT_PART], start) if begins[start] else ()
            if tokens[at] in branch:
                yield from follow(branch[tokens[at]], at + 1)

        starts = (at for at, token in enumerate(tokens) if begins[at] and token in self._trie)
        return list(dict.fromkeys(number for at in starts for number in follow(self._trie, at)))
