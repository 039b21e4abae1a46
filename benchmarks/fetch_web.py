"""A small web on loopback for the fetch benchmarks: 100 hosts, their photos and a list of their URLs.

A URL ends in its row's number and in what the host does with it:

    .jpg     gives a photo            .silent  never answers
    .gone    answers 404              .drip    sends a byte a second, for ever
    .html    gives a web page         .live    sends 100 kB a second, for ever
"""

import asyncio
import ctypes
import multiprocessing
import os
import ssl
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import trustme
import uvloop
from PIL import Image

HOSTS = 100
ENDLESS = {b"drip": (b"\xff", 1.0), b"live": (bytes(10_000), 0.1)}  # a chunk, and the seconds between two


def load_photos(data: Path) -> list[bytes]:
    """Those of 0.2 to 3.5 megapixels: as many small ones as large."""

    def suitable(pattern: str) -> list[bytes]:
        paths = sorted(data.glob(pattern))
        return [path.read_bytes() for path in paths if 0.2e6 <= np.prod(Image.open(path).size) <= 3.5e6]

    large = suitable("large-photos/*")
    return large + suitable("coco-mini/val2017/*")[: len(large)]


def vltk_fetch(urls: Path, output: Path, side: int) -> list[str]:
    """The command, with every default but the size, and leave to contact loopback."""
    options = ["--image-size", side, "--allow-private", "-o", output]
    return list(map(str, [sys.executable, "-m", "vltk", "fetch", urls, *options]))


class Tally(ctypes.Structure):
    _fields_ = (("photos", ctypes.c_long), ("connections", ctypes.c_long), ("last_photo_at", ctypes.c_double))


class Web:
    """Served by a process of its own, until this one ends. Commands that this one starts can reach it."""

    def __init__(
        self, photos: list[bytes], scratch: Path, *, https: bool = False, latency: float = 0
    ) -> None:
        os.environ.update(VLTK_HOME=str(scratch), no_proxy="127.0.0.1")
        self.tally = multiprocessing.RawValue(Tally)
        certificate = _trust_new_certificate(scratch) if https else None
        ports: multiprocessing.Queue = multiprocessing.Queue()
        settings = (photos, certificate, latency, self.tally, ports)
        server = multiprocessing.Process(target=_serve, args=settings, daemon=True)
        server.start()
        self._server = psutil.Process(server.pid)
        self._hosts = [f"{'https' if https else 'http'}://127.0.0.1:{port}" for port in ports.get()]

    def write_list(self, path: Path, rows: int, ending: Callable[[int], str] = lambda row: "jpg") -> Path:
        with path.open("w") as file:
            file.write("url\tcaption\n")
            file.writelines(f"{self._hosts[n % HOSTS]}/{n}.{ending(n)}\tphoto {n}\n" for n in range(rows))
        return path

    def cpu_seconds(self) -> float:
        return sum(self._server.cpu_times()[:2])


def _serve(
    photos: list[bytes], certificate: Path | None, latency: float, tally: Tally, ports: multiprocessing.Queue
) -> None:
    """As little server as will do, since it shares the cores with the tools."""

    def whole(status: bytes, body: bytes) -> bytes:
        return b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)

    answers = [whole(b"200 OK", photo) for photo in photos]
    missing, page = whole(b"404 Not Found", b""), whole(b"200 OK", b"<html>This domain is for sale</html>")

    class Protocol(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            tally.connections += 1

        def data_received(self, request):
            asyncio.get_running_loop().call_later(latency, self.answer, request)

        def answer(self, request):
            name, _, ending = request.split()[1][1:].partition(b".")
            if ending == b"silent" or self.transport.is_closing():
                return
            if ending in ENDLESS:
                self.transport.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
                self.stream(*ENDLESS[ending])
                return
            if ending == b"jpg":
                self.transport.write(answers[int(name) % len(answers)])
                tally.photos, tally.last_photo_at = tally.photos + 1, time.time()
            else:
                self.transport.write(page if ending == b"html" else missing)
            if b"Connection: close" in request:
                self.transport.close()

        def stream(self, chunk, pause):
            if not self.transport.is_closing():
                self.transport.write(chunk)
                asyncio.get_running_loop().call_later(pause, self.stream, chunk, pause)

    async def listen() -> None:
        tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls:
            tls.load_cert_chain(certificate)
        loop = asyncio.get_running_loop()
        servers = [await loop.create_server(Protocol, "127.0.0.1", 0, ssl=tls) for _ in range(HOSTS)]
        ports.put([server.sockets[0].getsockname()[1] for server in servers])
        await asyncio.Event().wait()

    uvloop.run(listen())


def _trust_new_certificate(scratch: Path) -> Path:
    """Its authority joins the system's own, so that loading them costs what it does in real use."""
    authority, system = trustme.CA(), ssl.get_default_verify_paths().cafile
    trusted = authority.cert_pem.bytes() + (Path(system).read_bytes() if system else b"")
    (scratch / "ca.pem").write_bytes(trusted)
    os.environ["SSL_CERT_FILE"] = str(scratch / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(scratch / "server.pem")
    return scratch / "server.pem"
