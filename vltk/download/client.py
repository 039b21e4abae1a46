"""Getting one URL's bytes, with every rule applied again at each redirect."""

import asyncio
import math
import random
import ssl
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from protego import Protego
from yarl import URL

from vltk.download.addresses import Proxies, Resolver, is_public, parse_url
from vltk.download.headers import opt_out, retry_after_seconds
from vltk.download.hosts import Hosts
from vltk.download.policy import (
    PRIVATE_ADDRESS,
    REFUSED,
    ROBOT_NAME,
    TEMPORARY,
    USER_AGENT,
    Body,
    Crew,
    Failed,
    Policy,
)

HEADERS = {"User-Agent": USER_AGENT, "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}
REDIRECTS = (301, 302, 303, 307, 308)
CONNECT_SECONDS = 10
LOOKUP_SECONDS = 15  # time for the system to turn to its second and third name server
ROBOTS_BYTES = 512 * 1024  # RFC 9309 lets us ignore the rest
ROBOTS_SECONDS, UNREACHABLE_SECONDS = 24 * 3600, 30  # how long rules, and failures to get them, are kept
ROBOTS_KEPT = 5000  # hosts, the most recently used: a job may meet ten times as many
RATE_LIMITED_RETRIES = 5  # a 429 says nothing against the row that drew it


@asynccontextmanager
async def open_client(policy: Policy, crew: Crew, has_room: asyncio.Event) -> AsyncIterator["Client"]:
    """A client that starts no request while `has_room` is clear."""
    resolver = Resolver(min(policy.timeout, LOOKUP_SECONDS))
    connector = aiohttp.TCPConnector(
        limit=0,
        resolver=resolver,
        use_dns_cache=False,
        keepalive_timeout=5,
        ssl=policy.verify_tls and ssl.create_default_context(),
    )
    session = aiohttp.ClientSession(
        connector=connector,
        headers=HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        read_bufsize=1 << 20,
        max_field_size=1 << 16,
    )
    with closing(Hosts(crew, policy)) as hosts:
        async with session:
            client = Client(policy, session, resolver, hosts, has_room, crew.served)
            try:
                yield client
            finally:
                await client.stop()
                await resolver.close()


class Client:
    def __init__(
        self,
        policy: Policy,
        session: aiohttp.ClientSession,
        resolver: Resolver,
        hosts: Hosts,
        has_room: asyncio.Event,
        served: Iterable[str],
    ) -> None:
        self._policy, self._session, self._resolver, self._hosts = policy, session, resolver, hosts
        self._proxies = Proxies()
        self._in_flight = asyncio.Semaphore(policy.in_flight)
        self._robots = OrderedDict[URL, asyncio.Task[tuple[Protego | Failed | None, float]]]()
        self._has_room = has_room
        self._served = {url.origin(): url for url in map(parse_url, served)}  # each host's latest image

    async def get(self, url: str) -> Body:
        """Raises `Failed`."""
        return await self._with_retries(parse_url(url), is_robots=False)

    async def stop(self) -> None:
        """End the requests for robots.txt, which outlive the rows that began them."""
        for task in self._robots.values():
            task.cancel()
        await asyncio.gather(*self._robots.values(), return_exceptions=True)

    async def _with_retries(self, url: URL, *, is_robots: bool) -> Body:
        tries = 0
        while True:
            try:
                return await self._follow(url, is_robots)
            except Failed as error:
                allowed = RATE_LIMITED_RETRIES if error.failure == "rate_limited" else self._policy.retries
                if not error.retry or tries >= allowed:
                    raise
            await asyncio.sleep(self._policy.backoff * 2 ** min(tries, 3) * random.uniform(0.5, 1.5))
            tries += 1

    async def _follow(self, url: URL, is_robots: bool) -> Body:
        seconds_left = self._policy.timeout  # waiting for a turn is not the host's fault, and is not counted
        visited: list[URL] = []
        while True:
            proxy = self._proxies.for_url(url)
            await self._check_address(url, proxy)
            if not is_robots:
                await self._check_robots(url)
            async with self._hosts.turn(url.host_port_subcomponent or ""), self._in_flight:
                await self._has_room.wait()
                started = time.monotonic()
                with _classified(self._policy):
                    async with asyncio.timeout(seconds_left):
                        answer = await self._request(url, proxy, is_robots)
                seconds_left -= time.monotonic() - started
            if isinstance(answer, bytes):
                if not is_robots:
                    self._served[url.origin()] = url
                return Body(answer, str(url) if visited else None)
            visited.append(url)
            url = parse_url(answer, base=url)
            if visited.count(url) > 1:
                raise Failed("redirect", "the redirects go round in a loop")
            if len(visited) > self._policy.max_redirects:
                raise Failed(
                    "redirect", f"more than {self._policy.max_redirects} redirects (--max-redirects)"
                )

    async def _request(self, url: URL, proxy: URL | None, is_robots: bool) -> bytes | str:
        """The body, or where a redirect points."""
        async with self._session.get(url, proxy=proxy, allow_redirects=False) as response:
            if response.status == 403 and not is_robots:
                await self._check_welcome(url, proxy)
            if response.status != 200:
                return self._redirect_target(url, response)
            if not is_robots and (rule := opt_out(response.headers.getall("X-Robots-Tag", ()))):
                raise Failed("opted_out", f"X-Robots-Tag: {rule}")
            most = ROBOTS_BYTES if is_robots else self._policy.max_bytes
            chunks, size = [], 0
            if is_robots or (response.content_length or 0) <= most:
                while size <= most and (chunk := await response.content.readany()):
                    chunks.append(chunk)
                    size += len(chunk)
                if is_robots or size <= most:
                    return b"".join(chunks)
            raise Failed("too_large", f"more than {most:,} bytes")

    async def _check_welcome(self, url: URL, proxy: URL | None) -> None:
        """A 403 is about one image, unless the host now gives it for an image that it served before."""
        if served := self._served.get(url.origin()):
            async with self._session.get(served, proxy=proxy, allow_redirects=False) as response:
                if response.status == 403:
                    self._hosts.pause(url.host_port_subcomponent or "", math.inf)
                    raise Failed(REFUSED, "HTTP 403, even for an image that the host served before")

    def _redirect_target(self, url: URL, response: aiohttp.ClientResponse) -> str:
        """Any other answer that is not 200 is a failure."""
        status, message = response.status, f"HTTP {response.status}"
        if status in REDIRECTS and "Location" in response.headers:
            return response.headers["Location"]
        if status in (429, 503):
            pause = retry_after_seconds(response.headers.get("Retry-After", ""))
            if status == 429 or pause is not None:
                self._hosts.pause(url.host_port_subcomponent or "", pause or self._policy.backoff)
                raise Failed("rate_limited", message, retry=True)
        if status == 408 or status >= 500:
            raise Failed("server_error", message, retry=True)
        failure = {401: "forbidden", 403: "forbidden", 404: "not_found", 410: "not_found"}.get(status)
        raise Failed(failure or "http_error", message)

    async def _check_address(self, url: URL, proxy: URL | None) -> None:
        try:
            addresses = await self._resolver.addresses(url.raw_host or "")
        except Failed:
            if proxy:
                return  # behind a proxy, often only the proxy can look up outside names
            raise
        if not self._policy.allow_private and not all(map(is_public, addresses)):
            raise Failed(PRIVATE_ADDRESS, f"{url.host} is a private or loopback address")

    async def _check_robots(self, url: URL) -> None:
        origin = url.origin()
        task = self._robots.get(origin)
        if task is None or (task.done() and task.result()[1] < time.monotonic()):
            task = asyncio.create_task(self._read_robots(origin))
        self._robots[origin] = task
        self._robots.move_to_end(origin)
        while len(self._robots) > ROBOTS_KEPT and next(iter(self._robots.values())).done():
            self._robots.popitem(last=False)
        rules, _ = task.result() if task.done() else await asyncio.shield(task)
        if isinstance(rules, Failed):
            raise rules.copy()
        if rules is not None and not rules.can_fetch(str(url), ROBOT_NAME):
            raise Failed("robots", "robots.txt forbids it")

    async def _read_robots(self, origin: URL) -> tuple[Protego | Failed | None, float]:
        """The rules and when they expire. A host without any allows all; one that cannot say, nothing."""
        try:
            text, _ = await self._with_retries(origin / "robots.txt", is_robots=True)
        except Failed as error:
            if error.failure in TEMPORARY:
                return Failed(error.failure, f"{error} (robots.txt)"), time.monotonic() + UNREACHABLE_SECONDS
            return None, time.monotonic() + ROBOTS_SECONDS
        return Protego.parse(text.decode("utf-8-sig", errors="replace")), time.monotonic() + ROBOTS_SECONDS


@contextmanager
def _classified(policy: Policy) -> Iterator[None]:
    """Turn what the network does to us into a `Failed`. Anything else is a bug, and passes through."""
    try:
        yield
    except aiohttp.ConnectionTimeoutError:
        raise Failed("timeout", f"no connection in {CONNECT_SECONDS} s") from None
    except TimeoutError:
        raise Failed("timeout", f"not finished in {policy.timeout:g} s") from None
    except (aiohttp.ClientSSLError, ssl.SSLError) as error:
        raise Failed("tls", str(error)) from None
    except aiohttp.InvalidURL as error:
        raise Failed("bad_url", str(error)) from None
    except (aiohttp.ClientError, HttpProcessingError, ConnectionError) as error:
        raise Failed("connection", str(error) or type(error).__name__, retry=True) from None
