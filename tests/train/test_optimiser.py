import copy

import pytest
import torch

from tests import made_up
from vltk.nn.layers import Linear
from vltk.train.optimiser import Optimiser
from vltk.train.schedule import learning_rate


@pytest.mark.parametrize("muon", [False, True])
def test_updates_equal_those_of_torchs_optimisers(muon):
    ours = made_up.model("lxmert", muon=muon, weight_decay=0.5)
    theirs, start, optimiser = copy.deepcopy(ours), copy.deepcopy(ours), Optimiser(ours, torch.float32)
    matrices = [
        m.weight for m in theirs.modules() if muon and isinstance(m, Linear) and min(m.weight.shape) >= 16
    ]
    rest = [p for p in theirs.parameters() if p not in set(matrices)]
    groups = [{"params": [p]} | {"weight_decay": 0.5 * (p.ndim > 1)} for p in rest]
    oracles = [torch.optim.AdamW(groups, 0.01, (0.9, ours.preset.beta2), eps=1e-6)]
    if muon:
        oracles.append(torch.optim.Muon(matrices, 0.01, 0.5, adjust_lr_fn="match_rms_adamw"))

    for step in range(3):
        ours.total(ours(made_up.batch(32, seed=step))).backward()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = mine.grad.clone()
        torch.testing.assert_close(
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1), optimiser.gradient_norm()
        )
        optimiser.step(0.01, optimiser.gradient_norm())
        for oracle in oracles:
            oracle.step()

    for mine, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        # Torch's Muon always works in bf16, whose noise it magnifies in a gradient of low rank.
        tolerance = 0.25 if other in set(matrices) else 1e-3
        assert (mine - other).norm() <= tolerance * (other - first).norm()


def test_updates_too_small_for_bf16_still_add_up():
    model = made_up.model("lxmert")
    optimiser = Optimiser(model, torch.bfloat16)
    gain = model.word_head.transform.norm.weight
    before = gain.detach().float()
    for _ in range(100):  # bf16 cannot tell 1 from 1.001
        gain.grad = torch.ones_like(gain)
        optimiser.step(1e-3, optimiser.gradient_norm())
    assert gain.dtype == torch.bfloat16
    torch.testing.assert_close(gain.float(), before - 0.1, atol=0.01, rtol=0)


def test_the_rate_rises_and_then_falls_to_zero():
    preset = made_up.model("lxmert", learning_rate=1, warmup=0.2).preset
    assert [learning_rate(preset, spent) for spent in (0.1, 0.2, 0.6, 1, 1.1)] == pytest.approx(
        [0.5, 1, 0.5, 0, 0]
    )
