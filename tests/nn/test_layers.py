import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vltk.batches.streams import CAUSAL, OPEN, Layout, Stream
from vltk.nn.attention import Attention, Grid, round_rows
from vltk.nn.embedders import RegionEmbedder, Standardiser
from vltk.nn.layers import Dropout, LayerNorm, Shape, Vocabulary, initialise


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_its_rate_keeps_the_mean_and_follows_the_seed(dtype):
    dropout, ones = Dropout(0.1), torch.ones(501, 333, dtype=dtype)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.float().mean() == pytest.approx(1, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones, onto=ones), 2 * ones)


def test_bf16_gradients_still_add_up_over_many_tokens():
    norm, words = LayerNorm(8).bfloat16(), Vocabulary(4, 8).bfloat16()
    initialise(words, 1)
    norm(torch.randn(8192, 8)).sum().backward()
    words(torch.full((8192,), 3)).sum().backward()
    assert norm.bias.grad.tolist() == words.weight.grad[3].tolist() == 8 * [8192]


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30)), min_size=1, max_size=5))
def test_flat_attention_equals_torchs_on_each_sequence_alone(sequences):
    """Each sequence is a length and the size of its open prefix; the rest of it is causal."""
    spans = np.concatenate(
        [np.where(np.arange(length) < prefix, OPEN, CAUSAL) for length, prefix in sequences]
    )
    layout = Layout([length for length, _ in sequences], spans)
    attention, grid = Attention(Shape(8, 2)), Grid(layout, 2, torch.device("cpu"))
    initialise(attention, 0.5)
    values = torch.randn(len(spans), 8, requires_grad=True)
    mixed = attention.mix(*2 * [attention.project(round_rows(values), grid)])[: len(spans)]

    expected = []
    for (length, prefix), part in zip(sequences, values.split(layout.lengths.tolist()), strict=True):
        visible = torch.ones(length, length).tril().bool() | (torch.arange(length) < prefix)
        heads = attention.qkv(part).view(length, 3, 2, 4).permute(1, 2, 0, 3)
        expected.append(F.scaled_dot_product_attention(*heads, visible).transpose(0, 1).flatten(1))
    inputs, weights = (values, attention.qkv.bias), torch.randn_like(mixed)
    gradients = [torch.autograd.grad(result, inputs, weights) for result in (mixed, torch.cat(expected))]
    torch.testing.assert_close(mixed, torch.cat(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("root", [False, True])
def test_standardised_features_have_zero_mean_and_unit_variance(root):
    features = (torch.randn(500, 6) * 3 + 1).half()
    features[:, 0] = 0
    standardise = Standardiser(6, root)
    standardise.fit(features)
    expected = features.float().sign() * features.float().abs() ** (0.5 if root else 1)
    expected = ((expected - expected.mean(0)) / expected.std(0, correction=0)).nan_to_num()
    torch.testing.assert_close(standardise(features, torch.float32), expected)


def test_an_images_regions_lose_the_same_feature_channels():
    embedder, features = (
        RegionEmbedder(Shape(8, 2), 400, feature_dropout=0.5),
        torch.ones(5, 400, requires_grad=True),
    )
    initialise(embedder, 0.1)
    boxes = Stream(torch.rand(5, 4), Layout([3, 2]))
    embedder(boxes.with_values(features), boxes).values[:, 0].sum().backward()
    lost = features.grad == 0
    assert lost.float().mean() == pytest.approx(0.5, abs=0.08)
    assert [torch.equal(lost[row], lost[row + 1]) for row in range(4)] == [True, True, False, True]
