"""ROUGE-L (Lin, 2004), as COCO's caption scorer has it."""

from collections.abc import Sequence

from vltk.metrics.ngrams import Words

BETA = 1.2


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """The best precision and the best recall may come from different references."""
    places: dict[str, int] = {}
    for at, word in enumerate(candidate):
        places[word] = places.get(word, 0) | 1 << at
    everywhere, longest, recall = (1 << len(candidate)) - 1, 0, 0.0
    for reference in references:
        # A row of the longest common subsequence's table, as bits: a 0 where it grows (Crochemore, 2001).
        row = everywhere
        for matches in filter(None, map(places.get, reference)):
            taken = row & matches
            row = (row + taken) | (row - taken)
        if common := len(candidate) - (row & everywhere).bit_count():
            longest, recall = max(longest, common), max(recall, common / len(reference))
    if not longest:
        return 0.0
    precision = longest / len(candidate)
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)
