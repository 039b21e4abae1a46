"""A change that moves these curves changes every user's results, and belongs in the changelog."""

import pytest
import torch

from tests import made_up
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

EVERY_THIRD_LOSS = {  # as release 0.1.0 gave them
    "lxmert": [10.9551, 9.9089, 9.8689, 8.7855],
    "unified-vlp": [4.3489, 3.4819, 3.2503, 2.9856],
    "vilt": [4.5899, 4.4565, 3.9559, 3.9266],
    "clip": [2.9546, 2.9045, 1.5145, 1.1613],
}


@pytest.mark.parametrize("arch", EVERY_THIRD_LOSS)
def test_a_seeded_run_follows_its_stored_curve(arch):
    model = made_up.model(arch, muon=False)
    trainer = Trainer(model, Optimiser(model, torch.float32), ALONE, 16)
    losses = [trainer.update(made_up.batch(16, seed=step % 2, step=step), 3e-3)["loss"] for step in range(12)]
    assert torch.stack(losses[::3]).tolist() == pytest.approx(EVERY_THIRD_LOSS[arch], rel=2e-3)
