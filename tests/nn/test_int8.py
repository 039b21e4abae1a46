import gc
import weakref
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import made_up
from vltk.errors import UsageError
from vltk.nn import int8
from vltk.nn.layers import Linear, ScaledLinear, set_precision
from vltk.systems import SYSTEMS


def in_int8(model):
    int8.load_int8_state(copy := deepcopy(model), int8.int8_state(model))
    return copy.eval()


def layer_of(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 64, bias=False) if kind is nn.Linear else kind(96, 64))
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_()
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [Linear, ScaledLinear, nn.Linear])
def test_a_layer_is_near_its_original_and_no_row_affects_another(kind, dtype, monkeypatch):
    set_precision(small := in_int8(model := layer_of(kind)), dtype)
    rows = torch.randn(3, 7, 96) * torch.logspace(-3, 4, 7)[:, None]
    rows[0, 0] = 0
    with torch.profiler.profile() as profile:
        found = small(rows)
    products = {event.name for event in profile.events() if event.name.endswith(("mm", "pointwise"))}
    assert products == {"onednn::qlinear_pointwise" if int8.has_onednn() else "aten::mm"}
    assert ((found - model(rows)).norm(dim=-1) <= 0.03 * model(rows).norm(dim=-1)).all()
    assert torch.equal(found, torch.stack([small(row) for row in rows.flatten(0, 1)]).view_as(found))
    assert small(rows[:0]).shape == (0, 7, 64)

    monkeypatch.setattr(int8, "has_onednn", lambda: False)
    rounding = 8 * torch.finfo(dtype).eps + 1e-5  # so a score holds on other hardware
    assert ((small(rows) - found).norm(dim=-1) <= rounding * found.norm(dim=-1) + 1e-30).all()


@pytest.mark.parametrize("count", [1, 50])
def test_the_largest_weights_and_inputs_do_not_overflow(count):
    model = nn.Sequential(nn.Linear(256, 64, bias=False)).requires_grad_(False)
    model[0].weight.fill_(1)[::2] = -1
    rows = torch.ones(count, 256)
    torch.testing.assert_close(in_int8(model)(rows), model(rows))


def test_no_bf16_value_is_rounded_past_the_range_of_int8():
    every = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)[:, None]
    assert int8.rounded(torch.cat([every, -every]))[0].abs().max() <= 127


def test_it_cannot_be_trained():
    with pytest.raises(UsageError, match="cannot be trained"):
        in_int8(layer_of(Linear)).train()


@pytest.mark.parametrize("arch", SYSTEMS)
@torch.no_grad()
def test_every_system_has_nearly_its_own_losses(arch):
    model, batch = made_up.model(arch).eval(), made_up.batch()
    small = in_int8(model)
    assert any(isinstance(layer, int8.Int8Linear) for layer in small.modules())
    assert float(small.total(small(batch))) == pytest.approx(float(model.total(model(batch))), rel=0.05)


@pytest.mark.parametrize("arch", ["lxmert", "uniter", "clip"])
@torch.no_grad()
def test_a_pairs_score_does_not_depend_on_its_batch(arch):
    model, batch = in_int8(made_up.model(arch)), made_up.batch()

    def scores(part):
        return model.pair_scores(
            model.encode_text(part.text.select(part.places)), model.encode_images(part.visual)
        )

    together, alone = scores(batch), torch.cat(list(map(scores, batch.split(8))))
    # Attention adds in another order without padding, which now and then tips a rounding.
    assert F.l1_loss(alone, together, reduction="none").median() < 1e-5
    assert torch.allclose(alone, together, atol=0.05 * float(together.std()))


def test_a_dropped_model_frees_its_weights():
    model = nn.Sequential(Linear(64, 64))
    nn.init.normal_(model[0].weight)
    int8.load_int8_state(model, int8.int8_state(model))
    model(torch.ones(2, 64))
    integers = weakref.ref(model[0].integers)
    del model
    gc.collect()
    assert integers() is None
