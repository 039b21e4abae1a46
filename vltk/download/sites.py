"""Videos on sites, through yt-dlp. It finds and receives them, and a `Gate` makes every request for it."""

import errno
import io
import os
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from yt_dlp import YoutubeDL
from yt_dlp.downloader.dash import DashSegmentsFD
from yt_dlp.downloader.hls import HlsFD
from yt_dlp.downloader.http import HttpFD
from yt_dlp.networking import Request, Response
from yt_dlp.networking.common import RequestHandler
from yt_dlp.networking.exceptions import HTTPError, RequestError

from vltk.download.addresses import parse_url
from vltk.download.client import REDIRECTS
from vltk.download.headers import opt_out
from vltk.download.img2dataset.gate import Call, Gate, failure_of
from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.errors import VltkError
from vltk.media.containers import BadVideo
from vltk.media.isolation import call_isolated
from vltk.media.joining import join_tracks

PAGE_BYTES = 100_000_000  # of any answer that yt-dlp reads into memory: all but a video that is one file
SHORT_SIDE = 720
# Its other downloaders open connections of their own, or hand the URL to another program.
DOWNLOADERS = {"http": HttpFD, "https": HttpFD, "m3u8_native": HlsFD, "http_dash_segments": DashSegmentsFD}
USABLE = f"[protocol~='^({'|'.join(DOWNLOADERS)})$']"


class Visit:
    """The requests for one video, which share a deadline and a byte cap."""

    def __init__(self, gate: Gate, policy: Policy) -> None:
        self.gate, self.policy, self.connections = gate, policy, ExitStack()
        self.deadline, self.bytes_left = time.monotonic() + policy.timeout, policy.max_bytes
        self.bytes_an_answer = PAGE_BYTES
        self.failure: Failed | None = None  # yt-dlp keeps only its text

    def close(self) -> None:
        self.connections.close()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Failed as error:
            self.failure = error
            raise RequestError(str(error)) from None

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise Failed("timeout", f"not finished in {self.policy.timeout:g} s")

    def send(self, address: str, call: Call, cookies: Any) -> Response:
        url = parse_url(address)
        for _ in range(self.policy.max_redirects + 1):
            self.check_time()
            asked = urllib.request.Request(str(url), headers=call.headers)
            cookies.add_cookie_header(asked)
            connection = self.connections.enter_context(ExitStack())
            with_cookies = call._replace(headers=dict(asked.header_items()))
            answer = connection.enter_context(self.gate.ask(url, with_cookies, self.deadline))
            cookies.extract_cookies(answer, asked)
            if answer.status not in REDIRECTS or not (location := answer.getheader("Location")):
                if rule := opt_out(answer.headers.get_all("X-Robots-Tag", ())):
                    raise Failed("opted_out", f"X-Robots-Tag: {rule}")
                stream = io.BufferedReader(Answer(self, answer, connection))
                return Response(stream, str(url), answer.headers, answer.status)
            connection.close()
            url, before = parse_url(location, base=url), url
            if answer.status < 307 and call.method != "HEAD":
                call = Call("GET", call.headers)
            private = ("cookie", "authorization") if url.origin() != before.origin() else ()
            call = call._replace(headers={k: v for k, v in call.headers.items() if k.lower() not in private})
        raise Failed("redirect", f"more than {self.policy.max_redirects} redirects (--max-redirects)")


class Answer(io.RawIOBase):
    def __init__(self, visit: Visit, response: HTTPResponse, connection: ExitStack) -> None:
        self._visit, self._response, self._connection, self._size = visit, response, connection, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        visit = self._visit
        with visit.noting_failure():
            try:
                count = self._response.readinto(buffer)
            except TimeoutError:
                raise Failed("timeout", "the answer stopped coming") from None
            except (OSError, HTTPException) as error:
                visit.check_time()
                raise Failed("connection", str(error)) from None
            visit.check_time()
            self._size, visit.bytes_left = self._size + count, visit.bytes_left - count
            if visit.bytes_left < 0 or self._size > visit.bytes_an_answer:
                most = visit.policy.max_bytes if visit.bytes_left < 0 else visit.bytes_an_answer
                raise Failed("too_large", f"more than {most:,} bytes")
            if not count:
                self._connection.close()
                if self._response.length:
                    raise Failed("connection", "the body ended early")
        return count


class Silence:
    """yt-dlp's logger. What matters comes back as an exception."""

    def debug(self, message: str) -> None: ...

    warning = error = debug


