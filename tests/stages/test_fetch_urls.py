"""`fetch` on URL lists, served from loopback."""

import io
import signal
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.conftest import VLTK
from tests.servers import answer, in_turn, picture, redirect, serve, stream
from tests.stages.test_fetch import captions_by_url, index, make_folder, shard_files
from vltk.errors import UsageError, VltkError
from vltk.sources import cc3m
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.inspect import inspect
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact

PICTURES = {f"/{n}.jpg": picture(n) for n in range(300)}
LATER = answer(503, headers={"Retry-After": "3600"})


@pytest.fixture
def server():
    with serve(PICTURES) as server:
        yield server


@pytest.fixture
def write_list(server, tmp_path):
    """A CC3M list of the numbered pictures."""

    def write(numbers):
        lines = [f'line {at} has a " in it\t{server.url}/{n}.jpg\n' for at, n in enumerate(numbers)]
        (tmp_path / "list.tsv").write_text("".join(lines))
        return tmp_path / "list.tsv"

    return write


def test_each_url_is_fetched_once_with_all_its_captions_even_under_a_limit(server, write_list):
    path = fetch("cc3m", from_=write_list([*range(20)] * 3), limit=10, allow_private=True)
    assert sorted(server.paths) == sorted(f"/{n}.jpg" for n in range(10))
    assert captions_by_url(path) == {
        f"{server.url}/{n}.jpg": [f'line {at} has a " in it' for at in (n, n + 20, n + 40)] for n in range(10)
    }
    assert set(Artifact.open(path).manifest.counts["splits"]) == {"train", "val"}


def test_every_failure_is_a_row_and_a_line_of_the_summary(vltk, server, write_list):
    server.routes |= {
        "/1.jpg": answer(404),
        "/2.jpg": b"<html>Parked</html>",
        "/3.jpg": PICTURES["/3.jpg"][:700],
    }
    result = vltk("fetch", write_list(range(5)), "--allow-private")
    outcomes = [(row["status"], row["failure"]) for row in index(result.stdout.strip())]
    assert outcomes == [
        ("success", None),
        ("failed_to_download", "not_found"),
        ("failed_to_resize", "not_image"),
        ("failed_to_resize", "corrupt_image"),
        ("success", None),
    ]
    assert all(
        text in result.stderr for text in ("Stored 2 of 5", "not_found", "a web page", "corrupt_image")
    )


def test_running_again_retries_only_temporary_failures(server, write_list):
    server.routes |= {"/1.jpg": answer(404), "/4.jpg": LATER}
    urls = write_list(range(6))

    def run():
        server.requests.clear()
        return Artifact.open(fetch(urls, allow_private=True, per_host=1))

    first = run()
    before = shard_files(first.path)
    assert first.manifest.counts["failures"] == {"rate_limited": 2, "not_found": 1}
    assert run().revision == 1 and shard_files(first.path) == before  # nothing gained, so nothing new
    server.routes["/4.jpg"] = PICTURES["/4.jpg"]
    second = run()
    assert server.paths == ["/4.jpg", "/5.jpg"]
    assert second.revision == 2 and shard_files(first.path).items() > before.items()
    assert second.manifest.counts["failures"] == {"not_found": 1}
    stored = [(int(row["key"]), row["url"]) for row in index(first.path) if row["status"] == "success"]
    assert stored == [(n, f"{server.url}/{n}.jpg") for n in (0, 2, 3, 4, 5)]
    assert run().revision == 2 and server.requests == []

    first.shards[0].tar_path.unlink()  # making it again must not store the retried rows twice
    assert run().manifest.counts["success"] == 5


def test_other_commands_are_right_about_a_dataset_that_was_retried_and_grown(server, write_list, capfd):
    urls, options = write_list(range(40)), {"allow_private": True, "per_host": 1, "workers": 1}
    server.routes["/17.jpg"] = LATER
    path = fetch(urls, limit=20, **options)
    first = extract(path, image_size=64, regions=2, workers=1)
    server.routes |= {"/17.jpg": PICTURES["/17.jpg"], "/39.jpg": LATER}
    fetch(urls, limit=20, **options)
    capfd.readouterr()
    fetch(urls, **options)
    assert "39.jpg" in capfd.readouterr().err  # the example is a row that is still failing
    assert extract(path, image_size=64, regions=2, workers=1) == first
    assert verify(path) == verify(first) == []
    summary = inspect(path)
    assert (summary["revision"], summary["counts"]["rows"], summary["counts"]["success"]) == (3, 40, 39)
    assert summary["tables"]["captions"] == summary["counts"]["splits"]
    assert sorted(map(int, Artifact.open(first).stored(["key"])["key"].to_pylist())) == list(range(39))

    manifest = Artifact.open(path).manifest
    manifest.revisions.pop()
    manifest.write(path)
    assert verify(path) == ["The shards hold 20 samples, but the manifest counts 39."]


def test_a_shard_made_again_keeps_no_captions_of_images_that_have_gone(server, write_list):
    urls = write_list(range(20))
    path = fetch(urls, allow_private=True)
    (path / "00001.parquet").unlink()
    server.routes = {}
    fetch(urls, allow_private=True)
    assert len(captions_by_url(path)) == Artifact.open(path).manifest.counts["success"] == 16


