"""The workspace: where artifacts go by default, and which one the last stage worked on."""

import os
from pathlib import Path

from vltk.store.artifact import Artifact, local_path
from vltk.store.files import write_text
from vltk.store.manifest import MANIFEST

LAST = ".last"


def home() -> Path:
    return local_path(os.environ.get("VLTK_HOME") or "vltk-out")


def remember(folder: Path) -> None:
    write_text(home() / LAST, os.path.relpath(folder, home()))


def last_artifact() -> Artifact | None:
    pointer = home() / LAST
    if not pointer.is_file():
        return None
    folder = (home() / pointer.read_text(encoding="utf-8")).resolve()
    return Artifact.peek(folder) if (folder / MANIFEST).is_file() else None


def artifacts() -> list[Artifact]:
    """The artifacts in the workspace, oldest first."""
    manifests = sorted(home().glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime)
    return [Artifact.peek(path.parent) for path in manifests]
