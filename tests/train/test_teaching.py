from copy import copy

import pytest
import torch
import torch.nn.functional as F

from tests import made_up
from vltk.batches.streams import Layout
from vltk.systems import SYSTEMS
from vltk.train.gradients import Gradients
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.teaching import Teacher, Teaching

HARD = {"negatives": "hardest", "contrastive_weight": 1}


def pair(arch, teaching=None, **settings):
    student, model = made_up.model(arch, **settings), made_up.model(arch, **settings)
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    (teacher := Teacher(model, teaching or Teaching())).teach(student)
    return student, teacher


@pytest.mark.parametrize(("arch", "settings"), [*((arch, {}) for arch in SYSTEMS), ("lxmert", HARD)])
@torch.no_grad()
def test_a_teacher_meets_the_masks_and_negatives_of_its_student(arch, settings, monkeypatch):
    (student, teacher), batch, chosen = pair(arch, **settings), made_up.batch(), []
    select, entropy = Layout.select, F.cross_entropy
    monkeypatch.setattr(
        Layout, "select", lambda layout, some: chosen.append(list(some)) or select(layout, some)
    )
    monkeypatch.setattr(
        F, "cross_entropy", lambda a, b, **rest: chosen.append(b.tolist()) or entropy(a, b, **rest)
    )
    firsts = []
    teacher.model.register_forward_pre_hook(lambda *_: firsts.append(len(chosen)))
    mixed = student(batch)
    assert teacher.guided and all(loss.total.isfinite() for loss in mixed.values())
    # TDEN's second pass has no teacher. VIVO's rows are the same, whichever tag each gets.
    if not student.untaught and arch not in ("tden", "vivo"):
        assert all(one in chosen[: firsts[0]] for one in chosen[firsts[0] :])


@torch.no_grad()
def test_the_loss_is_hintons():
    (student, teacher), batch = pair("clip", Teaching(0.25, 3)), made_up.batch()
    ours, theirs = (
        one.similarity(one.encode_text(batch.text), one.encode_images(batch.visual))
        for one in (student, teacher.model)
    )
    expected = sum(
        0.75 * F.cross_entropy(a, torch.arange(8))
        + 0.25 * 9 * F.kl_div((a / 3).log_softmax(1), (b / 3).softmax(1), reduction="batchmean")
        for a, b in ((ours, theirs), (ours.T, theirs.T))
    )
    assert float(student(batch)["contrastive"].mean) == pytest.approx(float(expected) / 2, rel=1e-4)
    alone = made_up.model("clip").eval()
    assert student.eval()(batch)["contrastive"].total == alone(batch)["contrastive"].total


@torch.no_grad()
def test_losses_are_mixed_once_and_with_their_weights_when_a_task_asks_the_system_for_them(monkeypatch):
    (student, _), batch = pair("dall-e"), made_up.batch()
    plain, own = student(batch), type(student).forward

    def forward(system, given):
        if given is batch:
            return own(system, given)
        return {name: loss.weighted(0.25) for name, loss in system(batch).items()}

    monkeypatch.setattr(type(student), "forward", forward)
    for name, loss in pair("dall-e")[0](copy(batch)).items():
        assert float(loss.total) == pytest.approx(0.25 * float(plain[name].total), rel=1e-5)


@pytest.mark.parametrize(("arch", "name"), [("unimo", "matching"), ("univl", "mil")])
def test_a_choice_with_several_right_answers_is_guided(arch, name):
    student, teacher = pair(arch)
    student(made_up.batch())
    assert name in teacher.guided


@pytest.mark.parametrize(
    ("arch", "settings"),
    [("lxmert", HARD), ("siglip", {}), ("brivl", {}), ("villa", {}), ("dall-e", {}), ("univl", {})],
)
def test_passes_add_up_to_the_whole_batch(arch, settings):
    found = []
    for micro_batch in (9, 2):
        student, _ = pair(arch, **settings)
        values = Gradients(student, Optimiser(student, torch.float32), ALONE, micro_batch).fill(
            made_up.batch(9)
        )
        found.append(values | {name: one.grad for name, one in student.named_parameters()})
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
