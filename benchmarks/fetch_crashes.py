"""Whether `vltk fetch` gives the same dataset after being killed, and after filling its disk.

    python benchmarks/fetch_crashes.py DATA
    unshare --map-root-user --mount sh -c \\
        'mount -t tmpfs -o size=200m small /mnt && python benchmarks/fetch_crashes.py DATA --small-disk /mnt'

The kills take turns at the main process, a worker and all of them. --small-disk names a file system that may
be filled to the brim, which the second command makes for itself alone.
"""

import argparse
import errno
import hashlib
import os
import random
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from fetch_web import Web, load_photos, vltk_fetch

SIDE = 256


def samples(folder: Path) -> dict[str, str]:
    """The hash of each member of each tar that a reader would see. A tar that is not whole raises."""
    found = {}
    for path in folder.glob("*.tar"):
        with tarfile.open(path) as tar:
            for member in tar:
                found[f"{path.name}/{member.name}"] = hashlib.sha256(
                    tar.extractfile(member).read()
                ).hexdigest()
    return found


def start(command: list[str], ready: Callable[[], bool]) -> psutil.Popen:
    """The running command, once `ready` holds."""
    process = psutil.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while not ready() and process.poll() is None:
        time.sleep(0.005)
    if process.poll() is not None:
        sys.exit(f"It ended before it could be disturbed:\n{process.stderr.read()}")
    return process


def finish(urls: Path, output: Path) -> dict[str, str]:
    for command in (vltk_fetch(urls, output, SIDE), [sys.executable, "-m", "vltk", "verify", output]):
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(result.stderr)
    if leftovers := list(output.rglob("*.partial")):
        sys.exit(f"Left behind: {leftovers}")
    return samples(output)


def kill_often(web: Web, urls: Path, output: Path, rows: int, kills: int, seed: int) -> None:
    """Each comes a random time after the start, or after a random number of photos, which keeps it moving."""
    rng, shards = random.Random(seed), []
    for kill in range(kills):
        web.tally.photos, deadline = 0, time.monotonic() + (rng.uniform(0, 1) if kill % 4 == 0 else 600)
        photos = rng.randint(1, 3 * rows // kills)
        process = start(
            vltk_fetch(urls, output, SIDE),
            lambda photos=photos, deadline=deadline: (
                web.tally.photos >= photos or time.monotonic() > deadline
            ),
        )
        workers = [child for child in process.children() if "--multiprocessing-fork" in child.cmdline()]
        if kill % 3 == 0:
            process.kill()
        else:
            if kill % 3 == 1 and workers:
                rng.choice(workers).kill()
                time.sleep(rng.uniform(0, 0.5))  # while the main process recovers
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)  # stderr ends only once every worker has
        shards.append(len({name.partition("/")[0] for name in samples(output)}))
    print(f"Whole tars after each of {kills} kills: {shards}")


def fill_disk(urls: Path, output: Path, ballast: Path) -> None:
    process = start(vltk_fetch(urls, output, SIDE), lambda: any(output.glob("*.parquet")))
    with ballast.open("wb", buffering=0) as file:
        while process.poll() is None:
            try:
                file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                time.sleep(0.005)
    ballast.unlink()
    said = process.stderr.read()
    if process.returncode != 1 or "Traceback" in said or "free some space" not in said:
        sys.exit(f"A full disk gave status {process.returncode} and:\n{said}")
    print(f"On a full disk, with {len(list(output.glob('*.parquet')))} shards done: {said.splitlines()[-1]}")


def compare(found: dict[str, str], expected: dict[str, str]) -> None:
    if differences := found.items() ^ expected.items():
        sys.exit(f"{len(differences)} members differ, such as {min(differences)[0]}")
    print(f"Run again, it gives the {len(expected):,} members of the undisturbed run, byte for byte.")


def main(options: argparse.Namespace, scratch: Path) -> None:
    web = Web(load_photos(options.data), scratch)
    urls = web.write_list(scratch / "urls.tsv", options.images, lambda row: "jpg" if row % 11 else "gone")
    expected = finish(urls, scratch / "undisturbed")
    kill_often(web, urls, scratch / "killed", options.images, options.kills, options.seed)
    compare(finish(urls, scratch / "killed"), expected)
    if options.small_disk:
        with tempfile.TemporaryDirectory(dir=options.small_disk) as folder:
            fill_disk(urls, Path(folder, "dataset"), Path(folder, "ballast"))
            compare(finish(urls, Path(folder, "dataset")), expected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
