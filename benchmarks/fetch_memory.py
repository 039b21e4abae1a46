"""The peak memory of `vltk fetch`, summed over its processes, for a short list and a long one.

    python benchmarks/fetch_memory.py DATA

Each list is read and planned whole, and its run is interrupted once --fetched images have been served. The
photos are served at 64 px and stored at 16, so that the rows pass quickly and ten million would fit the disk.
Large bodies would add the same to both peaks, and so only bring them closer.
"""

import argparse
import io
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from fetch_web import Web, load_photos, vltk_fetch
from PIL import Image, ImageOps


def thumbnail(photo: bytes) -> bytes:
    file = io.BytesIO()
    ImageOps.contain(Image.open(io.BytesIO(photo)), (64, 64)).save(file, "JPEG")
    return file.getvalue()


def resident_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def peak_bytes(web: Web, scratch: Path, rows: int, fetched: int) -> int:
    urls = web.write_list(scratch / f"{rows}.tsv", rows)
    web.tally.photos, peak, first_image, started = 0, 0, 0.0, time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            vltk_fetch(urls, scratch / str(rows), 16), stdout=subprocess.DEVNULL, stderr=log
        )
        while process.poll() is None and (web.tally.photos < fetched or rows <= fetched):
            peak = max(peak, resident_bytes(process))
            if web.tally.photos and not first_image:
                first_image = time.monotonic() - started
            time.sleep(0.1)
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
        if process.wait() not in (0, 130):
            log.seek(0)
            sys.exit(log.read())
    print(
        f"{rows:12,} rows: {peak / 1e6:.0f} MB; first image after {first_image:.1f} s; "
        f"{web.tally.photos:,} fetched in {time.monotonic() - started:.0f} s",
        flush=True,
    )
    return peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 10_000_000])
    parser.add_argument("--fetched", type=int, default=250_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        web = Web(list(map(thumbnail, load_photos(options.data))), Path(folder))
        short, long = (peak_bytes(web, Path(folder), rows, options.fetched) for rows in options.rows)
    print(f"The long list takes {long / short:.2f}x the memory")
