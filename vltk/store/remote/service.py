"""Requests to a store, by URL. A failure that may pass is tried again, and any other is explained."""

import errno
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from vltk.errors import UsageError, VltkError

CONNECTIONS = 32
PATIENCE_SECONDS = 120
FIRST_PATIENCE_SECONDS = 3  # a store that has never answered most likely has a wrong address
LONGEST_PAUSE_SECONDS = 10
S3 = ("s3", "s3a")
# These have buckets and no folders, and show an upload only once it is whole.
OBJECT_STORES = (*S3, "gs", "gcs", "az", "abfs", "abfss", "oss")
PART_BYTES, PARTS_AT_ONCE = 16 * 2**20, 4  # their product is held in memory
TIME_FIELDS = ("LastModified", "mtime", "last_modified", "created")
ROOT = re.compile(r"([^:]+)://[^/]*")

Item = TypeVar("Item")
Result = TypeVar("Result")


class StoreError(VltkError):
    """The store failed, which says nothing about the files in it."""


class Refused(StoreError):
    """It answered, and said no."""


class Entry(NamedTuple):
    """What a store says of a file, under the names that `os.stat` gives it."""

    st_size: int
    st_mtime: float  # by the store's clock, or 0 if it has none
    version: str  # changes with the content
    is_dir: bool

    @property
    def st_mtime_ns(self) -> int:
        return round(self.st_mtime * 1e9)

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Entry":
        when = next(filter(None, map(info.get, TIME_FIELDS)), 0)
        seconds = when.timestamp() if isinstance(when, datetime) else float(when)
        size, tag = info.get("size") or 0, info.get("ETag") or info.get("etag") or seconds
        return cls(size, seconds, f"{size}:{tag}", info["type"] == "directory")


class _Service:
    """One bucket, or one host."""

    def __init__(self, root: str, protocol: str) -> None:
        self.root, self.protocol, self.patience = root, protocol, FIRST_PATIENCE_SECONDS
        self.files = self._connect()
        if protocol in OBJECT_STORES:
            try:
                with suppress(Refused):  # a user may be allowed into only one of its folders
                    self.ask(root, self.files.info)
            except FileNotFoundError:
                raise StoreError(f"There is no bucket {root}: check its name, or create it.") from None

    def _connect(self) -> Any:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if self.protocol in S3:
            ours = {"max_pool_connections": 2 * CONNECTIONS, "retries": {"total_max_attempts": 1}}
            theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options |= {"config_kwargs": ours | theirs, "max_concurrency": 1}
        try:
            fsspec.get_filesystem_class(self.protocol)
        except ValueError:
            raise UsageError(f"fsspec knows no store called {self.protocol}://: check the URL.") from None
        except ImportError as error:
            cure = "install vltk's extra `s3`, or `pip install s3fs`" if self.protocol in S3 else error
            raise UsageError(
                f"{self.protocol}:// needs a package that is missing: {str(cure).rstrip('.')}."
            ) from error
        return self.ask(self.root, lambda _: fsspec.url_to_fs(self.root, **options)[0], is_contact=False)

    def ask(self, url: str, request: Callable[[str], Result], is_contact: bool = True) -> Result:
        path = self.files._strip_protocol(url) if is_contact else url
        pause, deadline = 0.1, None
        while True:
            try:
                result = request(path)
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
            except Exception as error:  # each store's library has errors of its own
                deadline = deadline or time.monotonic() + self.patience
                if (explained := self._explain(url, error, time.monotonic() > deadline)) is not None:
                    raise explained from error
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            else:
                self.patience = PATIENCE_SECONDS if is_contact else self.patience
                return result

    def _explain(self, url: str, error: Exception, is_late: bool) -> StoreError | None:
        """None if it is worth another try."""
        cause = re.sub(r"(?<=://)[^/\s]*@", "", str(error)).rstrip(".") or type(error).__name__
        credentials, address = "its settings for fsspec", "its address"
        if self.protocol in S3:
            credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE,"
            address = "AWS_ENDPOINT_URL"
        if isinstance(error, PermissionError) or re.search("Credential|Profile|Auth", type(error).__name__):
            return Refused(f"Access to {url} was refused ({cause}): check {credentials} and your rights.")
        is_wrong = isinstance(error, ValueError | TypeError | NotImplementedError | NotADirectoryError)
        if is_wrong or getattr(error, "errno", 0) == errno.EINVAL or "Validation" in type(error).__name__:
            return StoreError(f"{url} cannot be used ({cause}): check the URL and {address}.")
        if is_late:
            return StoreError(
                f"{url} cannot be reached ({cause}): check {address} and the network, "
                "and run the same command again."
            )
        return None


@cache
def _service_at(root: str, protocol: str, process: int) -> _Service:
    """A forked process cannot use its parent's connections."""
    return _Service(root, protocol)


def _service(url: str) -> _Service:
    root = ROOT.match(url)
    assert root
    return _service_at(root[0], root[1], os.getpid())


def entry(url: str) -> Entry:
    service = _service(url)
    return Entry.of(service.ask(url, service.files.info))


def listing(url: str, deep: bool = False) -> dict[str, Entry]:
    """By URL: what lies in a folder, or every file at any depth."""
    service = _service(url)

    def request(path: str) -> dict[str, Entry]:
        found = (
            service.files.find(path, detail=True).values() if deep else service.files.ls(path, detail=True)
        )
        start = len(path.strip("/"))
        names = ((info["name"].strip("/")[start:].lstrip("/"), info) for info in found)
        return {f"{url}/{name}": Entry.of(info) for name, info in names if name}

    try:
        return service.ask(url, request)
    except FileNotFoundError:
        return {}


def read_whole(url: str) -> bytes:
    service = _service(url)
    return service.ask(url, service.files.cat_file)


def read(url: str, start: int, stop: int) -> bytes:
    """A short answer is followed up from where it broke off, unless the store says that the file ends."""
    service, data = _service(url), b""

    def request(path: str) -> bytes:
        nonlocal data
        data += service.files.cat_file(path, start=start + len(data), end=stop)
        if start + len(data) > stop:
            raise NotImplementedError("it does not serve ranges")
        if start + len(data) < stop and start + len(data) < service.files.size(path):
            raise ConnectionError("its answer broke off")
        return data

    return service.ask(url, request)


def write(url: str, content: Path | bytes) -> None:
    """A file that is copied from the disk appears whole or not at all."""
    service = _service(url)
    files = service.files

    def put(path: str) -> None:
        if isinstance(content, bytes):
            files.pipe_file(path, content)
        elif service.protocol in S3:
            _put_in_parts(files, content, path)
        else:
            files.put_file(str(content), path)

    def put_aside(path: str) -> None:
        folder, _, name = path.rpartition("/")
        files.makedirs(folder, exist_ok=True)
        put(partial := f"{folder}/.{name}.{uuid.uuid4().hex}.partial")
        files.mv(partial, path)

    service.ask(url, put if service.protocol in OBJECT_STORES else put_aside)


def _put_in_parts(files: Any, local: Path, path: str) -> None:
    """Even a small file: some servers keep what has arrived of a plain upload that breaks off."""
    if local.stat().st_size >= 2 * PART_BYTES:  # s3fs then does so by itself
        files.put_file(str(local), path, chunksize=PART_BYTES, max_concurrency=PARTS_AT_ONCE)
        return
    with files.open(path, "wb", autocommit=False) as file:
        file.write(local.read_bytes())
    file.commit()


def remove(url: str) -> None:
    service = _service(url)
    with suppress(FileNotFoundError):
        service.ask(url, service.files.rm_file)


def together(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """As `map`, but the round trips overlap."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, items))
