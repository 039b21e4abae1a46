"""Where things lie: on a disk, or on a store that fsspec reaches.

A place on a store is a `StorePath`, which stands in for a `Path` and is annotated as one. Nothing may hand it
to the operating system: `vltk.store.files` has the ways to write one, or to have it on the disk.
"""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from vltk.errors import UsageError
from vltk.store.remote.path import StorePath

PathLike = str | os.PathLike[str]

LOCAL = re.compile(r"(file|local)://(localhost(?=/))?", re.IGNORECASE)
PLAIN_URL = re.compile(r"[a-z][\w+.-]*://(?!.*://)", re.IGNORECASE)
WEB_URL = re.compile(r"https?://", re.IGNORECASE)
CREDENTIALS = re.compile(r"://[^/@:]*:(?!\d+/)[^@]*@|://[^?]*\?[^/]*=")


def as_path(name: PathLike) -> Path:
    """The path or the URL as it is written, with no link followed."""
    if "://" not in (text := os.fspath(name)):
        return Path(text).expanduser()
    if local := LOCAL.match(text):
        return Path(text[local.end() :]).expanduser()
    protocol = text.partition("://")[0]
    if WEB_URL.match(text):
        raise UsageError(
            f"An artifact cannot lie at a web address ({protocol}://): name a folder, or a store's URL "
            "such as s3://bucket/folder."
        )
    if CREDENTIALS.search(text):
        raise UsageError(
            f"This {protocol}:// URL has credentials or options in it, which manifests and logs would keep: "
            "give them in the environment, or in fsspec's configuration."
        )
    if not PLAIN_URL.match(text):
        raise UsageError(f"{text} is not a plain URL: write one such as s3://bucket/folder.")
    return cast(Path, StorePath.parse(text))


def locate(name: PathLike) -> Path:
    """The one absolute path of what the user named."""
    return as_path(name).resolve()


def for_artifact(path: Path) -> Path:
    """Arrow and safetensors take only paths in UTF-8."""
    if (shown := str(path).encode(errors="replace").decode()) != str(path):
        raise UsageError(f"The path {shown} is not in UTF-8: rename that folder, or choose another.")
    return path


def is_remote(path: object) -> bool:
    return isinstance(path, StorePath)


def store_of(path: object) -> str | None:
    """Its bucket or host, or None for a disk."""
    return path.root if isinstance(path, StorePath) else None


def reference(path: Path, folder: Path) -> str:
    """How `folder` records `path`: as a relative path where they can move together, or else as a URL."""
    if store_of(path) != store_of(folder):
        return str(path) if is_remote(path) else f"file://{path.as_posix()}"
    if is_remote(path):
        return posixpath.relpath(cast(StorePath, path).key, cast(StorePath, folder).key)
    return Path(os.path.relpath(path, folder)).as_posix()


def follow(folder: Path, recorded: str) -> Path:
    """The inverse of `reference`."""
    if "://" in recorded:
        return as_path(recorded)
    return folder / recorded if is_remote(folder) else Path(os.path.normpath(folder / recorded))


def matching(pattern: str) -> list[Path]:
    """What a shell would make of a path or a URL with wildcards."""
    if not glob.has_magic(pattern):
        return []
    if root := store_of(path := as_path(pattern)):
        return list(as_path(root).glob(str(path).removeprefix(f"{root}/")))
    return list(map(Path, glob.glob(str(path))))  # noqa: PTH207 - Path.glob takes no absolute pattern


def names_in(folder: Path) -> Iterator[str]:
    """Lazily, since there may be millions. A folder that may not be read, such as lost+found, has none."""
    if is_remote(folder):
        yield from (path.name for path in folder.glob("*"))
    elif os.access(folder, os.R_OK):
        with os.scandir(folder) as entries:
            yield from (entry.name for entry in entries)


def listed(given: PathLike | Iterable[PathLike]) -> list[Any]:
    """An argument that is one path or text, or several."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)
