"""A process for each GPU, as far as that can be seen without one."""

import os
import time

import pytest
import torch

from vltk.jobs.runner import LocalRunner, Staff
from vltk.stages.placement import Placement


def note_gpu(file):
    file.write_text(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    while len(list(file.parent.iterdir())) < 2:  # so that one worker cannot take all
        time.sleep(0.01)


@pytest.mark.parametrize(("allowed", "seen"), [(None, {"0", "1"}), ("5, GPU-ab", {"5", "GPU-ab"})])
def test_each_worker_sees_one_of_the_allowed_gpus(allowed, seen, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if allowed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    files = [tmp_path / str(number) for number in range(8)]
    LocalRunner(2).each(note_gpu, files, Staff(2, has_gpu=True), lambda count: None, tmp_path)
    pairs = {file.read_text() for file in files}
    assert len(pairs) == 2 and {pair.split()[1] for pair in pairs} == seen
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == allowed


@pytest.mark.parametrize(
    ("device", "cores", "shards", "staff"),
    [
        (None, 32, 100, Staff(4, 8, True)),
        ("cuda", 128, 100, Staff(4, 16, True)),
        (None, 32, 2, Staff(2, 16, True)),
        (None, 2, 100, Staff(2, 1, True)),
        ("cuda:2", 32, 100, Staff(1, 16)),
        ("cpu", 32, 100, Staff(4, 8)),
    ],
)
def test_four_gpus_are_all_used_unless_one_is_named(device, cores, shards, staff, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    runner = LocalRunner(cores)
    assert Placement.choose(runner, device, "fp32").staff(runner, "image", shards) == staff
