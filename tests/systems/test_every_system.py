"""Tests that a system inherits by being in the table."""

import numpy as np
import pytest
import torch

from tests import made_up
from vltk.errors import UsageError
from vltk.nn.layers import set_precision
from vltk.systems import SIZES, SYSTEMS


def gradient(model):
    flat = torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])
    model.zero_grad()
    return flat


@pytest.mark.parametrize("arch", SYSTEMS)
def test_every_size_has_a_preset(arch):
    assert tuple(SYSTEMS[arch].load().PRESETS) == SIZES


@pytest.mark.parametrize("arch", SYSTEMS)
def test_every_parameter_is_trained(arch):
    model = made_up.model(arch)
    model.total(model(made_up.batch(16))).backward()
    idle = [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()]
    # LXMERT uses only segment 0, which its authors' code never trains.
    assert idle == (["text_embedder.segments.weight"] if arch == "lxmert" else [])


# A contrastive loss is left out: it couples all the samples of a batch.
@pytest.mark.parametrize("arch", [arch for arch in SYSTEMS if arch != "clip"])
def test_the_parts_of_a_batch_add_up_to_the_whole(arch):
    model = made_up.model(arch)
    whole = model(made_up.batch(12))
    model.total(whole).backward()
    expected = gradient(model)

    first, second = (model(made_up.batch(12, part)) for part in (slice(0, 5), slice(5, 12)))
    summed = {name: first[name] + second[name] for name in whole}
    model.total(summed).backward()
    for name, loss in whole.items():
        assert summed[name].count == pytest.approx(loss.count)
        torch.testing.assert_close(summed[name].total, loss.total)
    torch.testing.assert_close(gradient(model), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("arch", SYSTEMS)
def test_bf16_gradients_point_the_same_way_as_fp32(arch):
    model, gradients = made_up.model(arch), []
    for dtype in (torch.float32, torch.bfloat16):
        set_precision(model, dtype)
        model.total(model(made_up.batch(32))).backward()
        gradients.append(gradient(model))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("arch", [arch for arch in SYSTEMS if made_up.model(arch).ranks_by])
@torch.no_grad()
def test_a_pair_scores_the_same_alone_as_in_a_batch(arch):
    model, batch = made_up.model(arch).eval(), made_up.batch(4)
    together = model.similarity(model.encode_text(batch.text), model.encode_images(batch.visual))
    for text, image in np.ndindex(4, 4):
        visual = {name: stream.select(np.array([image])) for name, stream in batch.visual.items()}
        alone = model.similarity(
            model.encode_text(batch.text.select(np.array([text]))), model.encode_images(visual)
        )
        assert alone.item() == pytest.approx(together[text, image].item(), abs=1e-4)


@pytest.mark.parametrize("arch", SYSTEMS)
def test_a_batch_with_no_negative_and_nothing_to_mask_is_finite(arch):
    model = made_up.model(arch)
    model.total(model(made_up.batch(captions=["", ""]))).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": "64"}, "did you mean 'width'"),
        ({"width": "wide"}, "width must be a whole number, not 'wide'"),
        ({"width": "100", "heads": "3"}, "multiple of heads"),
        ({"dropout": "1"}, "below 1"),
        ({"learning_rate": "nan"}, "finite"),
        ({"cross_layers": "0"}, "at least 1"),
        ({"swap_half": "maybe"}, "true or false"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(UsageError, match=message):
        SYSTEMS["lxmert"].load().PRESETS["tiny"].override(settings)
