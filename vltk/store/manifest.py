"""`vltk.json`: what an artifact is, what made it, and whether it is complete."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from vltk import __version__
from vltk.errors import VltkError
from vltk.store.files import write_text

MANIFEST = "vltk.json"
FORMAT_VERSION = 2
UNNAMED_INPUT = "<input>"  # ends a command that found its own input, which may have moved since

Kind = Literal["dataset", "features", "model", "scores", "comparison"]
SHARDED_KINDS = ("dataset", "features")


@dataclass(frozen=True)
class Input:
    """An artifact that another was made from, as it was then."""

    path: str  # relative to the artifact that holds this record, or a URL if that is on another store
    kind: Kind
    revision: int
    fingerprint: str


@dataclass
class Manifest:
    kind: Kind
    options: dict[str, Any]  # all that decides the result: a rerun must bring the same
    inputs: list[Input] = field(default_factory=list)
    complete: bool = False
    revisions: list[int] = field(default_factory=list)  # revision r is the first revisions[r - 1] shards
    counts: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # what the stage found or chose, for later readers
    files: dict[str, str] = field(default_factory=dict)  # name to SHA-256, for kinds that have no shards
    command: str | None = None
    format_version: int = FORMAT_VERSION
    vltk_version: str = __version__

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise VltkError(f"{folder} is in format {fields['format_version']}: upgrade vltk to read it.")
            return cls(**fields | {"inputs": [Input(**record) for record in fields["inputs"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise VltkError(
                f"{path} is damaged ({error}): restore it, or make the artifact again."
            ) from error

    def write(self, folder: Path) -> None:
        write_text(folder / MANIFEST, json.dumps(asdict(self), indent=2) + "\n")
