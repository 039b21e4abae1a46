"""Each dual encoder's own mechanism."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import made_up
from vltk.errors import UsageError
from vltk.objectives.contrasts import sigmoid_contrast, smoothed_contrast
from vltk.systems import dual
from vltk.systems.dual.brivl import box_shares


def model(arch, **settings):
    return made_up.model(arch, text_width=32, **settings)


def reached(system, loss, batch=None):
    """The parts that a loss trains."""
    system.zero_grad()
    system(batch or made_up.batch())[loss].mean.backward()
    parameters = system.named_parameters()
    return {name.partition(".")[0] for name, one in parameters if one.grad is not None and one.grad.any()}


@pytest.mark.parametrize("arch", dual.SYSTEMS)
@torch.no_grad()
def test_scores_are_products_of_vectors_up_to_a_constant(arch):
    system, batch = model(arch).eval(), made_up.batch()
    texts, images = system.encode_text(batch.text), system.encode_images(batch.visual)
    scores, vectors = system.similarity(texts, images), system.image_vectors(images)
    assert (scores - system.text_vectors(texts) @ vectors.T).std() < 1e-5 < scores.std()
    torch.testing.assert_close(system.pair_scores(texts, images), scores.diagonal())
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(8))
    assert (system.text_width, system.image_width) == (texts.values.shape[1], images.values.shape[1])


def test_align_projects_only_the_text_and_its_loss_never_reaches_zero():
    system, batch = model("align"), made_up.batch()
    images = system.encode_images(batch.visual)
    torch.testing.assert_close(system.image_vectors(images), F.normalize(images.values))
    apart = 30 * torch.eye(8), torch.eye(8)
    assert system.contrast(*apart, batch).mean.item() == pytest.approx(0.1 * 30 * 7 / 8)
    assert model("align", smoothing_share=0).contrast(*apart, batch).mean < 1e-6


def test_smoothing_and_sigmoids_leave_out_another_caption_of_the_same_image():
    batch, vectors = made_up.batch(2, image_ids=[5, 5]), torch.ones(2, 1)
    assert smoothed_contrast(vectors, vectors, batch, 0.1).total == 0
    loss = sigmoid_contrast(vectors, vectors, torch.tensor(-1.0), batch)
    assert loss.mean.item() == pytest.approx(np.log(2))


def test_siglips_loss_is_a_sum_over_pairs_that_ignore_the_rest_of_the_batch():
    system, batch = model("siglip"), made_up.batch(4)
    logits = system.similarity(system.encode_text(batch.text), system.encode_images(batch.visual))
    expected = F.binary_cross_entropy_with_logits(logits, torch.eye(4), reduction="sum") / 4
    torch.testing.assert_close(system(batch)["contrastive"].mean, expected)
    with pytest.raises(UsageError, match="queue needs a softmax"):
        model("siglip", queue=8)


def test_brivl_pools_the_whole_image_and_a_grid_of_boxes_at_a_fixed_temperature():
    shares = box_shares((3, 3), across=2)
    assert shares[0] == pytest.approx(np.full(9, 1 / 9))
    assert shares[2] == pytest.approx(np.array([0, 2, 4, 0, 1, 2, 0, 0, 0]) / 9, abs=1e-6)
    system = model("brivl")
    assert system.contrast_head.scale.item() == pytest.approx(1 / 0.07)
    assert not system.contrast_head.scale.requires_grad
    assert system.preset.queue and "momentum" not in reached(system, "contrastive")


def test_lightningdot_recovers_each_side_with_the_others_vector():
    system = model("lightningdot")
    assert {"text_stack", "region_stack"} <= reached(system, "mlm")
    for loss in ("region_feature", "region_distribution"):
        assert {"text_stack", "region_stack"} <= reached(system, loss)


@torch.no_grad()
def test_lightningdot_sees_nothing_of_a_region_that_it_must_label():
    system, batch = model("lightningdot", region_share=1), made_up.batch()
    before = system(batch)["region_distribution"].total
    batch.visual["features"].values.uniform_()
    assert system(batch)["region_distribution"].total == before


def test_cookie_contrasts_each_side_with_itself_through_the_shared_layer():
    system = model("cookie")
    textual, visual = reached(system, "textual"), reached(system, "visual")
    assert textual & visual == {"shared_stack", "contrast_head"}
    assert "text_stack" in textual and "cell_stack" in visual
    same_views = model("cookie", word_share=0, cell_share=0)(made_up.batch())
    for name, loss in system(made_up.batch()).items():
        assert (loss.mean > same_views[name].mean) == (name != "contrastive")


@torch.no_grad()
def test_cookie_pools_by_the_maximum():
    system, batch, states = model("cookie"), made_up.batch(), []
    system.shared_stack.register_forward_hook(lambda module, inputs, output: states.append(output))
    pooled = system.encode_text(batch.text)
    each = states[0].split(batch.text.layout.lengths.tolist())
    assert torch.equal(pooled.values, torch.stack([one.amax(0) for one in each]))
