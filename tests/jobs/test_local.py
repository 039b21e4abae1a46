import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from vltk.errors import VltkError
from vltk.jobs.local import report_progress, run_jobs, share_jobs


def double(number):
    report_progress(number)
    return 2 * number


def misbehave(how):
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raise":
        raise AttributeError("a bug")
    print(os.getpid(), flush=True)
    time.sleep(600)


@pytest.mark.parametrize("workers", [1, 3])
def test_every_job_runs_once_and_its_progress_arrives(workers):
    counts = []
    assert sorted(run_jobs(double, range(10), workers, counts.append)) == list(range(0, 20, 2))
    assert sum(counts) == 45


@pytest.mark.parametrize(("how", "error"), [("die", VltkError), ("raise", AttributeError)])
def test_one_failure_ends_the_other_workers(how, error):
    with pytest.raises(error):
        list(run_jobs(misbehave, ["sleep", how], 2))


def note_each(folder, jobs):
    for job in jobs:
        (folder / f"{job}-{os.getpid()}").touch(exist_ok=False)
        report_progress(job)


def misbehave_in_turn(jobs):
    for how in jobs:
        if how != "pass":
            misbehave(how[:5])


@pytest.mark.parametrize(("workers", "count"), [(1, 20), (2, 20), (3, 1), (2, 0)])
def test_shared_jobs_are_each_drawn_once(tmp_path, workers, count):
    counts = []
    share_jobs(partial(note_each, tmp_path), range(count), workers, counts.append)
    assert sorted(int(path.name.split("-")[0]) for path in tmp_path.iterdir()) == list(range(count))
    assert sum(counts) == sum(range(count))


@pytest.mark.parametrize(("how", "error"), [("die", VltkError), ("raise", AttributeError)])
def test_a_failure_ends_the_sharing_although_jobs_are_waiting(how, error):
    with pytest.raises(error):
        share_jobs(misbehave_in_turn, ["sleep", "pass", how, *["sleep" * 100_000] * 5], 2, lambda count: None)


def test_workers_die_with_their_parent(pytestconfig):
    script = "from tests.jobs.test_local import *; list(run_jobs(misbehave, ['sleep', 'sleep'], 2))"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=pytestconfig.rootpath
    ) as parent:
        assert len({parent.stdout.readline() for _ in range(2)}) == 2
        parent.kill()
        parent.communicate(timeout=30)  # stdout ends only when every worker has let go of it
