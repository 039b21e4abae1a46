import os
import signal
import subprocess
import sys
import time

import pytest

from vltk.errors import VltkError
from vltk.jobs.local import report_progress, run_jobs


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


def test_workers_die_with_their_parent(pytestconfig):
    script = "from tests.jobs.test_local import *; list(run_jobs(misbehave, ['sleep', 'sleep'], 2))"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=pytestconfig.rootpath
    ) as parent:
        assert len({parent.stdout.readline() for _ in range(2)}) == 2
        parent.kill()
        parent.communicate(timeout=30)  # stdout ends only when every worker has let go of it
