"""The lists and archives of named datasets, downloaded once, however often the transfer is cut."""

import hashlib
import os
import shutil
import ssl
import urllib.request
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError, URLError

from filelock import FileLock, Timeout

from vltk.download.policy import USER_AGENT
from vltk.errors import VltkError
from vltk.progress import ProgressBar, format_bytes, say
from vltk.sources.source import Download
from vltk.store.files import write_text

MEGABYTE = 1_000_000
STALL_SECONDS = 60
NETWORK_ERRORS = (URLError, HTTPException, ConnectionError, TimeoutError, ssl.SSLError, ValueError)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vltk"
    return Path(os.environ.get("VLTK_CACHE") or default).expanduser()


def obtain(download: Download) -> Path:
    """The file's place in the cache. Its address is vltk's or the user's, so it may be a private one."""
    path = cache_folder() / download.name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process, which is downloading {path.name}.")
        held = lock.acquire()
    with held:
        if not path.exists():
            Transfer(download, path).complete()
    return path


class Transfer:
    """The bytes so far lie beside `path`, with the server's name for the version that they are of."""

    def __init__(self, download: Download, path: Path) -> None:
        self._download, self._path = download, path
        self._part, self._version = (path.with_name(f"{path.name}.{end}") for end in ("part", "version"))

    def complete(self) -> None:
        most = self._size()
        while True:
            try:
                self._receive_the_rest()
                break
            except NETWORK_ERRORS as error:
                if self._size() <= most:  # only a try that got further earns another
                    raise self._error(
                        f"could not be downloaded ({getattr(error, 'reason', error)})"
                    ) from None
                most = self._size()
        with self._part.open("r+b") as file:
            os.fsync(file.fileno())
            md5 = self._download.md5
            is_right = not md5 or hashlib.file_digest(file, "md5").hexdigest() == md5
        self._version.unlink(missing_ok=True)
        if not is_right:
            self._part.unlink()
            raise self._error("does not have its published checksum")
        self._part.replace(self._path)

    def _size(self) -> int:
        return self._part.stat().st_size if self._part.exists() else 0

    def _error(self, what: str) -> VltkError:
        return VltkError(
            f"{self._download.url} {what}: run the command again, or get the dataset's files another way "
            "and pass --from."
        )

    def _receive_the_rest(self) -> None:
        response, start = self._open()
        with response:
            if response.headers.get_content_type() == "text/html":
                raise URLError("the answer was a web page")
            left = response.length or 0
            if left > shutil.disk_usage(self._path.parent).free:
                raise VltkError(
                    f"{self._path} needs {format_bytes(left)} more: free some space, or set VLTK_CACHE."
                )
            total = (start + left) // MEGABYTE if left else None
            bar = ProgressBar(f"Downloading {self._path.name}", total, "MB", start // MEGABYTE)
            with bar, self._part.open("ab" if start else "wb") as file:
                write_text(self._version, _version_of(response))
                while chunk := response.read1(MEGABYTE):
                    file.write(chunk)
                    file.flush()
                    bar.advance(file.tell() // MEGABYTE - bar.done)
                if file.tell() < start + left:
                    raise URLError("the transfer was cut short")

    def _open(self) -> tuple[HTTPResponse, int]:
        """An answer, and the byte at which it starts. Halves of two versions must never be joined."""
        version = self._version.read_text(encoding="utf-8") if self._version.exists() else ""
        if self._size() and (version or self._download.md5):
            start = self._size() - 1  # so that the range is not empty, even if all had come
            try:
                response = self._request(Range=f"bytes={start}-")
            except HTTPError as error:
                if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
            else:
                if response.status == HTTPStatus.OK:
                    return response, 0
                is_the_rest = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
                if is_the_rest and (self._download.md5 or _version_of(response) == version):
                    os.truncate(self._part, start)
                    return response, start
                response.close()
        return self._request(), 0

    def _request(self, **headers: str) -> HTTPResponse:
        request = urllib.request.Request(self._download.url, headers={"User-Agent": USER_AGENT, **headers})
        return urllib.request.build_opener().open(request, timeout=STALL_SECONDS)


def _version_of(response: HTTPResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
