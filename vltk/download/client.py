"""Getting one URL's bytes, with every rule applied again at each redirect."""

import asyncio
import math
import random
import ssl
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from protego import Protego
from yarl import URL

from vltk.download.addresses import Proxies, Resolver, is_public, parse_url
from vltk.download.bodies import read_body, read_start
from vltk.download.headers import opt_out, retry_after_seconds
from vltk.download.hosts import Hosts
from vltk.download.policy import (
    PRIVATE_ADDRESS,
    REFUSED,
    ROBOT_NAME,
    TEMPORARY,
    USER_AGENT,
    Body,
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


class Redirect(NamedTuple):
    location: str
    pause: float  # seconds to wait before following it


@dataclass
class Errand:
    """All the tries at one URL. Waiting behind other rows takes none of its time."""

    rank: int
    seconds_left: float
    is_robots: bool = False

    @contextmanager
    def spending(self, most: float) -> Iterator[None]:
        """For a step that ends within `most` seconds once it has its turn."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds_left -= min(time.monotonic() - started, most)


@asynccontextmanager
async def open_client(policy: Policy, hosts: Hosts, served: Iterable[str]) -> AsyncIterator["Client"]:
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
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=policy.stall),
        read_bufsize=1 << 20,
        max_field_size=1 << 16,
    )
    async with session:
        client = Client(policy, session, resolver, hosts, served)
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
        served: Iterable[str],
    ) -> None:
        self._policy, self._session, self._resolver, self._hosts = policy, session, resolver, hosts
        self._proxies = Proxies()
        self._robots = OrderedDict[URL, asyncio.Task[tuple[Protego | Failed | None, float]]]()
        self._served = {url.origin(): url for url in map(parse_url, served)}  # each host's latest image

    async def get(self, url: str, rank: int) -> Body:
        """URLs of a lower rank go first. Raises `Failed`."""
        policy = self._policy
        seconds = max(policy.patience, (policy.retries + 2) * policy.timeout)
        return await self._with_retries(parse_url(url), Errand(rank, seconds))

    async def stop(self) -> None:
        """End the requests for robots.txt, which outlive the rows that began them."""
        for task in self._robots.values():
            task.cancel()
        await asyncio.gather(*self._robots.values(), return_exceptions=True)

    async def _with_retries(self, url: URL, errand: Errand) -> Body:
        tries = 0
        while True:
            try:
                return await self._follow(url, errand)
            except Failed as error:
                allowed = RATE_LIMITED_RETRIES if error.failure == "rate_limited" else self._policy.retries
                backoff = self._policy.backoff * 2 ** min(tries, 3) * random.uniform(0.5, 1.5)
                errand.seconds_left -= max(backoff, error.pause)
                if not error.retry or tries >= allowed or not self._has_time(errand):
                    raise
            await asyncio.sleep(backoff)
            tries += 1

    def _has_time(self, errand: Errand) -> bool:
        """For one more hop, with the look-up and the robots.txt that it may have to wait for."""
        needed = 0 if errand.is_robots else self._resolver.seconds + self._policy.timeout
        return errand.seconds_left > needed

    async def _follow(self, url: URL, errand: Errand) -> Body:
        policy, seconds_left = self._policy, self._policy.timeout
        visited: list[URL] = []
        while True:
            proxy = self._proxies.for_url(url)
            with errand.spending(self._resolver.seconds):
                await self._check_address(url, proxy)
            if not errand.is_robots:
                with errand.spending(policy.timeout):
                    await self._check_robots(url, errand.rank)
            async with self._hosts.turn(url.host_port_subcomponent or "", errand.rank):
                started = time.monotonic()
                with _classified(policy), errand.spending(seconds_left):
                    async with asyncio.timeout(min(seconds_left, errand.seconds_left)):
                        answer = await self._request(url, proxy, errand.is_robots)
                seconds_left -= time.monotonic() - started
            if isinstance(answer, Body):
                if not errand.is_robots:
                    self._served[url.origin()] = url
                return answer._replace(final_url=str(url)) if visited else answer
            visited.append(url)
            url = parse_url(answer.location, base=url)
            if visited.count(url) > 1:
                raise Failed("redirect", "the redirects go round in a loop")
            if len(visited) > policy.max_redirects:
                raise Failed("redirect", f"more than {policy.max_redirects} redirects (--max-redirects)")
            errand.seconds_left -= answer.pause
            if not self._has_time(errand):
                raise Failed("timeout", "its redirects take too long")
            await asyncio.sleep(answer.pause)

    async def _request(self, url: URL, proxy: URL | None, is_robots: bool) -> Body | Redirect:
        async with self._session.get(url, proxy=proxy, allow_redirects=False) as response:
            if response.status == 403 and not is_robots:
                await self._check_welcome(url, proxy)
            if response.status != 200:
                return self._redirect(url, response)
            if is_robots:
                return await read_start(response, ROBOTS_BYTES)
            if rule := opt_out(response.headers.getall("X-Robots-Tag", ())):
                raise Failed("opted_out", f"X-Robots-Tag: {rule}")
            return await read_body(response, self._policy)

    async def _check_welcome(self, url: URL, proxy: URL | None) -> None:
        """A 403 is about one image, unless the host now gives it for an image that it served before."""
        if served := self._served.get(url.origin()):
            async with self._session.get(served, proxy=proxy, allow_redirects=False) as response:
                if response.status == 403:
                    self._hosts.pause(url.host_port_subcomponent or "", math.inf)
                    raise Failed(REFUSED, "HTTP 403, even for an image that the host served before")

    def _redirect(self, url: URL, response: aiohttp.ClientResponse) -> Redirect:
        """Any other answer that is not 200 is a failure."""
        status, message = response.status, f"HTTP {response.status}"
        pause = retry_after_seconds(response.headers.get("Retry-After", ""))
        if status in REDIRECTS and "Location" in response.headers:
            return Redirect(response.headers["Location"], pause or 0)
        if status == 429 or (status == 503 and pause is not None):
            self._hosts.pause(url.host_port_subcomponent or "", pause or self._policy.backoff)
            raise Failed("rate_limited", message, retry=True, pause=pause or 0)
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

    async def _check_robots(self, url: URL, rank: int) -> None:
        origin = url.origin()
        task = self._robots.get(origin)
        if task is None or (task.done() and task.result()[1] < time.monotonic()):
            task = asyncio.create_task(self._read_robots(origin, rank))
        self._robots[origin] = task
        self._robots.move_to_end(origin)
        while len(self._robots) > ROBOTS_KEPT and next(iter(self._robots.values())).done():
            self._robots.popitem(last=False)
        rules, _ = task.result() if task.done() else await asyncio.shield(task)
        if isinstance(rules, Failed):
            raise rules.copy()
        if rules is not None and not rules.can_fetch(str(url), ROBOT_NAME):
            raise Failed("robots", "robots.txt forbids it")

    async def _read_robots(self, origin: URL, rank: int) -> tuple[Protego | Failed | None, float]:
        """The rules and when they expire. A host without any allows all; one that cannot say, nothing."""
        errand = Errand(rank, self._policy.timeout, is_robots=True)
        try:
            text = (await self._with_retries(origin / "robots.txt", errand)).data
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
    except aiohttp.SocketTimeoutError:
        raise Failed("timeout", f"nothing came for {policy.stall:g} s") from None
    except TimeoutError:
        raise Failed("timeout", f"not finished in {policy.timeout:g} s") from None
    except (aiohttp.ClientSSLError, ssl.SSLError) as error:
        raise Failed("tls", str(error)) from None
    except aiohttp.InvalidURL as error:
        raise Failed("bad_url", str(error)) from None
    except (aiohttp.ClientError, HttpProcessingError, ConnectionError) as error:
        raise Failed("connection", str(error) or type(error).__name__, retry=True) from None
