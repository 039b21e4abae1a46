"""A dataset's report: what it looks like, what it lost, and its sizes and texts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.reports.page import Beside, Block, Card, Gallery, Note, Table
from vltk.stages.report.album import Stored
from vltk.stages.report.sharded import Sharded
from vltk.stages.report.spreads import spreads
from vltk.stages.report.subject import LONGEST_TABLE, bars, commonest, counted
from vltk.stages.report.texts import SHORTEST_WORD, text_column, text_tables
from vltk.store.members import place_columns
from vltk.store.parquet import concat
from vltk.store.shards import MEMBERS

SHOWN = {"image": 30, "video": 12, "text": 12}
MOST_TEXTS, MOST_TEXT_BYTES = 200_000, 20 << 20
MOST_SPLITS = 6


class Dataset(Sharded):
    measured = (
        *("split", "width", "height", "original_width", "original_height", "duration"),
        *(place_columns(member)[1] for member in MEMBERS.values()),
    )

    def headlines(self) -> Mapping[str, Any]:
        (stored, lost), media = self.totals(), self.artifact.media
        tables = {name: splits.total() for name, (splits, _) in self._tables.items()}
        if self.is_sampled and self.artifact.manifest.complete:
            tables = self.artifact.manifest.counts.get("tables", {})
        return {
            f"{media}s": stored,
            "captions": tables.get("captions"),
            "failed or dropped": f"{lost:,} ({lost / (stored + lost):.1%})" if lost else 0,
            "tables": len(tables),
            "shards": len(self.whole.shards),
        }

    def sections(self) -> Mapping[str, Callable[[], Iterable[Block]]]:
        return {
            "Gallery": self._gallery,
            "Failures": self.failures,
            "Sizes": self._sizes,
            "Text": self._text,
            "Splits and tables": self._contents,
        }

    def _gallery(self) -> Iterator[Block]:
        media = self.artifact.media
        if media != "text":
            cards = [_card(Stored(*sample)) for sample in self.some_samples(SHOWN[media])]
        else:
            texts = self._texts[1]
            chosen = np.random.default_rng(0).permutation(len(texts))[: SHOWN[media]]
            cards = [Card(text=text) for text in texts.take(chosen).to_pylist()]
        yield Note(f"{len(cards):,} {media}s, chosen at random." if cards else "Nothing is stored yet.")
        yield Gallery(cards, 170 if media == "image" else 340)

    def _sizes(self) -> Iterator[Block]:
        if not (stored := self.stored) or self.artifact.media == "text":
            return
        width, height, first_width, first_height = (
            stored[name].cast(pa.int64()) for name in ("width", "height", "original_width", "original_height")
        )
        ratio = pc.divide(width.cast(pa.float64()), height)
        size = stored[place_columns(MEMBERS[self.artifact.media])[1]]
        yield from spreads(
            {
                "Duration": (stored["duration"], "seconds"),
                "Short side, as received": (pc.min_element_wise(first_width, first_height), "pixels"),
                "Shape, as stored": (ratio, "width / height"),
                "File size, as stored": (pc.divide(size, 1000.0), "kB"),
            }
        )

    def _text(self) -> Iterator[Block]:
        name, texts = self._texts
        if not len(texts):
            return
        words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))
        distinct, is_empty = pc.count_distinct(texts).as_py(), pc.equal(pc.utf8_trim_whitespace(texts), "")
        lengths = pc.if_else(is_empty, 0, pc.list_value_length(words))
        yield Note(
            f"Of {len(texts):,} texts of the table {name}, {distinct:,} are distinct and "
            f"{pc.sum(is_empty).as_py():,} are empty."
        )
        yield from spreads({"Words": (lengths, "words"), "Length": (pc.utf8_length(texts), "characters")})
        plain = pc.utf8_lower(pc.utf8_trim(pc.list_flatten(words), ".,;:!?\"'()"))
        plain = plain.filter(pc.greater_equal(pc.utf8_length(plain), SHORTEST_WORD))
        tables = [commonest(f"Commonest words of {SHORTEST_WORD} letters or more", ["word", "times"], plain)]
        tables += [commonest("Most repeated texts", ["text", "times"], texts)] * (distinct < len(texts))
        yield Beside(tables)

    def _contents(self) -> Iterator[Block]:
        if splits := dict(counted(self.stored["split"]).most_common(LONGEST_TABLE)):
            yield bars("", ["split", f"{self.artifact.media}s"], splits)
        every = sum((own for own, _ in self._tables.values()), Counter[str]())
        if names := [name for name, _ in every.most_common(MOST_SPLITS)]:
            rows = [
                [table, *(own[name] for name in names), example[:120]]
                for table, (own, example) in self._tables.items()
            ]
            yield Table(["table", *names, "example"], rows)

    @cached_property
    def _tables(self) -> dict[str, tuple[Counter[str], str]]:
        """Each one's examples by split, and the text of one."""
        found: dict[str, tuple[Counter[str], str]] = {}
        for shard in self.shards:
            for name in shard.table_names():
                splits, example = found.get(name) or (Counter(), "")
                column = None if example else text_column(name)
                part = self.whole.table_in(shard, name, ["split", column] if column else ["split"])
                example = example or (part[column][0].as_py() if column and part else None) or ""
                found[name] = splits + counted(part["split"]), example
        return dict(sorted(found.items()))

    @cached_property
    def _texts(self) -> tuple[str, pa.ChunkedArray]:
        """The main table of text, and a bounded number of its texts."""
        for name, column in text_tables(self._tables):
            parts, count, size = [], 0, 0
            for shard in self.shards:
                if count < MOST_TEXTS and size < MOST_TEXT_BYTES and name in shard.table_names():
                    parts.append(self.whole.table_in(shard, name, [column]))
                    count, size = count + len(parts[-1]), size + parts[-1].nbytes
            return name, concat(parts)[column].cast(pa.string()).drop_null()
        return "", pa.chunked_array([], pa.string())


def _card(sample: Stored) -> Card:
    row = sample.row
    about = [row["key"], row["split"], f"{row['width']}\u00d7{row['height']}"]
    about += [f"{row['duration']:.1f} s"] if sample.is_video else []
    return Card(sample.pictures(), row["caption"] or "", footer=" \u00b7 ".join(about))


SUBJECT = Dataset
