"""A real HTTP server on loopback, whose answers a test sets path by path, and pictures for it to serve."""

import io
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 32), format="JPEG", **options):
    """A smooth picture that differs with `seed`."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(file, format, **options)
    return file.getvalue()


def answer(status=200, body=b"", headers=(), delay=0.0):
    """A route. `headers` is a dict, or pairs where a name repeats."""

    def route(handler):
        with handler.server.counted():
            time.sleep(delay)
        handler.send_response(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            handler.send_header(name, value)
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body)

    return route


def redirect(location, status=302):
    return answer(status, headers={"Location": location})


def in_turn(*routes):
    """Each route once, and then the last for ever."""
    left = list(routes)
    return lambda handler: (left.pop(0) if len(left) > 1 else left[0])(handler)


def stream(chunk, *, count, pause=0.0, length=None):
    """A body that comes in pieces, and ends when the connection closes."""

    def route(handler):
        handler.send_response(200)
        handler.send_header("Connection", "close")
        if length:
            handler.send_header("Content-Length", str(length))
        handler.end_headers()
        for _ in range(count):
            handler.wfile.write(chunk)
            time.sleep(pause)

    return route


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, self.headers, time.monotonic()))
        route = self.server.routes.get(self.path, answer(404))
        (answer(body=route) if isinstance(route, bytes) else route)(self)

    def handle(self):
        with suppress(OSError):  # clients hang up on purpose
            super().handle()

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, routes, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.routes = dict(routes)  # a path's bytes, or a function of the handler
        self.requests = []
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()

    @property
    def paths(self):
        """What was asked for, robots.txt aside."""
        return [path for path, _, _ in self.requests if not path.endswith("/robots.txt")]

    @contextmanager
    def counted(self):
        with self._lock:
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        yield
        with self._lock:
            self._at_once -= 1


@contextmanager
def serve(routes=(), tls=None):
    with Server(routes, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
