"""`vltk fetch` beside img2dataset, on real photos served from 100 loopback hosts.

    python benchmarks/fetch.py DATA --peer PEER_ENV/bin/img2dataset

DATA is the folder of public test files. Both tools store a short side of 256 at JPEG quality 95, and each
time is a whole command's. The peer gets its best of several thread counts; vltk keeps its defaults.
"""

import argparse
import asyncio
import io
import json
import multiprocessing
import os
import ssl
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import trustme
import uvloop
from PIL import ExifTags, Image

from vltk.jobs.local import worker_count

HOSTS, SIDE = 100, 256


def load_photos(data: Path) -> list[bytes]:
    """Those of 0.2 to 3.5 megapixels: as many small ones as large."""

    def suitable(pattern: str) -> list[bytes]:
        paths = sorted(data.glob(pattern))
        return [path.read_bytes() for path in paths if 0.2e6 <= np.prod(Image.open(path).size) <= 3.5e6]

    large = suitable("large-photos/*")
    return large + suitable("coco-mini/val2017/*")[: len(large)]


def serve(photos: list[bytes], certificate: Path | None, ports: multiprocessing.Queue) -> None:
    """As little server as will do, since it shares the cores with the tools."""
    answers = [b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(photo), photo) for photo in photos]

    class Protocol(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, request):
            name = request.split()[1][1:-4]
            missing = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
            self.transport.write(answers[int(name) % len(answers)] if name.isdigit() else missing)
            if b"Connection: close" in request:
                self.transport.close()

    async def listen() -> None:
        tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls:
            tls.load_cert_chain(certificate)
        loop = asyncio.get_running_loop()
        servers = [await loop.create_server(Protocol, "127.0.0.1", 0, ssl=tls) for _ in range(HOSTS)]
        ports.put([server.sockets[0].getsockname()[1] for server in servers])
        await asyncio.Event().wait()

    uvloop.run(listen())


def measure(name: str, command: list, output: Path, photos: list[bytes], count: int) -> float:
    started = time.perf_counter()
    subprocess.run([*map(str, command), str(output)], check=True, capture_output=True)
    rate = count / (time.perf_counter() - started)
    stored, psnr = 0, {}
    for path in output.glob("*.tar"):
        with tarfile.open(path) as tar:
            for key in (member[:-4] for member in tar.getnames() if member.endswith(".jpg")):
                stored += 1
                number = int(Path(json.load(tar.extractfile(f"{key}.json"))["url"]).stem) % len(photos)
                if number not in psnr and is_plain(photos[number]):
                    psnr[number] = lanczos_psnr(tar.extractfile(f"{key}.jpg").read(), photos[number])
    if stored != count:
        sys.exit(f"{name} stored {stored} of {count} images")
    print(f"{name:28} {rate:7.1f} images/s  {np.mean(list(psnr.values())):.1f} dB", flush=True)
    return rate


def is_plain(photo: bytes) -> bool:
    """The peer ignores orientation and colour profiles, so photos that have them have no common reference."""
    image = Image.open(io.BytesIO(photo))
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1 and "icc_profile" not in image.info


def lanczos_psnr(stored: bytes, original: bytes) -> float:
    small = Image.open(io.BytesIO(stored)).convert("RGB")
    reference = Image.open(io.BytesIO(original)).convert("RGB").resize(small.size, Image.Resampling.LANCZOS)
    return 10 * np.log10(255**2 / np.mean((np.asarray(small, float) - np.asarray(reference, float)) ** 2))


def trust_new_certificate(scratch: Path) -> Path:
    """Its authority joins the system's own, so that loading them costs what it does in real use."""
    authority, system = trustme.CA(), ssl.get_default_verify_paths().cafile
    (scratch / "ca.pem").write_bytes(
        authority.cert_pem.bytes() + (Path(system).read_bytes() if system else b"")
    )
    os.environ["SSL_CERT_FILE"] = str(scratch / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(scratch / "server.pem")
    return scratch / "server.pem"


def race(options: argparse.Namespace, scratch: Path) -> None:
    photos, count, workers = load_photos(options.data), options.images, worker_count()
    os.environ.update(VLTK_HOME=str(scratch), NO_ALBUMENTATIONS_UPDATE="1", no_proxy="127.0.0.1")
    certificate = trust_new_certificate(scratch) if options.https else None
    ports: multiprocessing.Queue = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(photos, certificate, ports), daemon=True).start()
    hosts = [f"{'https' if options.https else 'http'}://127.0.0.1:{port}" for port in ports.get()]
    urls = scratch / "urls.tsv"
    urls.write_text(
        "url\tcaption\n" + "".join(f"{hosts[n % HOSTS]}/{n}.jpg\tphoto {n}\n" for n in range(count))
    )

    ours = [sys.executable, "-m", "vltk", "fetch", urls, "--image-size", SIDE, "--allow-private", "-o"]
    rate = measure("vltk", ours, scratch / "vltk", photos, count)
    if not options.peer:
        return
    peer = [options.peer, "--url_list", urls, "--input_format", "tsv", "--caption_col", "caption"]
    peer += ["--output_format", "webdataset", "--image_size", SIDE, "--resize_mode", "keep_ratio"]
    peer += ["--extract_exif", "False", "--processes_count", workers]
    peer += ["--number_sample_per_shard", -(-count // workers)]
    rates = []
    for threads in options.threads:
        command = [*peer, "--thread_count", threads, "--output_folder"]
        rates.append(
            measure(f"img2dataset, {threads} threads", command, scratch / str(threads), photos, count)
        )
    print(f"vltk is {rate / max(rates):.2f}x the peer's best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", help="img2dataset's command, which needs an environment of its own")
    parser.add_argument("--threads", type=int, nargs="+", default=[4, 16], help="the peer's, in each process")
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--https", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        race(parser.parse_args(), Path(folder))
