"""One batch gives one gradient, however it is divided."""

import faulthandler
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests import made_up
from vltk.nn.encoders import set_execution
from vltk.systems import SYSTEMS
from vltk.train.gradients import Gradients
from vltk.train.launch import launch
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.slots import Slot, local

BATCH = 11  # which two ranks cannot share evenly
CASES = {arch: (arch, {}) for arch in SYSTEMS} | {
    "lxmert as published": ("lxmert", {"swap_half": True, "predict_mismatched": True}),
    "lxmert, adversarial": (
        "lxmert",
        {"contrastive_weight": 1, "adversarial_steps": 3, "adversarial_text": 0.1},
    ),
    "m6 with experts": ("m6", {"experts": 4}),
    "lxmert with contrast": ("lxmert", {"contrastive_weight": 2, "swap_half": True}),
}
# As (micro-batch, sharded). Every case is divided in the first two ways, and some in all.
WAYS = [(BATCH, False), (3, True), (BATCH, True), (2, False)]
RANKED = [
    (case, *way) for case in CASES for way in (WAYS if case.startswith(("lxmert", "clip")) else WAYS[:2])
]


def gradients_of(case, micro_batch=BATCH, team=ALONE, sharded=False, dtype=torch.float32, recompute=False):
    arch, settings = CASES[case]
    model = made_up.model(arch, **settings)
    set_execution(model, recompute)
    optimiser = Optimiser(model, dtype, team, sharded)
    part = made_up.batch(BATCH).split(team.size)[team.rank]
    values = Gradients(model, optimiser, team, micro_batch).fill(part)
    found = {
        name: Slot.of(one, 1, False).whole(local(0 * one.detach() if one.grad is None else one.grad)).float()
        for name, one in model.named_parameters()
    }
    return found | values | {"norm": optimiser.gradient_norm()}


undivided = cache(gradients_of)


def on_two_ranks(team, store):
    torch.set_num_threads(1)
    found = {}
    with team.assembled(torch.device("cpu"), store):
        for case, micro_batch, sharded in RANKED:
            # Ranks that fall out of step would wait for ever. The last line names the case.
            print(case, micro_batch, sharded, flush=True)
            faulthandler.dump_traceback_later(90, exit=True)
            found[case, micro_batch, sharded] = gradients_of(case, micro_batch, team, sharded)
        found |= {
            ("bf16", 2, sharded): gradients_of("lxmert with contrast", 2, team, sharded, torch.bfloat16)
            for sharded in (False, True)
        }
    faulthandler.cancel_dump_traceback_later()
    return {key: {name: value.numpy() for name, value in values.items()} for key, values in found.items()}


@pytest.fixture(scope="module")
def two_ranks():
    return launch(on_two_ranks, 2)


@pytest.mark.parametrize("case", CASES)
def test_accumulation_equals_one_large_batch(case):
    torch.testing.assert_close(gradients_of(case, 1), undivided(case), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("case", "micro_batch", "sharded"), RANKED)
def test_two_ranks_equal_one(case, micro_batch, sharded, two_ranks):
    found = {name: torch.from_numpy(value) for name, value in two_ranks[case, micro_batch, sharded].items()}
    torch.testing.assert_close(found, undivided(case), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_two_ranks_in_bf16_are_close_to_one_in_fp32(sharded, two_ranks):
    expected = gradients_of("lxmert with contrast")
    found = torch.cat([torch.from_numpy(two_ranks["bf16", 2, sharded][name]).flatten() for name in expected])
    exact = torch.cat([value.flatten() for value in expected.values()])
    assert 0 < (found - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("arch", SYSTEMS)
def test_recomputing_changes_nothing_even_with_dropout(arch, monkeypatch):
    monkeypatch.setitem(CASES, arch, (arch, {"dropout": 0.2}))
    torch.testing.assert_close(gradients_of(arch, recompute=True), gradients_of(arch), atol=0, rtol=0)


def test_the_gradients_of_many_bf16_passes_add_up():
    model = made_up.model("lxmert")
    optimiser, gain = Optimiser(model, torch.bfloat16), model.word_head.transform.norm.weight
    for _ in range(512):  # in bf16, 256 + 1 is 256
        gain.grad = torch.ones_like(gain)
        optimiser.set_gradients_aside()
    optimiser.restore_gradients()
    assert gain.grad.unique().tolist() == [512]


def test_both_passes_of_a_contrastive_step_drop_the_same_units():
    """Otherwise the gradient would not be that of the loss that is reported."""
    model, batch = made_up.model("clip", dropout=0.3), made_up.batch(8)
    gradients, scale = (
        Gradients(model, Optimiser(model, torch.float32), ALONE, 2),
        model.contrast_head.log_scale,
    )
    gradients.fill(batch)
    slope, losses = scale.grad.item(), []
    for change in (0.01, -0.02):
        scale.data += change
        losses.append(gradients.fill(batch)["loss"].item())
    assert slope == pytest.approx((losses[0] - losses[1]) / 0.02, rel=0.01)


def test_fsdp_of_any_version_finds_the_losses_tensors():
    (loss,) = (losses := made_up.model("clip")(made_up.batch())).values()
    assert {id(loss.total), *map(id, loss.coupling.vectors)} <= set(map(id, tree_leaves(losses)))


def test_an_objective_that_is_left_out_leaves_its_head_alone():
    model = made_up.model("lxmert")
    batch = replace(made_up.batch(16), objectives=frozenset({"mlm"}))
    assert list(Gradients(model, Optimiser(model, torch.float32), ALONE, 16).fill(batch)) == ["loss", "mlm"]
    assert model.word_head.bias.grad.any()
    assert model.match_head.classifier.weight.grad is model.region_transform.dense.weight.grad is None
