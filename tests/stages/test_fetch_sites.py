"""yt-dlp's real generic extractor, on loopback servers."""

import re
import threading
from contextlib import contextmanager

import pytest

from tests.numbered import run_ffmpeg, with_tone, write_numbered
from tests.servers import answer, redirect, serve, stream
from tests.stages.test_fetch_videos import failures, listed, numbers_in, samples, table
from vltk.download.img2dataset import gate
from vltk.errors import VltkError
from vltk.stages.fetch import engines, fetch
from vltk.store.artifact import Artifact

pytest.importorskip("yt_dlp")

VTT = b"WEBVTT\n\n00:01.000 --> 00:01.500\nhello\n"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One video as a file, as HLS, and as DASH with its sound apart."""
    folder = tmp_path_factory.mktemp("site")
    film = with_tone(write_numbered(folder / "h264.mp4", range(50)), folder / "a.mp4", 2)
    run_ffmpeg("-i", film, "-c", "copy", "-hls_time", 1, "-hls_playlist_type", "vod", folder / "hls.m3u8")
    run_ffmpeg("-i", film, "-c", "copy", "-seg_duration", 1, "-f", "dash", folder / "dash.mpd")
    return {f"/{path.name}": path.read_bytes() for path in folder.iterdir()}


def page(*sources, track=""):
    videos = "".join(f'<video><source src="{source}">{track}</video>' for source in sources)
    return answer(
        body=f"<html><title>../../x</title>{videos}</html>".encode(), headers={"Content-Type": "text/html"}
    )


def playlist(segment, key=""):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n{key}\n#EXTINF:2,\n{segment}\n#EXT-X-ENDLIST\n".encode()


def test_pages_give_their_videos_and_subtitles(tmp_path, files):
    track = '<track kind="subtitles" srclang="en" src="/en.vtt">'
    pages = {"/file": page("/a.mp4", track=track), "/hls": page("/hls.m3u8"), "/dash": page("/dash.mpd")}
    with serve(files | pages | {"/en.vtt": VTT}) as server:
        source = listed(tmp_path / "a.csv", "url", [[server.url + name] for name in pages])
        with pytest.raises(VltkError, match="pass --engine yt-dlp"):
            fetch(source, media="video", allow_private=True, workers=1)
        path = fetch(source, engine="yt-dlp", allow_private=True, workers=1)
    stored = samples(path)
    assert stored[0]["video"] == files["/a.mp4"]
    assert [(numbers_in(row["video"]), row["has_sound"]) for row in stored] == [(list(range(50)), True)] * 3
    assert table(path, "subtitles", "text", "start", "end") == [("hello", 1, 1.5)]


def test_a_known_site_needs_no_option_and_its_clips_one_download(tmp_path, files, monkeypatch):
    track = '<track kind="subtitles" srclang="en" src="/en.vtt">'
    with serve(files | {"/watch": page("/a.mp4", track=track), "/en.vtt": VTT}) as server:
        monkeypatch.setattr(engines, "SITE", re.compile(f"{server.url}/watch"))
        rows = [
            (f"{server.url}/watch", 0, 0.8),
            (f"{server.url}/h264.mp4", 0, 1),
            (f"{server.url}/watch", 0.8, 2),
        ]
        path = fetch(listed(tmp_path / "a.csv", "video_url,start,end", rows), allow_private=True, workers=1)
    assert [numbers_in(row["video"])[0] for row in samples(path)] == [0, 20, 0]
    assert table(path, "subtitles", "text", "start", "end") == [("hello", 0.2, 0.7)]
    assert server.paths.count("/a.mp4") == 1


def test_each_bad_page_costs_its_row(tmp_path, files):
    pages = {
        "/good": page("/a.mp4"),
        "/empty": page(),
        "/two": page("/a.mp4", "/h264.mp4"),
        "/gone": page("/gone.mp4"),
        "/flood": stream(b"<html>" * 20_000, count=10**9),
        "/drip": page("/drip.mp4"),
        "/secret": page("/a.mp4"),
    }
    rest = {
        "/robots.txt": b"User-agent: *\nDisallow: /secret",
        "/drip.mp4": stream(b"x", count=10**9, pause=0.05),
    }
    with serve(files | pages | rest) as server:
        source = listed(tmp_path / "a.csv", "url", [[server.url + name] for name in pages])
        path = fetch(source, engine="yt-dlp", allow_private=True, workers=1, timeout=6, max_bytes=2_000_000)
    assert failures(path) == dict.fromkeys(
        ("site_error", "not_video", "not_found", "too_large", "timeout", "robots"), 1
    )


class Public(str):
    """The address of our own server, when it is reached by the name that stands for a stranger's site."""


@contextmanager
def private_server(routes):
    """It counts connections, whatever their protocol."""
    with serve(routes) as server:
        server.was_reached = threading.Event()
        server.verify_request = lambda *_: server.was_reached.set() or True
        yield server


def test_a_page_cannot_lead_to_the_private_network_or_the_disk(tmp_path, files, monkeypatch):
    monkeypatch.setattr(
        gate, "_look_up", lambda host: [(Public if host == "localhost" else str)("127.0.0.1")]
    )
    monkeypatch.setattr(gate, "is_public", lambda address: isinstance(address, Public))
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    (tmp_path / "own.mp4").write_bytes(files["/a.mp4"])
    own = (tmp_path / "own.mp4").as_uri()
    with private_server(files) as private, serve(files) as site:
        inside = f"{private.url}/a.mp4"
        for_ffmpeg = f'#EXT-X-KEY:METHOD=SAMPLE-AES,URI="{inside}"'  # yt-dlp would hand this playlist over
        pages = {
            "/good": page("/a.mp4"),
            "/redirect": redirect(inside),
            "/source": page(inside),
            "/source-redirect": page("/moved.mp4"),
            "/subtitles": page(
                "/a.mp4", track=f'<track kind="subtitles" srclang="en" src="{private.url}/a.vtt">'
            ),
            "/segment.m3u8": playlist(f"{private.url}/hls0.ts"),
            "/key.m3u8": playlist("/hls0.ts", f'#EXT-X-KEY:METHOD=AES-128,URI="{inside}"'),
            "/ffmpeg.m3u8": playlist(f"{private.url}/hls0.ts", for_ffmpeg),
            "/ftp": page(inside.replace("http", "ftp")),
            "/rtmp": page(inside.replace("http", "rtmp")),
            "/file": page(own),
            "/file-redirect": redirect(own),
            "/file.m3u8": playlist(own),
        }
        site.routes |= pages | {"/moved.mp4": redirect(inside)}
        urls = [*(f"http://localhost:{site.server_port}{name}" for name in pages), inside, own]
        path = fetch(listed(tmp_path / "a.csv", "url", zip(urls)), engine="yt-dlp", workers=1, retries=0)
        assert [row["url"] for row in samples(path)] == urls[:1]
        assert not private.was_reached.is_set()
        classes = Artifact.open(path).index(["failure"])["failure"].to_pylist()
        assert classes[1:6] == ["private_address"] * 5
        fetch(tmp_path / "a.csv", engine="yt-dlp", workers=1, limit=2, allow_private=True)
        assert private.was_reached.is_set()
