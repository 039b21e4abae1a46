"""`--engine img2dataset`: its downloader and threads get the bytes, and hand them over untouched.

It calls `urlopen`, which would read any file or address, so a `Gate` stands in as urllib's opener.
"""

import io
import os
import queue
import threading
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.message import Message
from types import SimpleNamespace
from typing import Any
from urllib.response import addinfourl

import pyarrow as pa

from vltk.download.img2dataset.gate import Gate
from vltk.download.policy import ROBOT_NAME, Body, Crew, Failed, Policy
from vltk.errors import VltkError

THREADS = 64

Arrival = tuple[int, Body | Failed]


def download_all(urls: Sequence[str], policy: Policy, crew: Crew) -> Iterator[Arrival]:
    """Each URL's position, with its body or its failure, in the order in which they finish."""
    with crew.file.open("r+b", buffering=0) as pauses:
        yield from _arrivals(urls, Gate(policy, crew.size, pauses))


def _arrivals(urls: Sequence[str], gate: Gate) -> Iterator[Arrival]:
    arrivals: queue.Queue[Arrival | Exception] = queue.Queue(THREADS)
    opener = _Opener(urls, gate)

    def write(file: bytes | None, key: str, caption: None, meta: dict[str, Any]) -> None:
        position = int(key)
        if file is not None:
            arrivals.put((position, Body(file, opener.final_urls.pop(position, None))))
        elif isinstance(error := opener.errors.pop(position, RuntimeError(meta["error_message"])), Failed):
            arrivals.put((position, error))
        else:  # a bug, which img2dataset would book as a failed row
            arrivals.put(error)

    def run() -> None:
        try:
            _download(len(urls), write)
        except Exception as error:  # noqa: BLE001 - raised again by the caller's thread
            arrivals.put(error)

    thread = threading.Thread(target=run, daemon=True)
    with _installed(opener):
        thread.start()
        try:
            for _ in urls:
                if isinstance(arrival := arrivals.get(), Exception):
                    raise arrival
                yield arrival
        finally:
            gate.close()
            while thread.is_alive():
                with suppress(queue.Empty):
                    arrivals.get(timeout=0.02)


def _download(count: int, write: Callable[..., None]) -> None:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks PyPI for its version
    try:
        import fsspec
        from img2dataset.downloader import Downloader
        from img2dataset.resizer import Resizer
    except ImportError as error:  # 1.47 needs imghdr, which left Python in 3.13
        raise VltkError(
            f"img2dataset cannot be loaded ({error}): mend that, or leave --engine out."
        ) from error

    folder = f"memory://vltk-{threading.get_ident()}"
    # Stand-ins, which reach the gate however malformed the URLs are, and name nothing to any other opener.
    rows = pa.table({"url": [f"{ROBOT_NAME}:{position}" for position in range(count)]})
    with fsspec.open(f"{folder}/rows", "wb") as file, pa.ipc.new_file(file, rows.schema) as writer:
        writer.write_table(rows)
    Downloader(
        sample_writer_class=lambda *settings: SimpleNamespace(write=write, close=lambda: None),
        resizer=Resizer(0, "no", False, disable_all_reencoding=True),
        thread_count=min(THREADS, count),
        save_caption=False,
        extract_exif=False,
        output_folder=folder,
        column_list=["url"],
        timeout=None,
        number_sample_per_shard=count,
        oom_shard_count=1,
        compute_hash=None,
        verify_hash_type=None,
        encode_format="jpg",
        retries=0,  # it would try even a 404 again
        user_agent_token=None,
        disallowed_header_directives=None,
    ).download_shard((0, f"{folder}/rows"))
    fsspec.filesystem("memory").rm(folder, recursive=True)


class _Opener(urllib.request.OpenerDirector):
    """Keeps what img2dataset drops: where redirects led, and the class of a failure."""

    def __init__(self, urls: Sequence[str], gate: Gate) -> None:
        super().__init__()
        self._urls, self._gate = urls, gate
        self.final_urls: dict[int, str | None] = {}
        self.errors: dict[int, Exception] = {}

    def open(self, fullurl: Any, data: Any = None, timeout: Any = None) -> Any:
        if getattr(fullurl, "type", None) != ROBOT_NAME:  # some other part of the user's program
            return urllib.request.build_opener().open(fullurl, data, timeout)
        position = int(fullurl.selector)
        try:
            body = self._gate.get(self._urls[position])
        except Exception as error:
            self.errors[position] = error
            raise
        self.final_urls[position] = body.final_url
        return addinfourl(io.BytesIO(body.data), Message(), fullurl.full_url)


@contextmanager
def _installed(opener: urllib.request.OpenerDirector) -> Iterator[None]:
    earlier: Any = getattr(urllib.request, "_opener", None)
    urllib.request.install_opener(opener)
    try:
        yield
    finally:
        urllib.request.install_opener(earlier)
