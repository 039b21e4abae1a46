"""Splits keep their dataset's own names, and the usual names for validation stand for one another."""

import re
from collections.abc import Collection

from vltk.errors import unknown

VALIDATION_NAMES = ("val", "dev", "validation", "valid", "minival")
SEEN, UNSEEN = "val_seen", "val_unseen"  # in navigation: new paths in the buildings of training, or in others
TRAINING = re.compile(r"train|^restval$|^nominival$", re.IGNORECASE)  # the names that hold nothing out
TEST = re.compile(r"(?<![a-z])test", re.IGNORECASE)  # testA, testdev, public_test


def validation_split(available: Collection[str]) -> str | None:
    return next((name for name in (*VALIDATION_NAMES, UNSEEN) if name in available), None)


def resolve_splits(names: str, available: Collection[str]) -> list[str]:
    """The dataset's own names for `names`, which is one split or several joined by `+`."""
    resolved = []
    for name in names.split("+"):
        if name not in available and name in VALIDATION_NAMES:
            name = validation_split(available) or name
        if name not in available:
            raise unknown("split", name, sorted(available))
        resolved.append(name)
    return list(dict.fromkeys(resolved))
