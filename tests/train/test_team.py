"""Only the leader writes. The others must allow for the time that takes."""

import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tests import made_up
from vltk.stages.pretrain.request import Execution, Request
from vltk.stages.pretrain.run import run_pretraining
from vltk.train import logs, run
from vltk.train.launch import launch
from vltk.train.optimiser import Optimiser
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
    given = dict.fromkeys(["init", "mix", "epochs", "minutes", "val_split", "precision", "output"])
    given |= {"arch": "clip", "size": "tiny", "steps": 5, "batch_size": 4, "settings": {}}
    request = Request.settle(given | {"seed": 0, "train_split": "train"})
    execution = Execution(None, "cpu", False, None, False, None, None, Allowance(steps=1), ["slow"])
    work = partial(run_pretraining, [shapes.dataset], request, execution, tmp_path, False, time.time())
    with pytest.raises(Stopped):
        launch(partial(with_a_slow_log, work), 2)
    assert (tmp_path / "closed").exists()
