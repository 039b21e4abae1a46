"""The parts of a job array, which write one artifact's shards side by side."""

import re
from pathlib import Path
from typing import NamedTuple, Self

from vltk.errors import UsageError
from vltk.store.locks import LOCK, Lock

PARTS = ".parts"  # in an artifact: a folder for each part that is at work or was killed, with its lock


class Part(NamedTuple):
    number: int  # from 1
    of: int

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        if text is None:
            return None
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise UsageError(f"--part takes I/N with I from 1 to N, as in 1/4 to 4/4, not {text!r}.")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    def owns(self, shard_number: int) -> bool:
        return shard_number % self.of == self.number - 1

    def folder(self, artifact: Path) -> Path:
        return artifact / PARTS / f"{self.number}-of-{self.of}"


def part_at_work(artifact: Path, but: Part | None = None) -> Part | None:
    """Any that is alive. The caller holds the artifact's own lock, without which none begins or ends."""
    for folder in (artifact / PARTS).glob("[0-9]*-of-*[0-9]"):
        part = Part(*map(int, folder.name.split("-of-")))
        if part != but and Lock(part.folder(artifact) / LOCK).is_held():
            return part
    return None
