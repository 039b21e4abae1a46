"""12-in-1 (Lu et al., 2020): ViLBERT with cleaner pretraining, and a token that names the task.

Its schedule for several tasks is the setting `stop_and_go`, which any system can take.
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

from vltk.batches.streams import Stream, join, one_each, take
from vltk.batches.tokenizer import Tokenizer
from vltk.errors import UsageError
from vltk.systems.designs import OWN, Design
from vltk.systems.system import DataShape
from vltk.systems.two_streams.vilbert import SIZES, Vilbert, VilbertPreset

MOST_TASKS = 19


@dataclass(frozen=True)
class TwelveInOnePreset(VilbertPreset):
    predict_mismatched: bool = False
    overlap_share: float = 0.4
    stop_and_go: bool = True


PRESETS = {size: TwelveInOnePreset(**settings) for size, settings in SIZES.items()}


class TwelveInOne(Vilbert):
    def __init__(
        self, preset: TwelveInOnePreset, tokenizer: Tokenizer, data: DataShape, design: Design = OWN
    ) -> None:
        super().__init__(preset, tokenizer, data, design)
        self.task_tokens = nn.Embedding(1 + MOST_TASKS, preset.width)  # the first is pretraining's

    def embed_text(self, text: Stream) -> Stream:
        """The token has no position, so it does at the end just what it would after [CLS]."""
        layout, embedder = text.layout, self.text_embedder
        rows = 1 + layout.marks.get("task", np.full(len(text.values), -1))[layout.firsts].astype(np.int64)
        if rows.max() > MOST_TASKS:
            raise UsageError(f"12-in-1 has tokens for {MOST_TASKS} tasks: name fewer.")
        tokens = embedder.dropout(embedder.norm(take(self.task_tokens.weight, rows)))
        return join(embedder(text), one_each(tokens))


SYSTEM = TwelveInOne
