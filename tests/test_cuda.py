"""The CUDA path against the CPU's. Nothing here is downloaded."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests import made_up
from tests.stages.test_pretrain import metrics
from vltk.nn.encoders import set_execution
from vltk.stages.evaluate import evaluate
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.pretrain import pretrain
from vltk.systems import SYSTEMS
from vltk.train.gradients import Gradients
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.stopping import Stopped

pytestmark = pytest.mark.gpu
BATCH = 32


def batch_on(device, step=0):
    batch, device = made_up.batch(BATCH, seed=step, step=step), torch.device(device)
    visual, spare = (
        {name: one.to(device) for name, one in part.items()} for part in (batch.visual, batch.spare)
    )
    return replace(batch, text=batch.text.to(device), visual=visual, spare=spare)


def gradient(arch, device, dtype=torch.float32, micro_batch=BATCH, dropout=0, **execution):
    model = made_up.model(arch, heads=2, dropout=dropout).to(device)
    set_execution(model, **{"recompute": False} | execution)
    Gradients(model, Optimiser(model, dtype), ALONE, micro_batch).fill(batch_on(device))
    found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat([one.flatten().float().cpu() for one in found])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("arch", SYSTEMS)
def test_gradients_equal_those_on_the_cpu(arch):
    expected = gradient(arch, "cpu")
    assert error(gradient(arch, "cuda"), expected) < 1e-4
    assert error(gradient(arch, "cuda", micro_batch=5), expected) < 1e-4
    assert error(gradient(arch, "cuda", torch.bfloat16), expected) < 0.1


def test_compiling_and_recomputing_change_no_gradient():
    run = partial(gradient, "lxmert", "cuda", torch.bfloat16)
    assert error(run(compiled=True), gradient("lxmert", "cpu")) < 0.1
    assert error(run(dropout=0.2, recompute=True), run(dropout=0.2)) < 0.01


@pytest.mark.parametrize("muon", [False, True])
def test_steps_equal_those_on_the_cpu_and_never_wait_for_the_gpu(muon):
    losses = {}
    for device in ("cpu", "cuda"):
        model = made_up.model("lxmert", muon=muon, contrastive_weight=1, average_decay=0.9).to(device)
        trainer = Trainer(model, Optimiser(model, torch.float32), ALONE, BATCH)
        batches = [batch_on(device, step) for step in range(4)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses[device] = torch.stack([trainer.update(batch, 1e-3)["loss"] for batch in batches])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(losses["cuda"].cpu(), losses["cpu"], atol=0, rtol=1e-3)


@pytest.mark.parametrize("arch", ["clip", "lxmert"])
def test_a_model_resumes_learns_and_scores_as_it_does_on_the_cpu(arch):
    data = fetch("shapes", limit=1000, workers=1)
    settings = {}
    if arch == "lxmert":
        data, settings = (
            extract(data, features="patch", image_size=64),
            {"contrastive_weight": 4, "feature_dropout": 0},
        )
    train = partial(pretrain, data, arch=arch, size="tiny", steps=400, settings=settings, device="cuda")
    with pytest.raises(Stopped):
        train(stop_after="25steps")
    model = train()
    assert metrics(model)["step"] == list(range(1, 401))
    ours, cpu = (
        json.loads((evaluate(model, device=device, precision=precision) / "scores.json").read_text())[
            "scores"
        ]
        for device, precision in (("cuda", "bf16"), ("cpu", "fp32"))
    )
    assert ours["t2i_r10"] == pytest.approx(cpu["t2i_r10"], abs=2)
    assert ours["t2i_r10"] > 30  # chance is 10
