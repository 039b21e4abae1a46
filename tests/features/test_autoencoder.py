"""The discrete autoencoders, apart from the stage that fits them."""

import numpy as np
import pytest
import torch

from tests.features.pictures import CPU
from vltk.features import autoencoder
from vltk.features.autoencoder import Autoencoder, Relaxed, annealed, logit_laplace
from vltk.features.autoencoder_training import Training
from vltk.features.codes import PixelCodes
from vltk.features.pixels import fit
from vltk.sources.scenes import make_scene
from vltk.sources.shapes import draw


def training(images=None, **options):
    plan = PixelCodes(
        **{"vocabulary": 128, "seed": 0, "image_size": 24, "patch_size": 4, "steps": 1} | options
    )
    return Training(plan, images, CPU, torch.float32)


@pytest.mark.parametrize(("dvae", "steps"), [(False, 125), (True, 175)])
def test_a_short_fitting_keeps_the_shapes_of_new_scenes(dvae, steps, tmp_path):
    run = training(dvae=dvae, steps=steps)
    scenes = torch.stack(
        [fit(draw(make_scene(str(number))), run.plan.preprocessing) for number in range(150)]
    )
    run.images, unseen = scenes[:120], scenes[120:].float()
    model = Autoencoder.restored(run.run(tmp_path / "state", 1, lambda _: None), 4)

    painted = torch.from_numpy(model.pictures(model.encode(unseen / 127.5 - 1)[1].numpy()))

    background = unseen.flatten(1).median(1).values.view(-1, 1, 1, 1)
    assert (painted - unseen).square().mean() < 0.25 * (background - unseen).square().mean()


def test_a_code_depends_on_its_own_patch_alone():
    pixels = torch.randn(1, 24, 24, 3, requires_grad=True)
    Autoencoder(8, 8).encode(pixels)[0][0, 1, 2, 0].backward()
    own = torch.zeros(24, 24, dtype=torch.bool)
    own[8:16, 16:] = True
    assert pixels.grad[0].any(-1).equal(own)


@pytest.mark.parametrize("kind", [Autoencoder, Relaxed])
def test_a_stored_encoder_that_reads_the_neighbours_still_does(kind):
    stored, pixels = kind(8, 8, kernel=3), torch.randn(2, 24, 24, 3)
    tensors = {name: weight.detach().numpy() for name, weight in stored.named_parameters()}
    assert Autoencoder.restored(tensors, 8).encode(pixels)[0].equal(stored.encode(pixels)[0])


def test_an_unfinished_fitting_of_another_network_begins_again():
    earlier, run = training(), training()
    earlier.weights, earlier.step = list(Autoencoder(128, 4, kernel=3).parameters()), 25
    run.restore(earlier.state())
    assert run.step == 0


def test_many_pictures_are_decoded_a_few_at_a_time(monkeypatch):
    model, codes, sizes = Autoencoder(8, 4), np.random.default_rng(0).integers(8, size=(5, 2, 2)), []
    together = model.pictures(codes)
    monkeypatch.setattr(autoencoder, "DECODED_PIXELS", 2 * 8 * 8)
    model.decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert np.abs(model.pictures(codes).astype(int) - together).max() <= 1
    assert sizes == [2, 2, 1]


def test_the_logit_laplace_density_is_that_of_a_laplace_through_a_sigmoid():
    values, centres, spreads = torch.linspace(0.1, 0.9, 9), torch.tensor(0.3), torch.tensor(0.7)
    laplace = torch.distributions.Laplace(centres, spreads)
    oracle = torch.distributions.TransformedDistribution(laplace, torch.distributions.SigmoidTransform())
    torch.testing.assert_close(logit_laplace(values, centres, spreads), -oracle.log_prob(values))
    assert [*annealed(0), *annealed(1)] == pytest.approx([1, 0, 1 / 16, 6.6])


def test_a_value_with_a_wide_spread_is_not_given_up():
    model, decoded = Relaxed(8, 4), torch.zeros(1, 4, 4, 6)
    decoded[:, :2, :, 3:], decoded[:, 2:, :, 3:] = 2, -2  # the upper half is the unsure one
    model.decode = lambda *_: decoded.requires_grad_()
    model.loss(torch.ones(1, 4, 4, 3), torch.float32, 0, np.random.default_rng(0))[0].backward()
    unsure, sure = decoded.grad[0, ::2, 0, 0].abs()
    assert unsure > sure > 0
