import hashlib
import random
import subprocess
import sys
import time

import pytest

from tests.servers import answer, in_turn, redirect, serve
from vltk.download.cache import obtain
from vltk.errors import VltkError
from vltk.sources.source import Download

DATA, OTHER = (random.Random(seed).randbytes(3000) for seed in (0, 1))
MD5 = hashlib.md5(DATA).hexdigest()


def file(data=DATA, *, tag='"1"', ranges=True, cut_after=None, stall=0):
    """A route like a file server's, which may stop after `cut_after` bytes."""

    def route(handler):
        start = int(handler.headers.get("Range", "bytes=0-")[6:-1]) if ranges else 0
        if start >= len(data):
            return answer(416)(handler)
        handler.send_response(206 if start else 200)
        if start:
            handler.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        if tag:
            handler.send_header("ETag", tag)
        handler.send_header("Content-Length", str(len(data) - start))
        handler.end_headers()
        handler.wfile.write(data[start:][:cut_after])
        time.sleep(stall)
        handler.close_connection = True
        return None

    return route


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("VLTK_CACHE", str(tmp_path))
    with serve({"/a.zip": redirect("/blob")}) as server:
        yield server


def get(server, md5=None):
    return obtain(Download(f"{server.url}/a.zip", "a.zip", md5)).read_bytes()


def ranges(server):
    return [headers["Range"] for path, headers, _ in server.requests if path == "/blob"]


@pytest.mark.parametrize(("tag", "md5"), [('"1"', None), (None, MD5)])
def test_a_transfer_that_keeps_being_cut_goes_on_from_where_it_was(server, tmp_path, tag, md5):
    server.routes["/blob"] = file(tag=tag, cut_after=1200)
    assert get(server, md5) == get(server, md5) == DATA
    assert ranges(server) == [None, "bytes=1199-", "bytes=2398-"]
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["a.zip"]


def test_a_killed_download_loses_nothing(server, tmp_path):
    server.routes["/blob"] = in_turn(file(cut_after=2000, stall=30), file())
    code = f"from vltk.download.cache import *; obtain(Download('{server.url}/a.zip', 'a.zip'))"
    process, part = subprocess.Popen([sys.executable, "-c", code]), tmp_path / "a.zip.part"
    while process.poll() is None and not (part.exists() and part.stat().st_size == 2000):
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert get(server) == DATA
    assert ranges(server) == [None, "bytes=1999-"]


@pytest.mark.parametrize(
    ("tag", "then", "expected"),
    [
        ('"1"', file(OTHER, tag='"2"'), OTHER),
        ('"1"', file(OTHER[:10], tag='"2"'), OTHER[:10]),
        (None, file(OTHER, tag=None), OTHER),
        ('"1"', file(ranges=False), DATA),
    ],
    ids=["changed", "shrunk", "no version", "no ranges"],
)
def test_what_cannot_be_continued_starts_again(server, tag, then, expected):
    server.routes["/blob"] = in_turn(file(tag=tag, cut_after=1000), then)
    assert get(server) == expected


def test_a_server_that_never_gets_further_is_given_up(server):
    server.routes["/blob"] = file(ranges=False, cut_after=1000)
    with pytest.raises(VltkError, match="cut short"):
        get(server)
    assert len(ranges(server)) == 2


def test_a_wrong_checksum_is_refused_and_not_kept(server):
    server.routes["/blob"] = in_turn(file(OTHER), file())
    with pytest.raises(VltkError, match="published checksum"):
        get(server, MD5)
    assert get(server, MD5) == DATA


def test_an_endpoint_that_is_no_url_is_explained(server):
    with pytest.raises(VltkError, match="unknown url type"):
        obtain(Download("mirror/a.zip", "a.zip"))