class Sites:
    """A worker's yt-dlp, which takes one video at a time."""

    def __init__(self, policy: Policy, crew: Crew, language: str | None) -> None:
        assert policy.spool
        self._policy, self._language, self._spool = policy, language, policy.spool
        self._pauses = crew.file.open("r+b", buffering=0)
        self._gate = Gate(policy, crew.size, self._pauses)
        self.visit = Visit(self._gate, policy)
        self._settings = {
            "logger": Silence(),
            "noprogress": True,
            "color": "never",
            "cachedir": False,
            "ffmpeg_location": str(self._spool / "none"),  # or it would give ffmpeg a stranger's URLs
            "format": f"bv*{USABLE}+ba{USABLE}/b{USABLE}/bv*{USABLE}",
            "format_sort": [f"res:{SHORT_SIDE}", "vcodec:h264", "acodec:aac"],
            "check_formats": False,
            "noplaylist": True,
            "playlist_items": "1:2",
            "lazy_playlist": True,
            "extractor_retries": 0,
            "retries": policy.retries,
            "fragment_retries": policy.retries,
            "skip_unavailable_fragments": False,
            "writesubtitles": bool(language),
            "writeautomaticsub": bool(language),
        }
        self._ydl = _guarded(self, self._settings)

    def close(self) -> None:
        self._gate.close()
        self._ydl.close()
        self._pauses.close()

    def get(self, url: str) -> Body | Failed:
        self.visit = Visit(self._gate, self._policy)
        try:
            with closing(self.visit), TemporaryDirectory(dir=self._spool) as folder:
                self._gate.admit(parse_url(url))
                return self._receive(_one_video(self._ydl.extract_info(url, download=False)), Path(folder))
        except (Failed, BadVideo) as error:
            return self.visit.failure or Failed(error.failure, str(error))
        except Exception as error:  # its site readers raise whatever a page leads them to
            if isinstance(error, VltkError):
                raise
            if _is_disk_fault(error):
                raise VltkError(f"{url} could not be saved ({error}): mend that and run again.") from error
            message = " ".join(str(error).removeprefix("ERROR: ").split())
            return self.visit.failure or Failed("site_error", message[:300])

    def _receive(self, video: dict[str, Any], folder: Path) -> Body:
        self.visit.failure = None  # a request that yt-dlp did without
        subtitles, paths = self._subtitles(video), []
        for number, track in enumerate(video.pop("requested_formats", None) or [video]):
            downloader = DOWNLOADERS[track["protocol"]](self._ydl, self._ydl.params)
            self.visit.bytes_an_answer = self._policy.max_bytes if type(downloader) is HttpFD else PAGE_BYTES
            paths.append(folder / f"track-{number}")
            if not downloader.download(str(paths[-1]), video | track)[0]:
                raise Failed("site_error", "yt-dlp cannot receive this kind of stream by itself")
        if len(paths) > 1:
            paths = [call_isolated(join_tracks, paths[0], paths[1], folder / "joined")]
        # By its descriptor alone, since its name goes with the folder.
        with paths[0].open("rb") as named:
            return Body(b"", file=open(os.dup(named.fileno()), "rb"), subtitles=subtitles)  # noqa: PTH123

    def _subtitles(self, video: dict[str, Any]) -> bytes:
        """Written ones before automatic ones, and `en` before `en-GB`."""
        for kind in ("subtitles", "automatic_captions") if self._language else ():
            for language in sorted(offers := video.get(kind) or {}):
                if f"{language}-".lower().startswith(f"{self._language}-".lower()):
                    for offer in offers[language]:
                        if offer.get("ext") in ("vtt", "srt") and "m3u8" not in offer.get("protocol", ""):
                            return offer.get("data", "").encode() or self._ydl.urlopen(offer["url"]).read()
        return b""


def _is_disk_fault(error: BaseException | None) -> bool:
    """yt-dlp reports one as it does a bad page, with the cause behind it."""
    while error and not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        error = error.__context__
    return error is not None


def _one_video(found: dict[str, Any] | None) -> dict[str, Any]:
    while found and "entries" in found:
        if len(entries := list(found["entries"])) > 1:
            raise Failed("not_video", "a page of several videos: give each one's own URL")
        found = entries[0] if entries else None
    if not found:
        raise Failed("not_video", "a page without a video")
    if found.get("is_live"):
        raise Failed("not_video", "a live stream, which has no end")
    return found


def _guarded(sites: Sites, settings: dict[str, Any]) -> Any:
    """A yt-dlp whose only way to the network is the current visit."""

    class GateRH(RequestHandler):
        _SUPPORTED_URL_SCHEMES = ("http", "https")
        _SUPPORTED_PROXY_SCHEMES = _SUPPORTED_FEATURES = None  # the gate reads the proxy settings itself

        def _check_extensions(self, extensions: dict[str, Any]) -> None:
            for name in ("cookiejar", "timeout", "legacy_ssl", "keep_header_casing"):
                extensions.pop(name, None)

        def _send(self, request: Request) -> Response:
            headers = self._get_headers(request) | {"Accept-Encoding": "identity"}
            with sites.visit.noting_failure():
                call = Call(request.method, headers, request.data)
                response = sites.visit.send(request.url, call, self._get_cookiejar(request))
            if response.status >= 300:
                sites.visit.failure = failure_of(response.status)
                raise HTTPError(response)
            return response

    class Guarded(YoutubeDL):
        def build_request_director(self, handlers: Any, preferences: Any = None) -> Any:
            return super().build_request_director([GateRH])

    guarded = Guarded(settings)
    if list(guarded._request_director.handlers) != ["Gate"]:
        raise VltkError("This version of yt-dlp would go round vltk's checks of addresses: update vltk.")
    return guarded