@pytest.mark.parametrize("rows", [3, 300])
def test_private_addresses_need_leave_and_the_error_says_so(server, write_list, rows):
    urls = write_list(range(rows))
    with pytest.raises(VltkError, match="pass --allow-private"):
        fetch(urls, workers=1)
    assert server.requests == []
    counts = Artifact.open(fetch(urls, allow_private=True, workers=1)).manifest.counts
    assert (counts["success"], counts["failures"], set(counts["splits"])) == (rows, {}, {"train", "val"})


def test_a_run_in_which_nearly_all_fails_stops_early_and_can_be_made_to_go_on(server, write_list):
    urls = write_list([*range(1000, 2500), 0])
    with pytest.raises(VltkError, match=r"Stopped.*not_found"):
        fetch(urls, allow_private=True, workers=1)
    assert len(server.paths) < 700
    assert Artifact.open(fetch(urls, allow_private=True, workers=1)).manifest.counts["success"] == 1


def test_after_a_total_failure_even_missing_pages_are_tried_again(server, write_list):
    server.routes = {}
    with pytest.raises(VltkError, match="no usable image in 5 rows"):
        fetch(write_list(range(5)), allow_private=True)
    server.routes = PICTURES
    assert [row["status"] for row in index(fetch(write_list(range(5)), allow_private=True))] == [
        "success"
    ] * 5


def test_a_changed_list_is_noticed(write_list):
    path = fetch(write_list([1, 2]), allow_private=True)
    with pytest.raises(UsageError, match=r"source has changed.*--update"):
        fetch(write_list([0, 1, 2]), allow_private=True, output=path)
    assert len(index(fetch(write_list([0, 1, 2]), allow_private=True))) == 3


def test_the_per_host_limit_holds_over_all_workers(server, write_list):
    server.routes = {path: answer(body=data, delay=0.01) for path, data in PICTURES.items()}
    path = fetch(write_list(range(160)), allow_private=True, workers=3, per_host=2)
    assert Artifact.open(path).manifest.counts["success"] == 160
    assert server.most_at_once == 2


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stuck_url_holds_up_one_shard_and_a_stopped_run_resumes(server, write_list, tmp_path, stop, status):
    urls, out = write_list(range(160)), tmp_path / "out"
    expected = shard_files(fetch(urls, allow_private=True, workers=1))
    server.routes["/0.jpg"] = stream(b"x", count=1000, pause=0.05)
    workers = "2" if stop == signal.SIGKILL else "1"
    process = subprocess.Popen([*VLTK, "fetch", urls, "--allow-private", "--workers", workers, "-o", out])
    while process.poll() is None and len(list(out.glob("*.parquet"))) < 9:
        time.sleep(0.01)
    process.send_signal(stop)
    assert process.wait(10) == status
    server.routes["/0.jpg"] = PICTURES["/0.jpg"]
    server.requests.clear()
    assert shard_files(fetch(urls, allow_private=True, output=out)) == expected
    assert len(server.paths) == 16


def test_the_shard_of_a_worker_that_dies_is_tried_again(server, write_list, tmp_path):
    urls, out = write_list(range(160)), tmp_path / "out"
    expected = shard_files(fetch(urls, allow_private=True, workers=1))
    server.routes["/0.jpg"] = in_turn(stream(b"x", count=1000, pause=0.05), answer(body=PICTURES["/0.jpg"]))
    process = subprocess.Popen([*VLTK, "fetch", urls, "--allow-private", "--workers", "2", "-o", out])
    while process.poll() is None and len(list(out.glob("*.parquet"))) < 9:
        time.sleep(0.01)
    next(c for c in psutil.Process(process.pid).children() if "spawn_main" in " ".join(c.cmdline())).kill()
    assert process.wait(20) == 0
    assert shard_files(out) == expected


def test_a_host_that_turns_us_away_is_left_alone_and_its_rows_are_kept_for_later(server, write_list):
    urls = write_list(range(60))

    def counts():
        server.requests.clear()
        return Artifact.open(fetch(urls, allow_private=True, per_host=1, workers=1)).manifest.counts

    server.routes = dict.fromkeys(
        PICTURES, in_turn(*(answer(body=picture(n)) for n in range(20)), answer(403))
    )
    assert counts()["failures"] == {"refused": 40} and len(server.paths) == 22
    assert counts()["failures"] == {"refused": 40} and len(server.paths) == 2
    server.routes = PICTURES
    assert counts()["success"] == 60 and len(server.paths) == 40


def test_where_redirects_end_is_recorded_and_loops_are_told_from_long_chains(vltk, server, write_list):
    server.routes |= {"/1.jpg": redirect("9.jpg"), "/2.jpg": redirect("2.jpg")}
    server.routes |= {f"/{n}.jpg": redirect(f"{n + 1}.jpg") for n in range(3, 9)}
    result = vltk("fetch", write_list(range(4)), "--allow-private", "--max-redirects", 3)
    rows = index(result.stdout.strip())
    assert [row["final_url"] for row in rows[:2]] == [None, f"{server.url}/9.jpg"]
    assert "loop" in rows[2]["error_message"] and "more than 3" in rows[3]["error_message"]


