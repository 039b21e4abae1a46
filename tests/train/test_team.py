"""Checkpoints, stops and validation, in which the leader does more than the others."""

import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests import made_up
from tests.stages.test_pretrain import metrics
from vltk.stages.pretrain.run import Pretraining
from vltk.stages.training.request import Execution, Request
from vltk.train import logs, loop, run
from vltk.train.launch import launch
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.stopping import Allowance, Stopped


def is_due_after_a_slow_checkpoint(folder, team, store):
    run.CHECKPOINT_EVERY_SECONDS = 0.2
    run.save_tensors = lambda *_, **notes: time.sleep(0.5)
    with team.assembled(torch.device("cpu"), store):
        progress = run.Run(folder, Optimiser(made_up.model("clip"), torch.float32, team), team)
        progress.record({"loss": torch.ones(()), "gradient_norm": torch.ones(())}, 0.1)
        progress.checkpoint()
        team.wait()
        return team.largest(progress.is_checkpoint_due)[0]


def test_a_slow_checkpoint_puts_off_the_next_on_every_rank(tmp_path):
    assert not launch(partial(is_due_after_a_slow_checkpoint, tmp_path), 2)


def work_for(shapes, folder, **changes):
    """What `pretrain` gives each rank, so that a test can first change something in the rank's process."""
    given = dict.fromkeys(["init", "mix", "epochs", "minutes", "val_split", "output"])
    given |= {"arch": "clip", "size": "tiny", "steps": 4, "batch_size": 8, "precision": "fp32", "seed": 0}
    request = Request.settle(given | {"settings": {"width": 32, "text_width": 32}, "train_split": "train"})
    execution = replace(Execution(None, "cpu", False, None, False, None, None, Allowance(), []), **changes)
    return Pretraining([shapes.dataset], request, execution, folder, False)


@contextmanager
def slow_to_close(folder, config, step):
    try:
        yield lambda step, values: None
    finally:
        time.sleep(1)
        (folder / "closed").touch()


def with_a_slow_log(work, team, store):
    logs.LOGS["slow"] = slow_to_close
    return work(team, store)


def test_a_team_that_stops_early_lets_the_leader_close_its_logs(shapes, tmp_path):
    work = work_for(shapes, tmp_path, stop_after=Allowance(steps=1), log=["slow"])
    with pytest.raises(Stopped):
        launch(partial(with_a_slow_log, work), 2)
    assert (tmp_path / "closed").exists()


def validating_often(work, team, store):
    with mock.patch.object(loop, "LEAST_STEPS_PER_VALIDATION", 0):
        return work(team, store)


def test_sliced_weights_are_validated_between_steps_as_whole_ones_are(shapes, tmp_path):
    sliced = launch(partial(validating_often, work_for(shapes, tmp_path / "sliced", fsdp=True)), 2)
    whole = validating_often(work_for(shapes, tmp_path / "whole"), ALONE, None)
    assert None not in metrics(whole)["val_loss"]
    for name in ("loss", "val_loss"):
        assert metrics(sliced)[name] == pytest.approx(metrics(whole)[name], rel=1e-4)
    best = (load_file(folder / "best.safetensors") for folder in (sliced, whole))
    torch.testing.assert_close(*best, atol=2e-3, rtol=0)
