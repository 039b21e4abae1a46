"""Downloading one large file, however often the transfer is cut."""

import hashlib
import os
import shutil
import ssl
import urllib.request
from functools import lru_cache
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError, URLError

from vltk.download.policy import USER_AGENT
from vltk.errors import VltkError
from vltk.progress import ProgressBar, format_bytes
from vltk.sources.downloads import Download
from vltk.store.files import write_text

MEGABYTE = 1_000_000
STALL_SECONDS = 60
NETWORK_ERRORS = (URLError, HTTPException, ConnectionError, TimeoutError, ssl.SSLError, ValueError)


def request(download: Download, **headers: str) -> HTTPResponse:
    """The address is vltk's or the user's, so it may be a private one."""
    asked = urllib.request.Request(download.address, headers={"User-Agent": USER_AGENT, **headers})
    secure = urllib.request.HTTPSHandler(context=_tls(os.environ.get("SSL_CERT_FILE")))
    return urllib.request.build_opener(secure).open(asked, timeout=STALL_SECONDS)


@lru_cache(1)
def _tls(certificates: str | None) -> ssl.SSLContext:
    """Loading the certificates takes longer than receiving a photo."""
    return ssl.create_default_context()


def failure(download: Download, cause: object) -> VltkError:
    return VltkError(
        f"{download.address} could not be downloaded ({getattr(cause, 'reason', cause)}): run the command "
        "again, or get the dataset's files another way and pass --from."
    )


class Transfer:
    """The bytes so far lie beside `path`, with the server's name for the version that they are of."""

    def __init__(self, download: Download, path: Path) -> None:
        self._download, self._path = download, path
        self._part, self._version = (path.with_name(f"{path.name}.{end}") for end in ("part", "version"))
        self._checksum = download.sha256 or download.md5

    def complete(self) -> None:
        most = self._size()
        while True:
            try:
                self._receive_the_rest()
                break
            except NETWORK_ERRORS as error:
                if self._size() <= most:  # only a try that got further earns another
                    raise failure(self._download, error) from None
                most = self._size()
        with self._part.open("r+b") as file:
            os.fsync(file.fileno())
            kind = "sha256" if self._download.sha256 else "md5"
            is_right = not self._checksum or hashlib.file_digest(file, kind).hexdigest() == self._checksum
        self._version.unlink(missing_ok=True)
        if not is_right:
            self._part.unlink()
            raise failure(self._download, "it does not have its published checksum")
        self._part.replace(self._path)

    def _size(self) -> int:
        return self._part.stat().st_size if self._part.exists() else 0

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
        if self._size() and (version or self._checksum):
            start = self._size() - 1  # so that the range is not empty, even if all had come
            try:
                response = request(self._download, Range=f"bytes={start}-")
            except HTTPError as error:
                if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
            else:
                if response.status == HTTPStatus.OK:
                    return response, 0
                is_the_rest = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
                if is_the_rest and (self._checksum or _version_of(response) == version):
                    os.truncate(self._part, start)
                    return response, start
                response.close()
        return request(self._download), 0


def _version_of(response: HTTPResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
