"""VILLA's training, against the published algorithm written out plainly."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests import made_up
from tests.stages.test_pretrain import metrics
from vltk.batches.streams import take
from vltk.nn.perturbation import perturbing
from vltk.stages.finetune import finetune
from vltk.stages.pretrain import pretrain
from vltk.train.adversarial import ROW, Adversary
from vltk.train.gradients import Gradients
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

STRONG = {"adversarial_steps": 3, "adversarial_text": 0.3, "adversarial_images": 0.5}


def gradients(model):
    return {name: one.grad for name, one in model.named_parameters()}


def filled(arch, micro_batch=8, **settings):
    model = made_up.model(arch, **settings)
    values = Gradients(model, Optimiser(model, torch.float32), ALONE, micro_batch).fill(made_up.batch())
    return gradients(model), values


def test_the_gradient_is_that_of_the_published_algorithm():
    model, batch = made_up.model("unicoder-vl", **STRONG), made_up.batch()
    layouts = {"text": batch.text.layout, "images": batch.visual["features"].layout}
    rows = torch.arange(len(batch.tokens)).numpy()
    batch = replace(batch, text=batch.text.with_marks(rows=rows))
    deltas = {"text": torch.zeros(len(rows), 32), "images": torch.zeros(len(layouts["images"].owners), 24)}
    clean = model(batch)
    for _ in range(3):
        for delta in deltas.values():
            delta.requires_grad_()

        def perturb(side, vectors, layout):
            return vectors + (take(deltas[side], layout.marks["rows"]) if side == "text" else deltas[side])

        with perturbing(perturb):
            losses = model(batch)
        total = 0
        for name, loss in losses.items():
            p, q = loss.logits.log_softmax(1), clean[name].logits.log_softmax(1)
            both = sum(F.kl_div(*pair, log_target=True, reduction="sum") for pair in ((p, q), (q, p)))
            total += model.weight(name) * (loss.total + 1.5 * both) / loss.count
        (total / 3).backward(retain_graph=True)
        for side, delta in deltas.items():
            steps = [F.normalize(one, dim=(0, 1)) for one in delta.grad.split(layouts[side].lengths.tolist())]
            deltas[side] = delta.detach() + STRONG[f"adversarial_{side}"] * torch.cat(steps)

    found, values = filled("unicoder-vl", **STRONG)
    torch.testing.assert_close(found, gradients(model), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(values["loss"], model.total(clean).detach())


def test_villa_is_uniter_but_for_its_steps():
    uniter = filled("uniter")[0]
    still = filled("villa", adversarial_text=1e-12, adversarial_images=0)[0]
    torch.testing.assert_close(still, uniter, atol=1e-5, rtol=1e-4)
    assert any(not torch.allclose(one, uniter[name], atol=1e-3) for name, one in filled("villa")[0].items())


def test_an_ascent_has_the_steps_length_and_raises_the_loss():
    model, batch = made_up.model("lxmert", adversarial_steps=2, adversarial_text=0.05), made_up.batch()
    adversary, losses = Adversary(model.preset, batch, ALONE, lambda model, part: model(part)), []
    for _ in adversary.rounds():
        losses.append(model.total(adversary.forward(model, adversary.batch)))
        losses[-1].backward()
    vectors = adversary.perturbations["text", ROW].vectors.split(batch.text.layout.lengths.tolist())
    assert [one.norm().item() for one in vectors] == pytest.approx(8 * [0.05])
    assert losses[1] > losses[0] + 0.01


@pytest.mark.parametrize("arch", ["lxmert", "vilt", "clip", "vinvl", "unimo"])
def test_any_system_takes_it_and_accumulates_exactly(arch):
    whole = filled(arch, **STRONG)
    torch.testing.assert_close(filled(arch, 3, **STRONG), whole, atol=1e-4, rtol=1e-4)
    assert any(not torch.allclose(one, whole[0][name], atol=1e-3) for name, one in filled(arch)[0].items())


@pytest.mark.parametrize("task", ["vqa", "vcr"])
def test_fine_tuning_takes_it_and_accumulates_exactly(shapes, tmp_path, task):
    quick = {"steps": 2, "batch_size": 6, "workers": 1, "precision": "fp32"}
    model = pretrain(shapes.features, arch="uniter", size="tiny", settings={"width": 32}, **quick)

    def norms(name, **options):
        return metrics(finetune(model, task=task, output=tmp_path / name, **quick, **options))[
            "gradient_norm"
        ]

    settings = STRONG | {"dropout": 0}
    whole = norms("whole", settings=settings)
    assert norms("parts", settings=settings, micro_batch_size=2) == pytest.approx(whole, rel=1e-3)
    assert norms("plain", settings={"dropout": 0}) != pytest.approx(whole, rel=1e-2)
