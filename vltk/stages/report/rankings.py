"""The best and worst queries of retrieval."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vltk.reports.page import Block, Card, Gallery, Note, Picture
from vltk.stages.report.album import Stored
from vltk.stages.report.judged import SHOWN, Judged, extremes
from vltk.stages.report.subject import Rows, rows_of

TOP = 2  # of the items that a query found


class Rankings(Judged):
    @cached_property
    def _captions(self) -> pa.Table:
        """With `id`, `key` and `text`."""
        is_translated = self.evaluation.task == "multilingual-retrieval"
        name, column = ("translations", "translation") if is_translated else ("captions", "caption")
        rows = self.references(name, self._asked("t2i")["query"])
        texts = rows[column] if rows else rows["id"]
        return pa.table({"id": rows["id"], "key": pc.list_element(rows["media"], 0), "text": texts})

    def _asked(self, direction: str) -> pa.Table:
        return self.table.filter(pc.field("direction") == direction)

    def _of_captions(self, column: str, ids: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        return self._captions[column].take(pc.index_in(ids, self._captions["id"]))

    def rows(self) -> Rows:
        is_caption = pc.equal(self.table["direction"], "t2i")
        texts = pc.if_else(is_caption, self._of_captions("text", self.table["query"]), None)
        table = self.table.append_column("text", texts)
        return table.column_names, rows_of([table])

    def blocks(self, are_best: bool) -> Iterator[Block]:
        if not self.table:
            yield Note("These scores have no predictions by example.")
            return
        texts, images = self._asked("t2i"), self._asked("i2t")
        for name in ("key", "text"):
            texts = texts.append_column(name, self._of_captions(name, texts["query"]))
        by_text = _extremes(texts, "key", are_best)[: SHOWN - 2]
        by_image = _extremes(images, "query", are_best)[: SHOWN // 2]
        keys = [key for row in by_text for key in (row["key"], *row["top"][:TOP])]
        stored = Stored.find(
            self.evaluation.dataset, [*filter(None, keys), *(row["query"] for row in by_image)]
        )
        yield Note("From text to picture: a caption's own picture, and those that it ranked first.")
        yield Gallery([self._text_card(row, stored) for row in by_text], 340)
        yield Note("From picture to text: the caption that a picture ranked first, and one of its own.")
        yield Gallery([self._image_card(row, stored[row["query"]]) for row in by_image], 250)

    def _text_card(self, row: dict[str, Any], stored: dict[str, Stored]) -> Card:
        found = {key: f"ranked {rank}" for rank, key in enumerate(row["top"][:TOP], 1)}
        labels = {row["key"]: f"its own: ranked {row['rank']:,}"} if row["key"] else {}
        labels |= {key: text for key, text in found.items() if key not in labels}
        pictures = [replace(_one_picture(stored[key]), label=text) for key, text in labels.items()]
        return Card(pictures, row["text"] or "", footer=row["query"])

    def _image_card(self, row: dict[str, Any], image: Stored) -> Card:
        [first] = self._of_captions("text", pa.array(row["top"][:1])).to_pylist()
        own = self._captions.filter(pc.field("key") == row["query"])["text"][:1].to_pylist()
        facts = {"ranked first": first, "its own": own if row["rank"] > 1 else None}
        footer = f"{row['query']} \u00b7 its best own caption ranked {row['rank']:,}"
        return Card([_one_picture(image)], facts=facts, footer=footer)


def _extremes(queries: pa.Table, picture: str, are_best: bool) -> Sequence[dict[str, Any]]:
    places = extremes(-queries["rank"].to_numpy().astype(float), are_best, queries[picture].to_pylist())
    return queries.take(pa.array(places, pa.int64())).to_pylist()


def _one_picture(sample: Stored) -> Picture:
    """Of a video, the middle frame."""
    return sample.pictures(times=sample.even_times(1) if sample.is_video else None)[0]
