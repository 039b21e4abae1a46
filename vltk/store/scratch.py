"""Room for the large files that a stage works on, which the system's temporary folder may hold in memory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_folder(artifact: Path) -> Iterator[Path]:
    """A local folder for the artifact's one writer. What a killed run left in it is cleared."""
    folder = artifact / ".scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
