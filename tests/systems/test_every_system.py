"""Tests that a system inherits by being in the table."""

from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
import transformers

from tests import made_up
from vltk.errors import UsageError
from vltk.nn.layers import set_precision
from vltk.systems import SIZES, SYSTEMS
from vltk.systems.system import DataShape
from vltk.train.gradients import Gradients
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

# The published counts assume these, where they are not BERT's vocabulary and bottom-up features.
VOCABULARIES = {"meter": 50265, "unimo": 50265, "uniter": 28996, "villa": 28996, "clip": 49408}
VOCABULARIES |= {"m6": 21128}
VOCABULARIES |= {"dall-e": 16384, "cogview": 50000, "cm3": 50265}
CODEBOOKS = {"dall-e": (8192, 32), "cogview": (8192, 32), "cm3": (1024, 16)}  # codes, and the grid's side
FEATURE_WIDTHS = {}
HEADS = (
    "text_head",
    "patch_head",
    "tag_head",
    "word_head",
    "region_transform",
    "region_heads",
    "answer_head",
    "match_head.classifier",
)
# LXMERT uses only segment 0, which its authors' code never trains.
IDLE = {arch: ["text_embedder.segments.weight"] for arch in ("lxmert", "prevalent")}
# T5 writes by its word table. VX2TEXT's head waits for masked words to be asked for.
TRANSFORM = [f"transform.{part}.{name}" for part in ("dense", "norm") for name in ("weight", "bias")]
IDLE["vx2text"] = [f"word_head.{name}" for name in ["bias", *TRANSFORM]]


def gradient(model):
    trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
    flat = torch.cat([parameter.grad.flatten().float() for parameter in trained])
    model.zero_grad()
    return flat


@pytest.mark.parametrize("arch", SYSTEMS)
def test_the_sizes_grow_and_large_is_refused_where_base_is_not_bert_s_width(arch):
    tiny, small, base = (SYSTEMS[arch].preset(size) for size in SIZES[:3])
    assert tiny.width < small.width < base.width
    if base.width == 768:
        assert SYSTEMS[arch].preset("large").width == 1024
    else:
        with pytest.raises(UsageError, match="has no --size large"):
            SYSTEMS[arch].preset("large")


def test_large_has_the_parameters_of_bert_large_and_of_clip_s_vit_l_14():
    clip = open_clip.get_model_config("ViT-L-14")
    with torch.device("meta"):
        bert = transformers.BertConfig(
            hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
        )
        published = {"uniter": transformers.BertModel(bert), "clip": open_clip.CLIP(**clip)}
    for arch, peer in published.items():
        assert millions(arch, "large") * 1e6 == pytest.approx(
            sum(map(torch.numel, peer.parameters())), rel=0.01
        )


def millions(arch, size):
    system = SYSTEMS[arch].load()
    widths = {"features": FEATURE_WIDTHS.get(arch, 2048), "boxes": 4, "classes": 1601, "attributes": 400}
    tokenizer = SimpleNamespace(size=VOCABULARIES.get(arch, 30522), encode=made_up.TOKENIZER.encode)
    codes, grid = CODEBOOKS.get(arch, (0, 0))
    data = DataShape(widths, classes=1601 * ["dog"], codes=codes, grid=grid)
    with torch.device("meta"):
        model = system.SYSTEM(SYSTEMS[arch].preset(size), tokenizer, data)
    trained = {name: one.numel() for name, one in model.named_parameters() if one.requires_grad}
    return sum(count for name, count in trained.items() if not name.startswith(HEADS)) / 1e6


@pytest.mark.parametrize("arch", [arch for arch, entry in SYSTEMS.items() if entry.parameters])
def test_base_has_the_published_number_of_parameters(arch):
    assert millions(arch, "base") == pytest.approx(SYSTEMS[arch].parameters, rel=0.02)


@pytest.mark.parametrize("arch", SYSTEMS)
def test_every_parameter_is_trained(arch):
    model = made_up.model(arch)
    model.total(model(made_up.batch(16))).backward()
    trained = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    if arch == "unimo":  # a softmax cancels what it adds to every candidate, but for rounding
        del trained["match_head.classifier.bias"]
    assert [name for name, grad in trained.items() if grad is None or not grad.any()] == IDLE.get(arch, [])


@pytest.mark.parametrize("arch", SYSTEMS)
def test_a_batch_in_parts_gives_the_losses_and_gradient_of_the_whole(arch):
    found = []
    for micro_batch in (12, 5):
        model = made_up.model(arch)
        losses = Gradients(model, Optimiser(model, torch.float32), ALONE, micro_batch).fill(made_up.batch(12))
        found.append(losses | {"gradient": gradient(model)})
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("arch", SYSTEMS)
def test_bf16_gradients_point_the_same_way_as_fp32(arch):
    model, gradients = made_up.model(arch), []
    for dtype in (torch.float32, torch.bfloat16):
        set_precision(model, dtype)
        model.total(model(made_up.batch(32))).backward()
        gradients.append(gradient(model))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@pytest.mark.parametrize("arch", SYSTEMS)
@torch.no_grad()
def test_a_pair_gives_the_same_alone_as_in_a_batch(arch):
    model, batch = made_up.model(arch).eval(), made_up.batch(4)

    def outputs(texts, images):
        visual = {name: stream.select(np.array(images)) for name, stream in batch.visual.items()}
        encoded = model.encode_text(batch.text.select(np.array(texts))), model.encode_images(visual)
        return model.pair_scores(*encoded) if model.ranks_by else model.fuse(*encoded).pooled

    texts, images = [0, 1, 2, 3, 0], [2, 1, 0, 3, 3]
    alone = torch.cat([outputs([text], [image]) for text, image in zip(texts, images, strict=True)])
    torch.testing.assert_close(outputs(texts, images), alone, atol=1e-4, rtol=1e-4)
    if model.ranks_by:
        matrix = model.similarity(model.encode_text(batch.text), model.encode_images(batch.visual))
        torch.testing.assert_close(matrix[texts, images], alone, atol=1e-4, rtol=1e-4)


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
