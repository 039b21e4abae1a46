"""CM3 (Aghajanyan et al., 2022): spans move to a document's end, where they are written with all in view."""

from dataclasses import dataclass

import numpy as np

from vltk.batches.loader import Batch
from vltk.systems.painting.base import sizes
from vltk.systems.painting.both_ways import PICTURE_MARKS, BothWays, BothWaysPreset
from vltk.systems.painting.documents import MOST_SPANS, Document, Parts, draw_spans, move_spans

END_DOCUMENT = len(PICTURE_MARKS)
SENTINELS = range(END_DOCUMENT + 1, END_DOCUMENT + 1 + MOST_SPANS)


@dataclass(frozen=True)
class Cm3Preset(BothWaysPreset):
    width: int = 2560
    heads: int = 32
    layers: int = 32
    max_tokens: int = 256
    learning_rate: float = 1e-4
    beta2: float = 0.98
    masked_share: float = 1.0  # of the training documents, which have spans moved


class Cm3(BothWays):
    preset: Cm3Preset

    @property
    def mark_count(self) -> int:
        return SENTINELS.stop

    @property
    def infills(self) -> bool:
        return self.preset.masked_share > 0

    def training_document(self, parts: Parts, number: int, batch: Batch) -> Document:
        document, place = super().training_document(parts, number, batch), batch.places[number]
        if batch.draws.uniform("masked", place)[0] < self.preset.masked_share:
            spans = draw_spans(len(document), batch.draws, place)
            document = move_spans(document, spans, parts.marks(*SENTINELS))
        return np.append(document, parts.marks(END_DOCUMENT))

    def are_targets(self, parts: Parts, rows: Document) -> np.ndarray:
        return rows < parts.first_mark + SENTINELS.start

    def prompt(self, parts: Parts, number: int, cells: range) -> Document:
        if cells.stop == self.cells or not self.infills:
            return super().prompt(parts, number, cells)
        document = self.document(parts, number)
        first = parts.are_codes(document).argmax()
        span = first + np.array([[cells.start, cells.stop]])
        return move_spans(document, span, parts.marks(*SENTINELS))[: -len(cells)]


PRESETS = sizes(Cm3Preset(), next_word_weight=0.25, next_code_weight=0.75, masked_share=0.5)
SYSTEM = Cm3
