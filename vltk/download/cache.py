"""The lists and archives of named datasets, downloaded once."""

import os
import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError

from filelock import FileLock

from vltk.download.policy import USER_AGENT
from vltk.errors import VltkError
from vltk.progress import ProgressBar, format_bytes
from vltk.sources.source import Download
from vltk.store.files import PARTIAL_SUFFIX, atomic

MEGABYTE = 1_000_000
STALL_SECONDS = 60


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vltk"
    return Path(os.environ.get("VLTK_CACHE") or default).expanduser()


def obtain(download: Download) -> Path:
    """The file's place in the cache. Its address is vltk's or the user's, so it may be a private one."""
    path = cache_folder() / download.name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        for leftover in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        try:
            if not path.exists():
                _download(download.url, path)
        except (URLError, HTTPException, ConnectionError, TimeoutError) as error:
            raise VltkError(
                f"{download.url} could not be downloaded ({getattr(error, 'reason', error)}): "
                "run the command again, or get the dataset's files another way and pass --from."
            ) from None
    return path


def _download(url: str, path: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": USER_AGENT})
    with urllib.request.build_opener().open(request, timeout=STALL_SECONDS) as response:
        if response.headers.get_content_type() == "text/html":
            raise URLError("the answer was a web page")
        size = response.length or 0
        if size > shutil.disk_usage(path.parent).free:
            raise VltkError(f"{path} needs {format_bytes(size)}: free some space, or set VLTK_CACHE.")
        bar = ProgressBar(f"Downloading {path.name}", -(-size // MEGABYTE) or None, "MB")
        with bar, atomic(path) as partial, partial.open("wb") as file:
            while chunk := response.read(MEGABYTE):
                file.write(chunk)
                bar.advance()
            if file.tell() < size:
                raise URLError("the transfer was cut short")