def test_many_lists_a_pattern_and_their_folder_are_one_source(vltk, server, tmp_path):
    lists = {f"{n:03d}.csv": f"url,caption\n{server.url}/{n}.jpg,list {n}\n" for n in range(3)}
    folder = make_folder(tmp_path / "lists", lists)
    result = vltk("fetch", *reversed(lists), "--allow-private", cwd=folder)
    path = result.stdout.strip()
    assert [row["caption"] for row in index(path)] == ["list 0", "list 1", "list 2"]
    assert "Reading 3 lists" in result.stderr
    assert {str(fetch(f"{folder}/{pattern}")) for pattern in ("{000..002}.csv", "*.csv", "")} == {path}
    with pytest.raises(VltkError, match=r"003\.csv does not exist"):
        fetch(f"{folder}/{{000..003}}.csv")
    with pytest.raises(UsageError, match="Name one folder"):
        fetch([folder, folder / "000.csv"])
    with pytest.raises(UsageError, match=r"\.csv and \.txt files"):
        fetch(make_folder(folder, {"README.txt": "Our lists"}))


def test_memory_does_not_grow_with_the_list(server, tmp_path):
    def peak_bytes(rows):
        path = tmp_path / f"{rows}.tsv"
        path.write_text("".join(f"{'word ' * 100}\t{server.url}/{n}.jpg\n" for n in range(rows)))
        code = "import sys, psutil, threading; from vltk.stages.fetch import fetch\n"
        code += (
            "job = threading.Thread(target=fetch, args=sys.argv[1:], kwargs={'dry_run': True}); job.start()\n"
        )
        code += "while job.is_alive(): print(psutil.Process().memory_info().rss); job.join(0.01)"
        result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
        assert f"Fetching {rows:,} images" in result.stderr
        return max(map(int, result.stdout.split()))

    assert peak_bytes(100_000) - peak_bytes(5000) < 20_000_000  # the longer list has 53 MB


def parquet(server, numbers):
    file = io.BytesIO()
    urls = [f"{server.url}/{n}.jpg" for n in numbers]
    pq.write_table(pa.table({"caption": [f"picture {n}" for n in numbers], "image_url": urls}), file)
    return file.getvalue()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    parts = {
        "train/0000": range(20_000),
        "train/0001": range(20_000, 20_010),
        "validation/0000": range(290, 300),
    }
    with serve(
        {f"/{cc3m.MIRROR}/{name}.parquet": parquet(server, rows) for name, rows in parts.items()}
    ) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("VLTK_CACHE", str(tmp_path / "cache"))
        yield hub


def test_cc3m_downloads_only_the_lists_that_it_needs_and_only_once(hub):
    fetch("cc3m", limit=20, dry_run=True)
    assert hub.paths == []
    path = fetch("cc3m", limit=20, allow_private=True)
    assert [row["caption"] for row in index(path) if row["split"] == "validation"] == [
        "picture 290",
        "picture 291",
    ]
    assert fetch("cc3m", limit=30, allow_private=True) == path
    assert Artifact.open(path).manifest.counts["splits"] == {"train": 27, "validation": 3}
    assert [path.partition("unlabeled/")[2] for path in hub.paths] == [
        "validation/0000.parquet",
        "train/0000.parquet",
    ]


@pytest.mark.parametrize(
    "route",
    [
        answer(403),
        stream(b"PAR1", count=1, length=100),
        answer(body=b"Sign in", headers={"Content-Type": "text/html"}),
    ],
)
def test_a_failing_mirror_points_to_from_and_spoils_no_cache(hub, route):
    whole = dict(hub.routes)
    hub.routes = dict.fromkeys(whole, route)
    with pytest.raises(VltkError, match="pass --from"):
        fetch("cc3m", limit=5, allow_private=True)
    hub.routes = whole
    assert len(index(fetch("cc3m", limit=5, allow_private=True))) == 5


def test_cc3m_from_a_folder_with_both_official_lists(server, tmp_path):
    (tmp_path / "Train_GCC-training.tsv").write_text(f"a dog\t{server.url}/0.jpg\n")
    (tmp_path / "Validation_GCC-1.1.0-Validation.tsv").write_text(f"a cat\t{server.url}/1.jpg\n")
    rows = index(fetch("cc3m", from_=tmp_path, allow_private=True))
    assert [(row["caption"], row["split"]) for row in rows] == [("a dog", "train"), ("a cat", "validation")]


def test_cc3m_from_a_copy_of_the_hubs_folder(server, tmp_path):
    files = {"train/0000.parquet": parquet(server, [0, 1]), "validation/0000.parquet": parquet(server, [1])}
    files |= {".cache/train/0000.parquet.metadata": "x", "train/0001.parquet.part": "x"}
    rows = index(fetch("cc3m", from_=make_folder(tmp_path / "copy", files), allow_private=True))
    assert [(row["caption"], row["split"]) for row in rows] == [
        ("picture 0", "train"),
        ("picture 1", "validation"),
    ]
