"""`vltk fetch` beside img2dataset, on real photos served from 100 loopback hosts.

    python benchmarks/fetch.py DATA --peer PEER_ENV/bin/img2dataset [--https] [--rough]

DATA is the folder of public test files. Both tools store a short side of 256 at JPEG quality 95, and each
time is a whole command's. They take turns, once for each thread count of the peer. vltk keeps its defaults.

With --rough every answer takes 200 ms, a tenth of the URLs are dead, and six never end. A tool that never
finishes is stopped, and timed as if it had finished with the last photo that it was sent.
"""

import argparse
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from fetch_web import Web, load_photos, vltk_fetch
from PIL import ExifTags, Image

from vltk.jobs.local import worker_count

SIDE, LATENCY = 256, 0.2
NEVER_ENDING = ("silent", "drip", "live") * 2
FAILURES = {"jpg": None, "gone": "not_found", "html": "not_image"} | dict.fromkeys(NEVER_ENDING, "timeout")
STUCK_SECONDS = 35  # since the last photo: more than either tool's timeout


class Rates(NamedTuple):
    """In images a second."""

    whole: float
    to_last_photo: float


def rough_endings(rows: int) -> list[str]:
    """Those that never end are spread evenly."""
    endings = np.random.default_rng(0).choice(["jpg", "gone", "html"], rows, p=[0.9, 0.08, 0.02]).tolist()
    for at, ending in enumerate(NEVER_ENDING, 1):
        endings[at * rows // (len(NEVER_ENDING) + 1)] = ending
    return endings


def peer_fetch(peer: str, urls: Path, output: Path, rows: int, threads: int) -> list[str]:
    """A process for each core and one shard for each, so that none is started twice or waits for another."""
    command = [peer, "--url_list", urls, "--input_format", "tsv", "--caption_col", "caption"]
    command += ["--output_format", "webdataset", "--image_size", SIDE, "--resize_mode", "keep_ratio"]
    command += ["--extract_exif", "False", "--processes_count", worker_count(), "--thread_count", threads]
    command += ["--number_sample_per_shard", -(-rows // worker_count()), "--output_folder", output]
    return list(map(str, command))


def run(command: list[str], web: Web) -> float | None:
    """When it finished, if it did."""
    web.tally.last_photo_at = time.time()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            while process.poll() is None:
                if time.time() > web.tally.last_photo_at + STUCK_SECONDS:
                    return None
                time.sleep(0.02)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.time()


def measure(name: str, command: list[str], output: Path, web: Web, photos: list[bytes], count: int) -> Rates:
    web.tally.photos = 0
    server_before, started = web.cpu_seconds(), time.time()
    finished = run(command, web)
    server_ms = 1000 * (web.cpu_seconds() - server_before) / count
    last_photo = web.tally.last_photo_at
    rates = Rates(count / ((finished or last_photo) - started), count / (last_photo - started))
    if finished:
        stored, psnr = quality(output, photos)
        outcome = f"{finished - started:.1f} s, {psnr:.1f} dB"
    else:
        stored, outcome = web.tally.photos, "never finished"
    if stored != count:
        sys.exit(f"{name} got {stored} of {count} images")
    print(
        f"{name:26}{rates.whole:6.1f} images/s ({rates.to_last_photo:.1f} to the last photo), {outcome}; "
        f"the server took {server_ms:.2f} ms an image",
        flush=True,
    )
    return rates


def quality(output: Path, photos: list[bytes]) -> tuple[int, float]:
    """The number of images stored, and their mean PSNR."""
    stored, psnr = 0, {}
    plain = {number for number, photo in enumerate(photos) if is_plain(photo)}
    for path in output.glob("*.tar"):
        with tarfile.open(path) as tar:
            members = {member.name: member for member in tar}
            for key in (name[:-4] for name in members if name.endswith(".jpg")):
                stored += 1
                url = json.load(tar.extractfile(members[f"{key}.json"]))["url"]
                if (number := int(Path(url).stem) % len(photos)) in plain and number not in psnr:
                    psnr[number] = lanczos_psnr(tar.extractfile(members[f"{key}.jpg"]).read(), photos[number])
    return stored, np.mean(list(psnr.values()))


def is_plain(photo: bytes) -> bool:
    """The peer ignores orientation and colour profiles, so photos that have them have no common reference."""
    image = Image.open(io.BytesIO(photo))
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1 and "icc_profile" not in image.info


def lanczos_psnr(stored: bytes, original: bytes) -> float:
    small = Image.open(io.BytesIO(stored)).convert("RGB")
    assert min(small.size) == SIDE
    reference = Image.open(io.BytesIO(original)).convert("RGB").resize(small.size, Image.Resampling.LANCZOS)
    return 10 * np.log10(255**2 / np.mean((np.asarray(small, float) - np.asarray(reference, float)) ** 2))


def account_for(output: Path, endings: list[str]) -> None:
    rows = [row for path in output.glob("*.parquet") for row in pq.read_table(path).to_pylist()]
    found = sorted((int(Path(row["url"]).stem), row["failure"]) for row in rows)
    if found != [(number, FAILURES[ending]) for number, ending in enumerate(endings)]:
        sys.exit("vltk's index does not give each row its class")
    print(f"Every row is in vltk's index: {dict(Counter(row['failure'] or 'stored' for row in rows))}")


def race(options: argparse.Namespace, scratch: Path) -> None:
    photos, rows = load_photos(options.data), options.images
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the peer asks the internet for a newer version
    web = Web(photos, scratch, https=options.https, latency=LATENCY * options.rough)
    endings = rough_endings(rows) if options.rough else ["jpg"] * rows
    urls, count = web.write_list(scratch / "urls.tsv", rows, endings.__getitem__), endings.count("jpg")

    # Neither tool is timed compiling its modules or reading them from a cold disk.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    few = web.write_list(scratch / "few.tsv", 10)
    run(vltk_fetch(few, scratch / "warm-vltk", SIDE), web)
    if options.peer:
        run(peer_fetch(options.peer, few, scratch / "warm-peer", 10, 4), web)

    ours, theirs = [], []
    for turn, threads in enumerate(options.threads):
        output = scratch / f"vltk-{turn}"
        ours.append(measure("vltk", vltk_fetch(urls, output, SIDE), output, web, photos, count))
        account_for(output, endings)
        if options.peer:
            output = scratch / f"peer-{turn}"
            command = peer_fetch(options.peer, urls, output, rows, threads)
            theirs.append(measure(f"img2dataset, {threads} threads", command, output, web, photos, count))
    if theirs:
        whole, to_last_photo = np.max(ours, axis=0) / np.max(theirs, axis=0)
        print(f"Best against best, vltk is {whole:.2f}x the peer, and {to_last_photo:.2f}x to the last photo")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", help="img2dataset's command")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4], help="the peer's; --rough needs 64")
    parser.add_argument("--images", type=int, default=8000, help="rows in the list")
    parser.add_argument("--https", action="store_true")
    parser.add_argument("--rough", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        race(parser.parse_args(), Path(folder))
