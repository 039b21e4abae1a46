"""Room for the large files that a stage works on, which the system's temporary folder may hold in memory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from vltk.store.paths import is_remote
from vltk.store.remote.claims import local_folder
from vltk.store.remote.path import StorePath


@contextmanager
def scratch_folder(artifact: Path) -> Iterator[Path]:
    """A local folder for the artifact's one writer. What a killed run left in it is cleared."""
    if is_remote(artifact):
        with staging_folder(artifact) as folder:
            yield folder
        return
    folder = artifact / ".scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staging_folder(remote: Path) -> Iterator[Path]:
    """For what is on its way to or from a store. Under a claim, the next writer clears what a kill left."""
    claim = cast(StorePath, remote).claim
    parent = local_folder(claim) if claim and local_folder(claim).is_dir() else None
    with TemporaryDirectory(prefix="vltk-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)
