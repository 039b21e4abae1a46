"""Files that appear whole or not at all, on a disk or on a store."""

import hashlib
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from vltk.errors import VltkError
from vltk.store.paths import is_remote
from vltk.store.remote.path import StorePath
from vltk.store.scratch import staging_folder

PARTIAL_SUFFIX = ".partial"
UNFINISHED = ".unfinished"  # in a folder whose files are still arriving
MIRROR_SECONDS = 60


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary local path to write to. It takes the name `path` if the block ends without an error."""
    if is_remote(path):
        with staging_folder(path) as folder:
            yield folder / path.name
            cast(StorePath, path).upload(folder / path.name)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        # Without this, a power cut could leave the final name on an empty file.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """As `atomic`, for a folder of files that `is_vacant`. The block makes the folder."""
    if not is_remote(path):
        with (_filled if path.is_dir() else _renamed)(path) as whole:
            yield whole
        return
    with staging_folder(path) as folder:
        yield folder / "whole"
        write_text(path / UNFINISHED, "The files here have not all arrived.\n")
        for file in sorted((folder / "whole").iterdir()):
            cast(StorePath, path / file.name).upload(file)
        (path / UNFINISHED).unlink()


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        yield Path(scratch, "whole")
        Path(scratch, "whole").replace(path)


@contextmanager
def _filled(path: Path) -> Iterator[Path]:
    """A folder that exists is not replaced, since a shell may stand in it, or it may be a mounted volume."""
    scratch = path / UNFINISHED
    was_cut_short = scratch.exists()
    scratch.mkdir(exist_ok=True)
    shutil.rmtree(whole := scratch / "whole", ignore_errors=True)
    try:
        yield whole
    except BaseException:
        shutil.rmtree(whole if was_cut_short else scratch, ignore_errors=True)
        raise
    for file in sorted(whole.iterdir()):
        file.replace(path / file.name)
    shutil.rmtree(scratch)


def is_vacant(folder: Path) -> bool:
    return not folder.is_file() and (not any(folder.glob("*")) or (folder / UNFINISHED).exists())


@contextmanager
def mirrored(folder: Path) -> Iterator[Path]:
    """A local folder for another library to write in, whose files reach `folder` from time to time."""
    if not is_remote(folder):
        folder.mkdir(exist_ok=True)
        yield folder
        return
    sent: dict[Path, int] = {}
    ended = threading.Event()

    def send() -> None:
        for file in local.rglob("*"):
            with suppress(FileNotFoundError):
                if (
                    file.is_file()
                    and not file.is_symlink()
                    and sent.get(file) != (size := file.stat().st_size)
                ):
                    copy(file, folder / file.relative_to(local).as_posix())  # a copy does not grow meanwhile
                    sent[file] = size

    def keep_sending() -> None:
        while not ended.wait(MIRROR_SECONDS):
            with suppress(VltkError):
                send()

    with staging_folder(folder) as local:
        (sender := threading.Thread(target=keep_sending, daemon=True)).start()
        try:
            yield local
        finally:
            ended.set()
            sender.join()
            send()


@contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """The file itself, or else a local copy of it, for a library that opens files by name."""
    if not is_remote(path):
        yield path
        return
    with staging_folder(path) as folder:
        _pour(path, folder / path.name)
        yield folder / path.name


def copy(source: Path, target: Path) -> None:
    with atomic(target) as partial:
        _pour(source, partial)


def _pour(source: Path, local: Path) -> None:
    with source.open("rb") as theirs, local.open("wb") as ours:
        shutil.copyfileobj(theirs, ours, 2**20)


def remove_folder(folder: Path) -> None:
    if is_remote(folder):
        for path in folder.rglob("*"):
            path.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
