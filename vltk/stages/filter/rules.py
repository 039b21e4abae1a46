"""What a filter asks of a sample, and the rules among those that need only its own row and captions."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vltk.errors import UsageError, unknown
from vltk.stages.filter.expression import Condition
from vltk.store.artifact import Artifact
from vltk.store.parquet import concat
from vltk.store.shards import Shard

DUPLICATES = ("exact", "near")
DEFAULT_DISTANCE, MOST_DISTANCE = 4, 10
CAPTIONS = "captions"


@dataclass(frozen=True)
class Rules:
    where: tuple[str, ...] = ()
    min_image_size: int | None = None
    max_aspect_ratio: float | None = None
    min_caption_length: int | None = None
    max_caption_length: int | None = None
    min_words: int | None = None
    max_words: int | None = None
    duplicates: str | None = None
    distance: int | None = None
    min_score: float | None = None
    keep_share: float | None = None

    def check(self, has_model: bool, excludes: bool, exclude_split: str | None) -> None:
        """All that can be refused without seeing the data."""
        list(map(Condition, self.where))
        if self.duplicates not in (None, *DUPLICATES):
            raise unknown("kind of duplicates", self.duplicates, DUPLICATES)
        ranges = {"max_aspect_ratio": (1, math.inf), "distance": (0, MOST_DISTANCE), "keep_share": (0, 1)}
        for name, value in self.given().items():
            least, most = ranges.get(name, (-math.inf if name == "min_score" else 0, math.inf))
            if isinstance(value, int | float) and not least <= value <= most:
                raise UsageError(f"{_flag(name)} must be from {least} to {most}, not {value}.")
        if int(has_model) != (self.min_score is not None) + (self.keep_share is not None):
            raise UsageError("--model goes with one of --min-score and --keep-share, and they with it.")
        if self.distance is not None and not (excludes or self.duplicates == "near"):
            raise UsageError("--distance goes with --duplicates near or --exclude: add one, or leave it out.")
        if exclude_split and not excludes:
            raise UsageError("--exclude-split goes with --exclude: name the dataset that has those splits.")
        if not (self.given() or excludes):
            raise UsageError(
                "No rule was given: name one, such as `--duplicates near`, from `vltk filter -h`."
            )

    def given(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) not in (None, ())}

    @property
    def caption_limits(self) -> dict[str, int]:
        return {name: limit for name, limit in self.given().items() if name.endswith(("_length", "_words"))}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass
class Verdicts:
    """What is to become of one shard's stored samples and their captions."""

    keys: pa.ChunkedArray
    reasons: np.ndarray  # [samples] of str, or None while it is kept
    details: np.ndarray  # [samples] of str
    owners: np.ndarray  # [captions], the place of each one's sample, or -1
    caption_is_kept: np.ndarray  # [captions]
    scores: np.ndarray = field(default_factory=lambda: np.empty(0))  # [captions], NaN where there is none

    @property
    def is_kept(self) -> np.ndarray:
        return ~self.reasons.astype(bool)

    @property
    def live_captions(self) -> np.ndarray:
        return self.caption_is_kept & np.append(self.is_kept, False)[self.owners]

    def drop(self, which: np.ndarray, reason: str, detail: str | np.ndarray) -> None:
        """A sample is booked under the first reason that holds."""
        which = which & self.is_kept
        self.reasons[which] = reason
        self.details[which] = detail if isinstance(detail, str) else detail[which]

    def drop_captions(self, which: np.ndarray, reason: str, detail: str) -> None:
        """A sample goes when it has no caption left."""
        self.caption_is_kept &= ~which
        self.drop(~np.isin(np.arange(len(self.keys)), self.owners[self.live_captions]), reason, detail)


class Screen:
    """The rules on columns, sizes and the lengths of captions, fitted to a dataset."""

    def __init__(self, rules: Rules, dataset: Artifact) -> None:
        self._rules, self._dataset = rules, dataset
        self._conditions = list(map(Condition, rules.where))
        names = [name for shard in dataset.shards for name in shard.columns()] if rules.where else []
        usable = [name for name in dict.fromkeys(names) if not name.endswith("_offset")]
        named = [name for condition in self._conditions for name in condition.columns(usable)]
        columns = list(dict.fromkeys(["key", "width", "height", *named]))
        # A shard that lacks a column must still give it the type that it has in the others.
        empty = concat(shard.index(columns).slice(0, 0) for shard in dataset.shards[: None if named else 1])
        self._schema = empty.schema
        for condition in self._conditions:
            condition.holds(empty)

    def __call__(self, shard: Shard) -> Verdicts:
        rules, rows = self._rules, self._dataset.stored_in(shard, self._schema.names).cast(self._schema)
        captions = captions_of(shard)
        owners = pc.index_in(pc.list_element(captions["media"], 0), rows["key"]).fill_null(-1).to_numpy()
        reasons, details = np.full((2, len(rows)), None)
        verdicts = Verdicts(rows["key"], reasons, details, owners, np.ones(len(owners), bool))
        for condition in self._conditions:
            verdicts.drop(~condition.holds(rows).to_numpy(), "where", f"it fails {condition.text[:200]}")

        short, long = np.sort([rows[side].to_numpy() for side in ("width", "height")], 0)
        if least := rules.min_image_size:
            verdicts.drop(short < least, "image_size", f"its short side is under {least}")
        if most := rules.max_aspect_ratio:
            verdicts.drop(long > most * short, "aspect_ratio", f"its aspect ratio is over {most}")

        texts = pc.utf8_trim_whitespace(captions["caption"].fill_null(""))
        for name, limit in rules.caption_limits.items():
            sizes = pc.utf8_length(texts) if name.endswith("_length") else _word_counts(texts)
            fails = sizes.to_numpy() < limit if name.startswith("min") else sizes.to_numpy() > limit
            verdicts.drop_captions(fails, "caption_length", f"it has no caption within {_flag(name)} {limit}")
        return verdicts


def captions_of(shard: Shard) -> pa.Table:
    if CAPTIONS in shard.table_names():
        return shard.table(CAPTIONS, ["media", "caption"])
    return pa.schema({"media": pa.list_(pa.string()), "caption": pa.string()}).empty_table()


def _word_counts(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(texts, ""), 0, pc.list_value_length(pc.utf8_split_whitespace(texts)))
