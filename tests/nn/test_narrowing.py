import pytest
import torch
from torch import nn

from tests import made_up
from vltk.nn.attention import Attention
from vltk.nn.heads import WordHead
from vltk.nn.layers import Linear, Shape, initialise
from vltk.nn.narrowing import start_from
from vltk.systems import SYSTEMS


def narrowed(build, large, small):
    torch.manual_seed(0)
    large, small = build(*large), build(*small)
    for parameter in large.parameters():
        nn.init.normal_(parameter)
    start_from(small, large)
    return large, small


@pytest.mark.parametrize(("more", "fewer"), [(64, 32), (48, 32), (96, 20)])
def test_queries_keys_and_values_keep_the_channels_that_the_output_reads(more, fewer):
    large, small = Attention(Shape(more, 2)), Attention(Shape(fewer, 2))
    channels = torch.arange(more).float()
    large.qkv.bias.data, large.out.bias.data = torch.cat([channels + 1000 * at for at in range(3)]), channels
    start_from(small, large)
    kept = small.out.bias
    assert len(kept.unique()) == fewer and (kept < more / 2).sum() == fewer / 2  # as many from each head
    assert torch.equal(small.qkv.bias, torch.cat([kept + 1000 * at for at in range(3)]))


def test_each_word_keeps_its_row_though_the_larger_table_has_spare_ones():
    large, small = narrowed(lambda width, words: WordHead(Shape(width, 2), words, False), (16, 50), (8, 37))
    assert torch.equal(small.decoder.weight, large.decoder.weight[:37, ::2])
    assert torch.equal(small.bias, large.bias[:37])


@pytest.mark.parametrize(("build", "rest"), [(Linear, ()), (lambda *sides: nn.Conv2d(*sides, 3), (3, 3))])
def test_a_layers_outputs_keep_their_scale(build, rest):
    large, small = narrowed(build, (256, 128), (64, 64))
    inputs = torch.randn(50, 256, *rest)
    assert small(inputs[:, ::4]).std().item() == pytest.approx(large(inputs).std().item(), rel=0.1)


def test_a_weight_that_is_larger_in_the_small_model_is_left_alone():
    large, small = Linear(8, 4), Linear(4, 8)
    initialise(small, 1)
    before = small.weight.clone()
    start_from(small, large)
    assert torch.equal(small.weight, before)


def test_a_narrowed_model_learns_sooner_than_a_random_one():
    batch = made_up.batch(16)

    def loss_after(steps, model):
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(steps):
            optimiser.zero_grad()
            (loss := model(batch)["mlm"].mean).backward()
            optimiser.step()
        return loss.item()

    loss_after(30, teacher := made_up.model("visualbert", width=64, layers=1))
    student, alone = (made_up.model("visualbert", width=48, layers=1) for _ in range(2))
    start_from(student, teacher)
    assert loss_after(3, student) < loss_after(3, alone) / 2


@pytest.mark.parametrize("arch", SYSTEMS)
@torch.no_grad()
def test_any_system_can_begin_from_a_wider_one(arch):
    student = made_up.model(arch)
    before = {name: one.clone() for name, one in student.named_parameters()}
    wider = {
        name: 2 * one for name, one in student.preset.settings().items() if name in ("width", "text_width")
    }
    start_from(student, made_up.model(arch, **wider))
    assert any(not torch.equal(one, before[name]) for name, one in student.named_parameters())
    assert student.total(student(made_up.batch())).isfinite()
