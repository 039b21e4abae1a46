"""`fetch --engine img2dataset`, through the real img2dataset."""

import io
import socket
import ssl
import time
import urllib.request
from importlib.util import find_spec

import pytest
import trustme
from PIL import ExifTags, Image

from tests.servers import answer, in_turn, picture, redirect, serve, stream
from tests.stages.test_fetch import index, make_folder, shard_files, table
from vltk.download.policy import USER_AGENT
from vltk.errors import UsageError, VltkError
from vltk.stages.fetch import fetch, pictures
from vltk.store.artifact import Artifact

pytestmark = pytest.mark.skipif(not find_spec("img2dataset"), reason="needs the img2dataset extra")

OPTIONS = {"engine": "img2dataset", "allow_private": True, "workers": 1, "backoff": 0.01}


@pytest.fixture
def server():
    with serve({f"/{n}.jpg": picture(n) for n in range(120)}) as server:
        yield server


@pytest.fixture
def listed(server, tmp_path):
    """Each entry is a whole URL, or the stem of a picture on the server."""

    def write(*entries):
        urls = [entry if ":" in str(entry) else f"{server.url}/{entry}.jpg" for entry in entries]
        (tmp_path / "list.tsv").write_text("url\tcaption\n" + "".join(f"{url}\twords\n" for url in urls))
        return tmp_path / "list.tsv"

    return write


def test_it_writes_the_same_bytes_as_our_own_engine(vltk, server, listed, tmp_path):
    server.routes |= {"/moved.jpg": redirect("/0.jpg"), "/page.jpg": b"<html>"}
    urls = listed(*range(100), "moved", "page", "gone")
    ours = fetch(urls, allow_private=True, workers=1, output=tmp_path / "ours")
    vltk("fetch", urls, "--engine", "img2dataset", "--allow-private", "--workers", 2, "-o", tmp_path / "its")
    assert shard_files(tmp_path / "its") == shard_files(ours)
    assert Artifact.open(tmp_path / "its").manifest.options == Artifact.open(ours).manifest.options


def test_our_rules_hold(server, listed, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    secret = make_folder(tmp_path, {"secret.jpg": picture(0)}) / "secret.jpg"
    routes = {
        "located": (picture(1, exif=exif), None),
        "flaky": (in_turn(answer(500), answer(body=picture(2))), None),
        "barred": (picture(3), "robots"),
        "opted": (answer(body=picture(4), headers={"X-Robots-Tag": "noai"}), "opted_out"),
        "disk": (redirect(secret.as_uri()), "bad_url"),
        "loop": (redirect("/loop.jpg"), "redirect"),
        "drip": (stream(b"x", count=100, pause=0.1), "timeout"),
        "huge": (stream(bytes(10_000), count=100), "too_large"),
        "short": (stream(b"x", count=1, length=9), "connection"),
        "private": (answer(403), "forbidden"),
    }
    server.routes |= {f"/{name}.jpg": route for name, (route, _) in routes.items()}
    server.routes["/robots.txt"] = b"User-agent: vltk\nDisallow: /barred"
    path = fetch(listed(*routes, secret.as_uri()), timeout=1, max_bytes=99_999, **OPTIONS)
    *rows, from_disk = index(path)
    assert [row["failure"] for row in rows] == [failure for _, failure in routes.values()]
    assert from_disk["failure"] in ("bad_url", "bad_row") and "/barred.jpg" not in server.paths
    assert server.paths.count("/private.jpg") == 1
    assert {headers["User-Agent"] for _, headers, _ in server.requests} == {USER_AGENT}
    assert not Image.open(io.BytesIO(next(Artifact.open(path).shards[0].members("jpg"))[1])).getexif()


def test_private_addresses_are_refused_even_after_a_redirect(server, listed, monkeypatch):
    """The outside world is a proxy, which answers for a name that only it knows."""
    real = socket.getaddrinfo

    def look_up(host, *arguments, **options):
        if host == "outside.test":
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return real(host, *arguments, **options)

    routes = {"http://outside.test/a": picture(0), "http://outside.test/b": redirect(f"{server.url}/1.jpg")}
    with serve(routes) as proxy:
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        path = fetch(listed(*routes, 2), **OPTIONS | {"allow_private": False})
    assert [row["failure"] for row in index(path)] == [None, "private_address", "private_address"]
    assert server.requests == []


def test_certificates_are_verified(listed, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serve({"/a.jpg": picture(0)}, context) as secure:
        urls = listed(f"{secure.url}/a.jpg")
        with pytest.raises(VltkError, match="failed as tls"):
            fetch(urls, **OPTIONS)
        assert table(fetch(urls, ignore_ssl_certificate=True, output=tmp_path / "any", **OPTIONS), "captions")
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert table(fetch(urls, **OPTIONS), "captions")


def test_a_host_gets_its_limit_and_its_pause_and_either_engine_finishes_the_job(server, listed):
    server.routes |= {f"/{n}.jpg": answer(body=picture(n), delay=0.03) for n in range(12)}
    urls = listed(*range(20))
    fetch(urls, limit=12, per_host=2, **OPTIONS)
    assert server.most_at_once == 2
    server.routes |= {f"/{n}.jpg": answer(429, headers={"Retry-After": "3600"}) for n in range(12, 20)}
    path = fetch(urls, per_host=1, **OPTIONS)
    assert len(server.paths) == 13 and Artifact.open(path).manifest.counts["failures"] == {"rate_limited": 8}
    server.routes |= {f"/{n}.jpg": picture(n) for n in range(12, 20)}
    assert fetch(urls, allow_private=True, workers=1) == path and len(table(path, "captions")) == 20


def test_an_interruption_ends_its_transfers_at_once_and_leaves_urllib_as_it_was(server, listed, monkeypatch):
    server.routes["/drip.jpg"] = stream(b"x", count=300, pause=0.1)
    urls, opener = listed("drip", *range(40)), urllib.request._opener

    def interrupt(*arguments):
        interrupt.at = time.monotonic()
        raise KeyboardInterrupt

    monkeypatch.setattr(pictures, "prepare_image", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fetch(urls, **OPTIONS)
    assert time.monotonic() - interrupt.at < 15 and urllib.request._opener is opener


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(UsageError, match="for lists of URLs"):
        fetch("shapes", engine="img2dataset")
    with pytest.raises(UsageError, match="Unknown --engine"):
        fetch("shapes", engine="curl")
