"""What a foreign sample says about itself: its captions, its split and the fields of its JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from vltk.sources.cells import BadCell, Scalar, as_scalar, as_text, as_texts, common_type
from vltk.sources.columns import plain
from vltk.sources.tars import Sample
from vltk.sources.text import LONGEST_RECORD
from vltk.store.splits import TRAINING, VALIDATION_NAMES

SPLITS = "|".join(["train(?:ing)?", *VALIDATION_NAMES, "test(?:ing|dev|std|[ab])?"])
HELD_OUT = re.compile("test|val|dev|hold|challenge", re.IGNORECASE)
SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({SPLITS})(?![a-z])")  # cc3m-validation-0001.tar
SPLIT_FOLDER = re.compile(rf"(?:.*[-_.](?!test))?({SPLITS})\d*")  # val2017 and cc3m_val, but not my_test
# As `plain` spells them, the likeliest first.
CAPTION_FIELDS = ("caption", "text", "txt", "sentences", "sentence", "alttext", "description")
ID_FIELDS = ("sourceid", "imageid", "cocoid", "imgid", "videoid", "photoid", "id", "uid")
LARGEST_EXACT_FLOAT = 2**53
FIELD_TYPES = {"bool": bool, "float": float, "str": str}

_plain = lru_cache(maxsize=1024)(plain)  # every sample has the same few names


def split_of(shard: Path) -> str | None:
    """The split that a shard's name gives, or else its folder's."""
    in_name = SPLIT_IN_NAME.findall(shard.name.lower())
    return in_name[-1].removesuffix("ing") if in_name else folder_split([shard.parent.name])


def folder_split(folders: Iterable[str]) -> str | None:
    matches = filter(None, (SPLIT_FOLDER.fullmatch(name.lower()) for name in folders))
    return next((found[1].removesuffix("ing") for found in matches), None)


def own_split(sample: Sample, fields: Mapping[str, Any]) -> str | None:
    """From its JSON, where a held-out split may have any name, or else from its folders."""
    said = as_text(fields.get("split"))
    is_held_out = HELD_OUT.search(said) and not TRAINING.search(said)
    return folder_split([said]) or (said if is_held_out else folder_split(sample.name.split("/")[:-1]))


def read_said(sample: Sample) -> tuple[dict[str, Any], list[str]]:
    """The fields of its JSON, and its captions."""
    text = _read(sample, "txt", "text", "caption")
    try:
        document = json.loads(_read(sample, "json") or "{}")
    except (ValueError, RecursionError) as error:
        raise BadCell(f"its JSON is damaged ({error})") from None
    fields = document if isinstance(document, dict) else {}
    in_fields = as_texts(first_of(fields, CAPTION_FIELDS))
    if listed := as_texts(fields.get("captions")):
        return fields, listed
    # A .txt has a caption a line, unless it is the copy of one caption that has line breaks in it.
    if not text or text in in_fields:
        return fields, in_fields
    return fields, as_texts(text.split("\n"))


def _read(sample: Sample, *endings: str) -> str:
    fitting = [member for member in sample.others if member.name.rpartition(".")[2].lower() in endings]
    if fitting and fitting[0].size > LONGEST_RECORD:
        raise BadCell(f"{fitting[0].name} is longer than {LONGEST_RECORD:,} bytes")
    try:
        return fitting[0].read().decode("utf-8-sig").strip() if fitting else ""
    except UnicodeDecodeError:
        raise BadCell(f"{fitting[0].name} is not UTF-8") from None


def first_of(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    respelt = {_plain(name): value for name, value in fields.items()}
    return next((respelt[name] for name in names if respelt.get(name) not in (None, "")), None)


def field_types(samples: Iterable[Sample], taken: Collection[str]) -> dict[str, str]:
    """The single values in these samples' JSON, each with its name in FIELD_TYPES."""
    seen = defaultdict(set)
    for sample in samples:
        try:
            fields, _ = read_said(sample)
        except BadCell:
            continue
        for name, value in fields.items():
            is_free = name not in taken and name.isprintable() and not name.endswith(("_offset", "_size"))
            if is_free and isinstance(value, bool | int | float | str):
                # A whole number may be the first of a column of fractions.
                is_short = type(value) is int and abs(value) < LARGEST_EXACT_FLOAT
                seen[name].add(float if is_short else str if type(value) is int else type(value))
    return {name: common_type(types).__name__ for name, types in seen.items()}


def as_type(value: Any, type_name: str) -> Scalar | None:
    """Null for a value that its column cannot hold."""
    scalar = as_scalar(value)
    if scalar is None or type_name == "str":
        return as_text(scalar) or None
    fits = isinstance(scalar, bool) if type_name == "bool" else isinstance(scalar, int | float)
    return FIELD_TYPES[type_name](scalar) if fits else None
