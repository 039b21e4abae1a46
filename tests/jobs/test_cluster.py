"""`--runner ray`, on a real cluster of two nodes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from ipaddress import ip_address

import psutil
import pytest

from tests.jobs.test_parts import PATCHES, contents, start, wait_until, write_list
from tests.object_store import BUCKET, find_server, object_store
from tests.ray_cluster import ENVIRONMENT, ray_cluster
from tests.servers import answer, picture, serve
from vltk.errors import UsageError, VltkError
from vltk.jobs.local import report_progress
from vltk.jobs.runner import Staff, open_runner
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.filter import filter_dataset
from vltk.store.manifest import MANIFEST

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The process that runs it. This one joins it once, for all the tests."""
    if not find_spec("ray"):
        pytest.skip("needs the extra `ray`")
    store = object_store(tmp_path_factory.mktemp("seaweed")) if find_server() else nullcontext()
    with store, ray_cluster() as (address, pid), pytest.MonkeyPatch.context() as patch:
        for name, value in (ENVIRONMENT | {"RAY_ADDRESS": address}).items():
            patch.setenv(name, value)
        with open_runner("ray", None):
            yield psutil.Process(pid)


@pytest.fixture
def each(cluster, tmp_path):
    (tmp_path / MANIFEST).touch()

    def run(function, jobs, staff=Staff(2), folder=tmp_path):  # noqa: B008
        counts = []
        with open_runner("ray", None) as runner:
            runner.each(function, jobs, staff, counts.append, folder)
        return sum(counts)

    return run


def workers_of(cluster):
    def is_worker(process):
        try:
            return "ray::Worker" in " ".join(process.cmdline())
        except psutil.Error:
            return False

    return list(filter(is_worker, cluster.children(recursive=True)))


def note_node(folder, number):
    import ray

    (folder / f"{number}.node").write_text(ray.get_runtime_context().get_node_id())
    report_progress(3)
    while len(list(folder.glob("*.node"))) < 2:  # so that one worker cannot take all
        time.sleep(0.01)


def die(folder, deaths, number):
    report_progress()
    with (folder / f"{number}.tries").open("a") as file:
        file.write("x")
    if number == 3 and (folder / "3.tries").stat().st_size <= deaths:
        time.sleep(1)  # the other worker finishes, and is let go
        os.kill(os.getpid(), signal.SIGKILL)


def fail(error):
    raise error


def test_the_default_runner_leaves_ray_alone(tmp_path):
    code = "import sys, vltk; vltk.filter_dataset(vltk.fetch('shapes', limit=9), min_words=1); "
    subprocess.run([sys.executable, "-c", f"{code}assert 'ray' not in sys.modules"], check=True)


@slow
def test_the_test_cluster_keeps_to_loopback(cluster):
    sockets = [one for process in cluster.children(recursive=True) for one in process.net_connections()]
    hosts = {
        ip_address(end.ip.removeprefix("::ffff:")) for one in sockets for end in (one.laddr, one.raddr) if end
    }
    assert hosts and all(host.is_loopback for host in hosts), hosts


@slow
def test_both_nodes_work_and_report(each, tmp_path):
    assert each(partial(note_node, tmp_path), range(7)) == 21
    assert len({file.read_text() for file in tmp_path.glob("*.node")}) == 2


@slow
def test_a_worker_is_given_a_gpu_of_its_own(each, tmp_path):
    note = lambda file: file.write_text(os.environ["CUDA_VISIBLE_DEVICES"])  # noqa: E731
    files = [tmp_path / name for name in "abc"]
    each(note, files, Staff(2, has_gpu=True))
    assert [file.read_text() for file in files] == ["0"] * 3


@slow
def test_a_dead_worker_s_job_is_tried_again_but_not_for_ever(each, tmp_path):
    assert each(partial(die, tmp_path, 1), range(4)) == 4
    assert [(tmp_path / f"{number}.tries").read_text() for number in range(4)] == ["x", "x", "x", "xx"]
    with pytest.raises(VltkError, match=r"A Ray worker on \S+ died"):
        each(partial(die, tmp_path, 99), [3])


