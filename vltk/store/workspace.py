"""The workspace: where artifacts go by default, and which one the last stage worked on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from vltk.store.artifact import Artifact
from vltk.store.files import write_text
from vltk.store.manifest import MANIFEST
from vltk.store.paths import follow, locate, reference

LAST = ".last"

_is_pinned = ContextVar("is_pinned", default=False)


def home() -> Path:
    return locate(os.environ.get("VLTK_HOME") or "vltk-out")


def remember(folder: Path) -> None:
    if not _is_pinned.get():
        write_text(home() / LAST, reference(folder, home()))


@contextmanager
def pinned() -> Iterator[None]:
    """The stages that another stage runs do not become the last, so its command finds its input again."""
    token = _is_pinned.set(True)
    try:
        yield
    finally:
        _is_pinned.reset(token)


def last_artifact() -> Artifact | None:
    pointer = home() / LAST
    if not pointer.is_file():
        return None
    folder = follow(home(), pointer.read_text(encoding="utf-8")).resolve()
    return Artifact.peek(folder) if (folder / MANIFEST).is_file() else None


def artifacts() -> list[Artifact]:
    """The artifacts in the workspace, oldest first."""
    found = home().glob(f"*/{MANIFEST}") if home().is_dir() else ()  # a store may refuse, and should say so
    manifests = sorted(found, key=lambda path: path.stat().st_mtime)
    return [Artifact.peek(path.parent) for path in manifests]
