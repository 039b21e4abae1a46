"""From a list's text to a URL, and from its host to addresses that may be contacted."""

import asyncio
import ipaddress
import socket
import threading
import urllib.request
from concurrent.futures import Future
from urllib.parse import quote, urljoin, urlsplit

from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from vltk.download.policy import Failed
from vltk.errors import VltkError

LOOKUPS_AT_ONCE = 16  # more swamp a home or campus resolver
KEPT_AS_WRITTEN = "%/:?@!$&'()*+,;=[]"
NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


def parse_url(text: str, base: URL | None = None) -> URL:
    """Escape what must be escaped and nothing else, since signed URLs break when they are normalised."""
    try:
        parts = urlsplit(urljoin(str(base), text) if base else text)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("not an http(s) URL")
        origin = URL(f"{parts.scheme}://{parts.netloc}")
        (origin.raw_host or "").encode("idna")  # as the resolver will
        f"{origin.user}{origin.password}".encode("latin-1")  # as aiohttp will
        if ":" in (origin.raw_user or "").replace("%3A", ":") or not origin.raw_authority.isascii():
            raise ValueError("not a valid host")
        path, query = (quote(part, KEPT_AS_WRITTEN, errors="surrogateescape") for part in parts[2:4])
        return URL(f"{origin}{path or '/'}{'?' if query else ''}{query}", encoded=True)
    except ValueError as error:
        raise Failed("bad_url", f"{error}{f', in a redirect to {text[:200]}' if base else ''}") from None


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(ip.packed[-4:]) if ip in NAT64 else ip.ipv4_mapped or ip.sixtofour
        if not embedded and (ip.is_site_local or ip.is_reserved):
            return False
        ip = embedded or ip
    return ip.is_global and not ip.is_multicast


class Proxies:
    """`http_proxy` and its kin. aiohttp's own `trust_env` would also send .netrc passwords to strangers."""

    def __init__(self) -> None:
        self._settings = urllib.request.getproxies_environment()

    def for_url(self, url: URL) -> URL | None:
        proxy = self._settings.get(url.scheme) or self._settings.get("all")
        if not proxy or urllib.request.proxy_bypass_environment(  # type: ignore[attr-defined]
            f"{url.raw_host}:{url.port}", self._settings
        ):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        try:
            return parse_url(proxy)
        except Failed:
            raise VltkError(
                "The proxy in the environment is not an HTTP one, and SOCKS is not supported: set "
                "http_proxy and https_proxy to the form http://HOST:PORT."
            ) from None


class Resolver(AbstractResolver):
    """Looks each name up once, so the addresses that were checked are the ones that are contacted."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._turns = asyncio.Semaphore(LOOKUPS_AT_ONCE)
        self._lookups: dict[str, asyncio.Task[list[str] | OSError]] = {}

    async def addresses(self, host: str) -> list[str]:
        if host not in self._lookups:
            self._lookups[host] = asyncio.create_task(self._look_up_in_time(host))
        lookup = self._lookups[host]
        found = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        if isinstance(found, list):
            return found
        passing = found.errno == socket.EAI_AGAIN
        if passing and self._lookups.get(host) is lookup:
            del self._lookups[host]
        raise Failed("dns", f"{host}: {found.strerror}", retry=passing)

    async def _look_up_in_time(self, host: str) -> list[str] | OSError:
        """The system's call cannot be interrupted, so it gets a thread that nothing has to wait for."""
        async with self._turns:
            found: Future[list[str] | OSError] = Future()
            found.set_running_or_notify_cancel()
            threading.Thread(target=lambda: found.set_result(_look_up(host)), daemon=True).start()
            try:
                return await asyncio.wait_for(asyncio.wrap_future(found), self.seconds)
            except TimeoutError:
                return OSError(0, f"no answer in {self.seconds:g} s")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in await self.addresses(host)
        ]

    async def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()


def _look_up(host: str) -> list[str] | OSError:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except OSError as error:
        return error