@slow
def test_errors_arrive_as_they_were_raised(each, tmp_path):
    with pytest.raises(UsageError, match=r"^Wrong: mend it\.$"):
        each(fail, [UsageError("Wrong: mend it.")])
    with pytest.raises(KeyError, match="in fail"):  # a bug keeps the worker's traceback
        each(fail, [KeyError("bug")])
    with pytest.raises(VltkError, match="cannot see"):
        each(print, [1], folder=tmp_path / "on-another-disk")


@slow
def test_the_stages_make_what_they_make_here(cluster, tmp_path):
    def run(name, **how):
        folder = tmp_path / name
        dataset = fetch(urls, allow_private=True, output=folder / "dataset", **how)
        assert server.most_at_once <= 6
        kept = filter_dataset(dataset, duplicates="near", output=folder / "kept", **how)
        features = extract(kept, device="cpu", output=folder / "features", **PATCHES, **how)
        return list(map(contents, (dataset, kept, features)))

    with serve({f"/{n}.jpg": answer(body=picture(n % 500), delay=0.01) for n in range(600)}) as server:
        urls = write_list(tmp_path / "list.tsv", server, range(600))
        assert run("ray", runner="ray") == run("local", workers=1)


@slow
def test_ray_and_parts_write_to_a_store(cluster, tmp_path):
    if not find_server():
        pytest.skip("needs SeaweedFS: put `weed` on PATH, or name it in VLTK_WEED")
    whole = contents(fetch("shapes", limit=130, image_size=32, workers=1))
    assert contents(fetch("shapes", limit=130, image_size=32, runner="ray", output=f"{BUCKET}/ray")) == whole
    command = ["fetch", "shapes", "--limit", 130, "--image-size", 32, "--workers", 1, "-o", f"{BUCKET}/parts"]
    parts = [start(*command, "--part", f"{number}/3") for number in (1, 2, 3)]
    printed = [part.communicate(timeout=120) for part in parts]
    assert [part.returncode for part in parts] == [0, 0, 0], printed
    assert contents(f"{BUCKET}/parts") == whole


@slow
def test_extract_asks_the_node_that_has_a_gpu_about_it(cluster):
    import torch  # the workers import this module, and most need none

    is_real = torch.cuda.is_available()
    with nullcontext() if is_real else pytest.raises(UsageError, match="no device 'cuda'"):
        extract(fetch("shapes", limit=3), runner="ray", **PATCHES)


@slow
@pytest.mark.parametrize("victim", ["worker", "driver", "interrupt"])
def test_after_a_kill_or_ctrl_c_the_same_command_finishes(victim, cluster, tmp_path):
    opened = threading.Event()
    routes = {f"/{n}.jpg": picture(n) for n in range(150)}
    routes["/149.jpg"] = lambda handler: opened.wait(90) and answer(body=picture(149))(handler)
    with serve(routes) as server:
        urls, path = write_list(tmp_path / "list.tsv", server, range(150)), tmp_path / "out"
        driver = start("fetch", urls, "--allow-private", "--runner", "ray", "-o", path)
        try:
            wait_until(lambda: "/149.jpg" in server.paths and any(path.glob("*.parquet")))
            workers = workers_of(cluster)
            assert workers
            if victim == "worker":
                workers[0].kill()
            else:
                driver.send_signal(signal.SIGKILL if victim == "driver" else signal.SIGINT)
            wait_until(lambda: not any(worker.is_running() for worker in workers))
        finally:
            opened.set()
        _, said = driver.communicate(timeout=90)
        assert driver.returncode == {"worker": 0, "driver": -9, "interrupt": 130}[victim], said
        assert "Traceback" not in said and ("tried again" in said) == (victim == "worker")
        fetch(urls, allow_private=True, runner="ray", output=path)
        assert contents(path) == contents(fetch(urls, allow_private=True, output=tmp_path / "whole"))
