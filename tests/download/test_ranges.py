import random

import pytest

from tests.servers import in_turn, redirect, serve
from tests.sources.published import ranged, zipped
from vltk.download import ranges
from vltk.download.cache import obtain
from vltk.errors import VltkError
from vltk.sources.downloads import Download

FILES = {name: random.Random(name).randbytes(100_000) for name in ("a", "b/é", "c")}
ZIP = zipped(FILES)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("VLTK_CACHE", str(tmp_path))
    monkeypatch.setattr(ranges, "PAUSES", (0, 0, 0))
    with serve({"/a.zip": redirect("/blob"), "/blob": ranged(ZIP)}) as server:
        yield server


def remote(server):
    return obtain.members(Download(f"{server.url}/a.zip", "a.zip"))


def spans(server):
    asked = (headers["Range"] for path, headers, _ in server.requests if path == "/blob")
    return [tuple(map(int, span.removeprefix("bytes=").split("-"))) for span in asked]


def test_a_member_costs_one_request_for_its_own_bytes_and_only_once(server):
    assert remote(server).names() == list(FILES)
    assert sum(last + 1 - first for first, last in spans(server)) < 1000
    server.requests.clear()
    assert remote(server).read("b/é") == remote(server).read("b/é") == FILES["b/é"]
    [(first, last)] = spans(server)
    assert last - first < 101_000


def test_a_member_that_is_cut_goes_on_from_where_it_was(server):
    def cut(handler):
        handler.send_response(206)
        span = handler.headers["Range"].removeprefix("bytes=")
        handler.send_header("Content-Range", f"bytes {span}/{len(ZIP)}")
        handler.send_header("Content-Length", "100000")
        handler.end_headers()
        handler.wfile.write(ZIP[:30_000])
        handler.close_connection = True

    archive = remote(server)
    server.requests.clear()
    server.routes["/blob"] = in_turn(cut, ranged(ZIP))
    assert archive.read("a") == FILES["a"]
    assert [first for first, _ in spans(server)] == [0, 30_000]


@pytest.mark.parametrize("extra", [b"", b"longer"])
def test_an_archive_that_was_replaced_is_noticed_and_listed_again(server, extra):
    archive, changed = remote(server), FILES["a"][::-1] + extra
    server.routes["/blob"] = ranged(zipped(FILES | {"a": changed}))
    with pytest.raises(VltkError, match=r"has changed.*run the command again"):
        archive.read("a")
    assert remote(server).read("a") == changed


def test_a_server_that_has_gone_is_an_error_and_not_a_bad_photo(server):
    archive = remote(server)
    del server.routes["/blob"]
    with pytest.raises(VltkError, match="Not Found"):
        archive.read("a")
