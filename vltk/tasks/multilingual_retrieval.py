"""Retrieval between images and the translations of their captions."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from vltk.tasks import retrieval
from vltk.tasks.translation import Translation

OFFICIAL: dict[str, dict[str, object]] = {"multi30k": {"split": "test_2016_flickr", "gallery": 0}}


@dataclass(frozen=True)
class Settings(retrieval.Settings):
    language: str = ""  # needed only where the table has several

    when_scoring: ClassVar[tuple[str, ...]] = (*retrieval.Settings.when_scoring, "language")


class MultilingualRetrieval(retrieval.Retrieval):
    table, inputs = "translations", ("translation",)
    defaults = Settings()
    official = OFFICIAL

    @classmethod
    def choose(cls, rows: pa.Table, settings: Any, training: bool) -> pa.Table:
        rows = Translation.choose(rows, settings, training)
        return rows.append_column("caption", rows["translation"])


TASK = MultilingualRetrieval
