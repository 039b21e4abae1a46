"""Multimodal translation: a new decoder reads the fused sentence and image.

The decoder's vocabulary is built from the translations, since the system's own is of another language.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
from torch import nn

from vltk.batches.streams import Layout, Stream, join
from vltk.errors import UsageError, VltkError
from vltk.nn.layers import Linear
from vltk.systems.system import System
from vltk.tasks.regions import Seen
from vltk.tasks.task import TaskBatch
from vltk.tasks.writing import WritingSettings, WritingTask


@dataclass(frozen=True)
class TranslationSettings(WritingSettings):
    max_tokens: int = 64
    language: str = ""  # needed only where the table has several

    when_scoring: ClassVar[tuple[str, ...]] = (*WritingSettings.when_scoring, "language")
    kept_once_set: ClassVar[tuple[str, ...]] = ("language",)


class Translation(WritingTask):
    table, inputs, targets = "translations", ("text",), ("translation",)
    defaults = TranslationSettings()
    official: ClassVar[Mapping[str, Mapping[str, Any]]] = {"multi30k": {"split": "test_2016_flickr"}}

    def __init__(
        self, system: System, settings: Any, labels: Sequence[str] = (), zero_shot: bool = False
    ) -> None:
        super().__init__(system, settings, labels, zero_shot)
        widths = system.region_width, system.text_width
        self.regions = nn.Identity() if widths[0] == widths[1] else Linear(*widths)
        self.writer = self.new_decoder(system.text_width)

    @classmethod
    def choose(cls, rows: pa.Table, settings: Any, training: bool) -> pa.Table:
        column = rows["language"] if "language" in rows.column_names else pa.nulls(len(rows), pa.string())
        languages = sorted(column.drop_null().unique().to_pylist())
        if not languages or (len(languages) == 1 and settings.language in ("", *languages)):
            return rows
        has_twins = len({one.casefold() for one in languages}) < len(languages)
        if has_twins or (column.null_count and languages[1:]):
            raise VltkError(
                f"The translations are into {', '.join(languages)}, and {column.null_count:,} name none: "
                "give each row its language, spelt in one way, and fetch it again."
            )
        if settings.language not in languages:
            raise UsageError(
                f"The translations are into {', '.join(languages)}: choose one, as in "
                f"--set language={languages[0]}."
            )
        return rows.filter(pc.equal(column, settings.language))

    def context(self, batch: TaskBatch) -> Stream:
        seen = Seen.of(self, batch, text := self.tokens(batch["text"]))
        return join(text.with_values(seen.words), Stream(self.regions(seen.regions), Layout(seen.counts)))


TASK = Translation
