"""vltk's rules of downloading, for threads that block. They apply again at each redirect."""

import base64
import http.client
import os
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from protego import Protego
from yarl import URL

from vltk.download.addresses import Proxies, is_public, parse_url
from vltk.download.client import HEADERS, REDIRECTS, ROBOTS_BYTES, ROBOTS_KEPT
from vltk.download.headers import opt_out, retry_after_seconds
from vltk.download.hosts import PLACES, TIME
from vltk.download.policy import PRIVATE_ADDRESS, ROBOT_NAME, TEMPORARY, Body, Failed, Policy
from vltk.errors import VltkError

FAILURES = {
    429: "rate_limited",
    401: "forbidden",
    403: "forbidden",
    404: "not_found",
    410: "not_found",
    408: "server_error",
}


class Call(NamedTuple):
    method: str
    headers: dict[str, str]
    body: Any = None


GET = Call("GET", HEADERS)


def failure_of(status: int) -> Failed:
    failure = "server_error" if status >= 500 else FAILURES.get(status, "http_error")
    return Failed(failure, f"HTTP {status}", retry=failure == "server_error")


@dataclass
class Host:
    turns: threading.Semaphore
    place: int  # in the crew's file, of the time until which it asked to be left alone
    reading_robots: threading.Lock = field(default_factory=threading.Lock)


