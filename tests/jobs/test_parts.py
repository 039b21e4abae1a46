"""`--part I/N`: in any order, at once or killed, the parts make what one process makes."""

import subprocess
import threading
import time

import pytest

from tests.conftest import VLTK
from tests.servers import answer, picture, serve
from vltk.errors import UsageError, VltkError
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.filter import filter_dataset
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.parts import Part

PATCHES = {"features": "patch", "image_size": 32, "patch_size": 16}


def contents(path):
    """The fingerprint covers every index and table, and the checksum of every tar."""
    artifact = Artifact.open(path)
    assert not verify(path)
    return artifact.fingerprint, artifact.manifest.counts, artifact.manifest.revisions


def in_parts(stage, *inputs, order=(3, 1, 2), **options):
    for at, number in enumerate(order, 1):
        path = stage(*inputs, part=f"{number}/{len(order)}", workers=1, **options)
        assert Artifact.peek(path).manifest.complete == (at == len(order))
    return path


def write_list(path, server, numbers):
    rows = [f"{server.url}/{n}.jpg\tpicture {n} in row {at}\t{n % 7}\n" for at, n in enumerate(numbers)]
    path.write_text("url\tcaption\tuser\n" + "".join(rows))
    return path


def start(*arguments):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*VLTK, *map(str, arguments)], text=True, **pipes)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The last 30 of its 130 pictures are copies of the first, in other shards."""
    folder = tmp_path_factory.mktemp("parts")
    (folder / "photos").mkdir()
    for number in range(130):
        (folder / "photos" / f"{number:03d}.jpg").write_bytes(picture(number % 100))
        (folder / "photos" / f"{number:03d}.txt").write_text("a thing " * (1 + number % 4))
    return fetch(folder / "photos", output=folder / "dataset", workers=1)


@pytest.mark.parametrize("text", ["0/4", "5/4", "1", "1/0", "-1/4", "a/b", "", "/4"])
def test_a_part_that_is_none_is_refused(text):
    with pytest.raises(UsageError, match="1/4 to 4/4"):
        Part.parse(text)


@pytest.mark.parametrize("options", [{}, {"group_by": "user"}])
def test_fetch_asks_for_each_url_once_and_leaves_retries_to_the_whole_command(options, tmp_path):
    routes = {f"/{n}.jpg": picture(n) for n in range(150)} | {"/40.jpg": answer(503), "/3.jpg": answer(404)}
    with serve(routes) as server:
        urls = write_list(tmp_path / "list.tsv", server, range(150))
        options = options | {"allow_private": True, "retries": 0}
        path = in_parts(fetch, urls, output=tmp_path / "parts", **options)
        fetch(urls, output=path, part="1/3", **options)
        assert sorted(server.paths) == sorted(routes)
        assert contents(path) == contents(fetch(urls, output=tmp_path / "whole", workers=1, **options))
        server.routes["/40.jpg"] = picture(40)
        assert Artifact.open(fetch(urls, output=path, workers=1, **options)).manifest.counts["success"] == 149


def test_parts_follow_a_raised_limit(tmp_path):
    for limit in (110, 170):
        path = in_parts(fetch, "shapes", limit=limit, image_size=32, output=tmp_path / "parts")
        whole = fetch("shapes", limit=limit, image_size=32, output=tmp_path / "whole", workers=1)
        assert contents(path) == contents(whole)


def test_the_first_part_does_all_of_a_dataset_that_is_too_small_for_chance_to_hold_one_out(tmp_path):
    with serve({f"/{n}.jpg": picture(n) for n in range(40)}) as server:
        urls = write_list(tmp_path / "list.tsv", server, range(40))
        path = fetch(urls, part="2/3", allow_private=True, output=tmp_path / "parts")
        assert contents(path) == contents(fetch(urls, allow_private=True, output=tmp_path / "whole"))


def test_parts_that_all_failed_begin_afresh_once_the_fault_is_mended(tmp_path):
    with serve({f"/{n}.jpg": picture(n) for n in range(110)}) as server:
        urls = write_list(tmp_path / "list.tsv", server, range(110))
        fetch(urls, part="1/2")
        with pytest.raises(VltkError, match="--allow-private"):
            fetch(urls, part="2/2")
        path = in_parts(fetch, urls, order=(2, 1), allow_private=True)
    assert Artifact.open(path).manifest.counts["success"] == 110


def test_what_parts_cannot_share_is_refused(tmp_path):
    with serve({f"/{n}.jpg": picture(n) for n in range(6)}) as server:
        urls = write_list(tmp_path / "list.tsv", server, range(5))
        with pytest.raises(UsageError, match="--per-host 7"):
            fetch(urls, part="1/7", allow_private=True)
        assert not server.requests
        fetch(urls, allow_private=True)
        with pytest.raises(UsageError, match="leave --part out"):
            fetch(write_list(urls, server, range(6)), part="1/2", update=True, allow_private=True)


def test_parts_at_once_share_a_host_s_limit_and_survive_a_kill(tmp_path):
    opened = threading.Event()

    def gated(number):
        return lambda handler: opened.wait(90) and answer(body=picture(number), delay=0.005)(handler)

    with serve({f"/{n}.jpg": gated(n) for n in range(150)}) as server:
        urls, path = write_list(tmp_path / "list.tsv", server, range(150)), tmp_path / "parts"
        command = ["fetch", urls, "--allow-private", "--workers", 1, "-o", path]
        parts = [start(*command, "--part", f"{number}/3") for number in (1, 2, 3)]
        try:
            wait_until(lambda: len(server.paths) >= 6)
            for other in (None, "1/2", "1/3"):  # a shard has one writer
                with pytest.raises(VltkError, match="is writing"):
                    fetch(urls, allow_private=True, output=path, part=other)
            assert len(server.paths) == 6
            parts[1].kill()
        finally:
            opened.set()
        printed = [part.communicate(timeout=90) for part in parts]
        assert [part.returncode for part in parts] == [0, -9, 0]
        assert not any(out for out, _ in printed) and "Part 3/3 is done" in printed[2][1]
        with pytest.raises(VltkError, match=f"`vltk fetch .* -o {path}`"):
            Artifact.open(path)

        assert start(*command, "--part=2/3").communicate(timeout=90)[0] == f"{path}\n"
        assert contents(path) == contents(fetch(urls, allow_private=True, output=tmp_path / "whole"))
    assert {file.name for file in path.glob(".*")} <= {".lock"}


@pytest.mark.parametrize(
    "rules", [{"min_words": 4}, {"duplicates": "exact"}, {"duplicates": "near", "max_words": 6}]
)
def test_filter_judges_the_whole_dataset(rules, dataset, tmp_path):
    whole = filter_dataset(dataset, output=tmp_path / "whole", **rules)
    assert Artifact.open(whole).manifest.counts["success"] <= 100
    assert contents(in_parts(filter_dataset, dataset, output=tmp_path / "parts", **rules)) == contents(whole)


@pytest.mark.parametrize(
    "options", [PATCHES, PATCHES | {"features": "codes", "over": "patch", "vocabulary": 16}]
)
def test_extract_fits_one_codebook_for_all_parts(options, dataset, tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()  # neighbours would lend their features
    whole = extract(dataset, output=tmp_path / "a" / "out", workers=1, **options)
    assert contents(in_parts(extract, dataset, output=tmp_path / "b" / "out", **options)) == contents(whole)


def test_the_command_without_part_finishes_what_is_left(dataset):
    path = extract(dataset, part="2/3", **PATCHES)
    before = {file: file.stat().st_mtime_ns for file in path.glob("*.tar")}
    assert sorted(int(file.stem) for file in before) == [1, 4, 7]
    assert len(Artifact.open(extract(dataset, **PATCHES)).stored(["key"])) == 130
    assert before == {file: file.stat().st_mtime_ns for file in before}


def test_extract_s_parts_start_together_on_one_codebook(dataset, tmp_path):
    flags = ["--features", "codes", "--over", "patch", "--image-size", 32, "--patch-size", 16]
    command = ["extract", dataset, *flags, "--vocabulary", 16, "--workers", 1]
    parts = [start(*command, "--part", f"{number}/2") for number in (1, 2)]
    printed = [part.communicate(timeout=120) for part in parts]
    assert [part.returncode for part in parts] == [0, 0], printed
    assert sum("fitting" in said for _, said in printed) == 1
    [path] = {out.strip() for out, _ in printed if out}
    options = PATCHES | {"features": "codes", "over": "patch", "vocabulary": 16}
    assert contents(path) == contents(extract(dataset, output=tmp_path / "whole", workers=1, **options))
