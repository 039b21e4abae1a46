"""Tags: the detector's names for an image's regions, as ordinary tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from vltk.batches.streams import Layout, Stream, join, one_each, take
from vltk.batches.tokenizer import Tokenizer
from vltk.batches.visuals import Visual
from vltk.errors import UsageError

NO_CLASS = -1


class Tagger:
    def __init__(self, tokenizer: Tokenizer, names: Sequence[str], most_tokens: int) -> None:
        if not names:
            raise UsageError(
                "This system's tags are the names of the regions' classes, and these features have none: use "
                "those of `vltk extract --features region`, or go without by --set tags=false."
            )
        framed = tokenizer.encode([*names, ""], most_tokens + 2)  # the last is that of no class
        inner = np.delete(np.arange(len(framed.values)), [framed.layout.firsts, framed.layout.lasts])
        self._tokens, self._names = take(framed.values, inner), Layout(framed.layout.lengths - 2)
        self._end_id, self._most_tokens = int(framed.values[-1]), most_tokens

    def __call__(self, classes: np.ndarray, regions: Layout) -> Stream:
        """For each image, on the host: the tokens of its regions' names, and a [SEP]."""
        names, rows = self._names.select(classes % len(self._names))
        layout = Layout(np.bincount(regions.owners, names.lengths, minlength=len(regions)))
        kept = layout.lengths.clip(max=self._most_tokens - 1)
        ends = one_each(torch.full((len(regions),), self._end_id))
        return join(Stream(take(self._tokens, rows[layout.heads(kept)]), Layout(kept)), ends)


def best_classes(visual: Visual) -> np.ndarray:
    confidence, best = visual["classes"].values.max(1)
    return best.masked_fill(confidence <= 0, NO_CLASS).cpu().numpy()