class Gate:
    def __init__(self, policy: Policy, workers: int, pauses: BinaryIO) -> None:
        """`pauses` is a sparse file that all the workers share."""
        self._pauses = pauses
        self._policy, self._share = policy, max(policy.per_host // workers, 1)
        self._proxies, self._tls = Proxies(), ssl.create_default_context()
        if not policy.verify_tls:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        self._hosts: dict[URL, Host] = {}
        self._addresses = lru_cache(ROBOTS_KEPT)(_look_up)
        self._robots = lru_cache(ROBOTS_KEPT)(self._read_robots)
        self._sockets: set[socket.socket] = set()
        self._closed = threading.Event()

    def get(self, url: str) -> Body:
        """Raises `Failed`."""
        for tries in range(self._policy.retries):
            try:
                return self._follow(parse_url(url))
            except Failed as error:
                if not error.retry or self._closed.wait(self._policy.backoff * 2 ** min(tries, 3)):
                    raise
        return self._follow(parse_url(url))

    def admit(self, url: URL) -> None:
        """Raises `Failed` if its address or its host's robots.txt rules it out."""
        self._checked_addresses(url, self._proxies.for_url(url))
        self._check_robots(url, self._host_of(url))

    def ask(self, url: URL, call: Call, deadline: float) -> AbstractContextManager[http.client.HTTPResponse]:
        """One request to a checked address. Redirects and limits on the answer are left to the caller."""
        proxy = self._proxies.for_url(url)
        return self._response(url, proxy, self._checked_addresses(url, proxy), deadline, call)

    def close(self) -> None:
        """End the transfers that are under way, and begin no more."""
        self._closed.set()
        for connection in self._sockets.copy():
            _hang_up(connection)

    def _follow(self, url: URL, is_robots: bool = False) -> Body:
        seconds_left = self._policy.timeout
        for hop in range(self._policy.max_redirects + 1):
            if self._closed.is_set():
                raise Failed("connection", "the run has stopped")
            proxy = self._proxies.for_url(url)
            addresses = self._checked_addresses(url, proxy)
            host = self._host_of(url)
            if not is_robots:
                self._check_robots(url, host)
            with host.turns:
                if (pause := self._pause_left(host)) > self._policy.timeout:
                    raise Failed("rate_limited", f"{url.host} asked to be left alone for {pause:,.0f} s")
                self._closed.wait(max(pause, 0))
                started = time.monotonic()
                with self._response(url, proxy, addresses, started + seconds_left) as response:
                    answer = self._read(response, host, is_robots)
                seconds_left -= time.monotonic() - started
            if isinstance(answer, bytes):
                return Body(answer, str(url) if hop else None)
            url = parse_url(answer, base=url)
        raise Failed("redirect", f"more than {self._policy.max_redirects} redirects (--max-redirects)")

    def _host_of(self, url: URL) -> Host:
        return self._hosts.setdefault(url.origin(), Host(threading.Semaphore(self._share), _place(url)))

    def _pause_left(self, host: Host) -> float:
        stored = os.pread(self._pauses.fileno(), TIME.size, host.place)
        return TIME.unpack(stored)[0] - time.time() if stored else 0.0

    def _checked_addresses(self, url: URL, proxy: URL | None) -> list[str]:
        """Those to connect to. A name that only the proxy can look up is left to the proxy."""
        try:
            addresses = self._addresses(url.raw_host)
        except Failed:
            if not proxy:
                raise
            addresses = []
        if not (self._policy.allow_private or all(map(is_public, addresses))):
            raise Failed(PRIVATE_ADDRESS, f"{url.host} is a private or loopback address")
        return self._addresses(proxy.raw_host) if proxy else addresses

    def _check_robots(self, url: URL, host: Host) -> None:
        with host.reading_robots:
            rules = self._robots(url.origin())
        if isinstance(rules, Failed):
            raise rules.copy()
        if not rules.can_fetch(str(url), ROBOT_NAME):
            raise Failed("robots", "robots.txt forbids it")

    def _read_robots(self, origin: URL) -> Protego | Failed:
        try:
            text = self._follow(origin / "robots.txt", is_robots=True).data
        except Failed as error:
            if error.failure in TEMPORARY:
                return Failed(error.failure, f"{error} (robots.txt)")
            text = b""
        return Protego.parse(text.decode("utf-8-sig", errors="replace"))

    def _read(self, response: http.client.HTTPResponse, host: Host, is_robots: bool) -> bytes | str:
        """The body, or the location that it redirects to."""
        status, most = response.status, self._policy.max_bytes
        if status in REDIRECTS and (location := response.getheader("Location")):
            return location
        pause = retry_after_seconds(response.getheader("Retry-After", ""))
        if status == 429 or (status == 503 and pause is not None):
            if (pause := pause or self._policy.backoff) > self._pause_left(host):
                os.pwrite(self._pauses.fileno(), TIME.pack(time.time() + pause), host.place)
            raise Failed("rate_limited", f"HTTP {status}", retry=True)
        if status != 200:
            raise failure_of(status)
        if is_robots:
            return response.read(ROBOTS_BYTES)
        if rule := opt_out(response.headers.get_all("X-Robots-Tag", ())):
            raise Failed("opted_out", f"X-Robots-Tag: {rule}")
        data = bytearray()
        while len(data) + (response.length or 0) <= most and (chunk := response.read(1 << 18)):
            data += chunk
        if len(data) + (response.length or 0) > most:
            raise Failed("too_large", f"more than {most:,} bytes")
        if response.length:
            raise Failed("connection", "the body ended early", retry=True)
        return bytes(data)

    @contextmanager
    def _response(
        self, url: URL, proxy: URL | None, addresses: list[str], deadline: float, call: Call = GET
    ) -> Iterator[http.client.HTTPResponse]:
        """A socket's own timeout starts afresh with every byte, so a timer hangs up at the deadline."""
        try:
            with ExitStack() as stack:
                connection = stack.enter_context(_connect(addresses, (proxy or url).port, deadline))
                connection.settimeout(self._policy.stall or connection.gettimeout())
                twin = stack.enter_context(connection.dup())  # TLS takes the first one over
                self._sockets.add(twin)
                stack.callback(self._sockets.remove, twin)
                timer = threading.Timer(deadline - time.monotonic(), _hang_up, [twin])
                timer.start()
                stack.callback(timer.cancel)
                yield stack.enter_context(self._ask(connection, url, proxy, call, stack))
            if time.monotonic() >= deadline:  # a body of no stated length looks whole when it is cut off
                raise TimeoutError
        except (OSError, http.client.HTTPException, ValueError, Failed) as error:
            if time.monotonic() >= deadline or isinstance(error, TimeoutError):
                raise Failed("timeout", f"not finished in {self._policy.timeout:g} s") from None
            if isinstance(error, Failed):
                raise
            if isinstance(error, ssl.SSLError):
                raise Failed("tls", str(error)) from None
            raise Failed("connection", str(error) or type(error).__name__, retry=True) from None

    def _ask(
        self, connection: socket.socket, url: URL, proxy: URL | None, call: Call, stack: ExitStack
    ) -> http.client.HTTPResponse:
        if proxy and proxy.scheme != "http":
            raise VltkError("--engine img2dataset cannot use an https:// proxy: leave the option out.")
        host, is_secure = url.raw_host or "", url.scheme == "https"
        client = (
            http.client.HTTPSConnection(host, url.port, context=self._tls)
            if is_secure
            else http.client.HTTPConnection(host, url.port)
        )
        stack.enter_context(closing(client))
        client._create_connection = lambda *ignored: connection  # type: ignore[attr-defined]
        headers, target = call.headers | _credentials("Authorization", url), url.raw_path_qs
        if proxy and is_secure:
            client.set_tunnel(host, url.port, _credentials("Proxy-Authorization", proxy))
        elif proxy:
            headers, target = headers | _credentials("Proxy-Authorization", proxy), str(url.with_user(None))
        client.request(call.method, target, call.body, headers)
        return client.getresponse()


def _place(url: URL) -> int:
    return zlib.crc32(str(url.origin()).encode()) % PLACES * TIME.size


def _look_up(host: str | None) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError as error:
        raise Failed("dns", f"{host}: {error.strerror}", retry=error.errno == socket.EAI_AGAIN) from None


def _connect(addresses: list[str], port: int | None, deadline: float) -> socket.socket:
    for address in addresses[:-1]:
        with suppress(OSError):
            connection = socket.create_connection((address, port), max(deadline - time.monotonic(), 0.01) / 4)
            connection.settimeout(None)
            return connection
    return socket.create_connection((addresses[-1], port), max(deadline - time.monotonic(), 0.01))


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _credentials(header: str, url: URL) -> dict[str, str]:
    pair = f"{url.user}:{url.password or ''}".encode("latin-1")
    return {header: f"Basic {base64.b64encode(pair).decode()}"} if url.user else {}
