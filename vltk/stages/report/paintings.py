"""The captions whose real pictures a painter finds likeliest and least likely, with what it painted."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.features.codebook import Codebook
from vltk.reports.page import Block, Card, Gallery, Note
from vltk.stages.report.album import Stored, picture_of
from vltk.stages.report.judged import Judged, extremes
from vltk.stages.report.subject import Rows, rows_of

BITS = "bits_per_code"


class Paintings(Judged):
    @cached_property
    def _captions(self) -> pa.Table:
        """One for each prediction."""
        rows = self.references("captions", self.table["id"])
        return rows.take(pc.index_in(self.table["id"], rows["id"]))

    def rows(self) -> Rows:
        table = self.table.append_column("caption", self._captions["caption"])
        return table.column_names, rows_of([table])

    def blocks(self, are_best: bool) -> Iterator[Block]:
        keys = pc.list_element(self._captions["media"], 0).to_pylist()
        places = extremes(-self.table[BITS].to_numpy(), are_best, keys)
        real = Stored.find(self.evaluation.dataset, [keys[at] for at in places])
        scores = self.evaluation.artifact
        codes = np.array(self.table["prediction"].take(places).to_pylist())
        side = math.isqrt(codes.shape[1])
        painted = Codebook.of(scores.first_input).decode(codes.reshape(-1, side, side))
        cards = []
        for at, pixels in zip(places, painted, strict=True):
            pictures = [
                replace(real[keys[at]].pictures()[0], label="real"),
                picture_of(pixels, label="painted"),
            ]
            footer = f"{self.table['id'][at]} \u00b7 {self.table[BITS][at].as_py():.2f} bits a code"
            cards.append(Card(pictures, self._captions["caption"][at].as_py(), footer=footer))
        yield Note(
            "FID judges no single picture. These are in order of the bits that the real one's codes cost."
        )
        yield Gallery(cards, 250)
