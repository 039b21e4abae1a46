"""Holding out a validation split by content, so that a copy of a held-out image is never trained on."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from vltk.sources.source import TRAIN

VAL = "val"
SHARE, MOST_IMAGES = 0.1, 5000


def draw(identity: str) -> float:
    """A fixed number in 0..1 for a --group-by value or an image's SHA-256."""
    return int.from_bytes(hashlib.sha256(identity.encode(errors="replace")).digest()[:6]) / 2**48


@dataclass(frozen=True)
class Holdout:
    share: float = 0.0
    # The share falls as a dataset grows, and what was held out before must stay so.
    also: frozenset[str] = frozenset()
    trained_on: frozenset[str] = frozenset()  # never held out, whatever they draw

    @classmethod
    def for_rows(cls, rows: int, held_before: Iterable[str]) -> "Holdout":
        share = min(SHARE, MOST_IMAGES / rows)
        return cls(share, frozenset(identity for identity in held_before if draw(identity) >= share))

    def with_one_of(self, identities: Iterable[str]) -> "Holdout":
        """Hold out at least one, which chance alone often fails to do for a few images or groups."""
        new = set(identities) - self.trained_on
        if not new or len(new) + len(self.trained_on) < 2:
            return self
        return replace(self, also=self.also | {min(new, key=draw)})

    def split(self, split: str, identity: str) -> str:
        is_drawn = identity not in self.trained_on and draw(identity) < self.share
        return VAL if split == TRAIN and (identity in self.also or is_drawn) else split
