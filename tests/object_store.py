"""SeaweedFS, a real S3 server, on loopback, behind a relay that can be slow or drop a connection."""

import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

from vltk.store.remote import service

BUCKET = "s3://vltk-tests"
KEY, SECRET = "test-key", "test-secret-0123456789"
HOST = "127.0.0.1"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")
RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-", re.IGNORECASE)


def find_server():
    return os.environ.get("VLTK_WEED") or shutil.which("weed")


def environment(port, folder):
    """With all of this set, no client looks for a key, a profile or a host anywhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "no-credentials"),
        "FSSPEC_CONFIG_DIR": str(folder / "no-fsspec"),
        "no_proxy": f"{os.environ.get('no_proxy', '')},{HOST}",
    }


@contextmanager
def _only(settings):
    before = dict(os.environ)
    for name in [name for name in before if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(
            {k: v for k, v in before.items() if k in settings or k.startswith(("AWS_", "FSSPEC_"))}
        )


def client():
    """Another client of the same store, for what a user would do with other tools."""
    import s3fs

    return s3fs.S3FileSystem(
        endpoint_url=os.environ["AWS_ENDPOINT_URL"], use_listings_cache=False, skip_instance_cache=True
    )


@contextmanager
def object_store(folder):
    """Yield the relay through which this process and its children now reach BUCKET."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in PORTS]
        ports = {name: one.getsockname()[1] for name, one in zip(PORTS, sockets, strict=True)}
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    command = [
        *(find_server(), "server", "-s3", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}"),
        *(f"-{name}={port}" for name, port in ports.items()),
        *("-master.peers=none", "-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-volume.max=32"),
        *(
            "-s3.config=users.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ),
    ]
    with (folder / "server.log").open("wb") as log, Relay(ports["s3.port"]) as relay:
        quiet = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=quiet)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            _wait_for(ports["s3.port"], server, folder)
            with _only(environment(relay.server_address[1], folder)):
                store = client()
                store.mkdir(BUCKET)
                store.pipe_file(f"{BUCKET}/.ready", b"ready")
                yield relay
        finally:
            service._service_at.cache_clear()  # or its client would meet the next server at this address
            relay.shutdown()
            server.kill()
            server.wait()


def _wait_for(port, server, folder):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'server.log').read_text()[-2000:]}")


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self, port):
        super().__init__((HOST, 0), _Connection)
        self.port = port
        self.reset()

    def reset(self):
        self.latency = 0.0
        self.requests = []  # each one's method, path and first byte
        self.tar_bytes = 0  # sent in answer to GETs of tars
        self.drop_at = None  # the connection that brings `tar_bytes` past this is dropped, once
        self.drops = 0
        self.is_down = False
        self.on_request = lambda method, path: None  # if it returns True, the request is cut off halfway


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, self.is_tar = self.server, False
        with suppress(OSError), socket.create_connection((HOST, relay.port)) as self.upstream:
            for end in (self.request, self.upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.answer, daemon=True).start()
            while (data := self.request.recv(2**18)) and not relay.is_down:
                if request := REQUEST.match(data):
                    method, path, first = request[1].decode(), request[2].decode(), RANGE.search(data)
                    relay.requests.append((method, path, first and int(first[1])))
                    self.is_tar = method == "GET" and path.endswith(".tar")
                    time.sleep(relay.latency)
                    if relay.on_request(method, path):
                        self.upstream.sendall(data[: max(len(data) // 2, data.find(b"\r\n\r\n") + 4)])
                        break
                self.upstream.sendall(data)
            self.upstream.shutdown(socket.SHUT_RDWR)

    def answer(self):
        relay = self.server
        with suppress(OSError):
            while data := self.upstream.recv(2**18):
                relay.tar_bytes += len(data) * self.is_tar
                if self.is_tar and relay.drop_at is not None and relay.tar_bytes > relay.drop_at:
                    relay.drop_at, relay.drops = None, relay.drops + 1
                    self.request.sendall(data[: len(data) // 2])
                    break
                self.request.sendall(data)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)
