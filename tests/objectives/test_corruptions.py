import math

import numpy as np
import pytest
import torch

from tests import made_up
from tests.made_up import TOKENIZER
from vltk.objectives.losses import contrast
from vltk.objectives.masking import choose_regions, choose_words, mask_regions, mask_words
from vltk.objectives.pairs import swap_half, true_and_false


def test_words_are_masked_at_the_published_rates():
    batch = made_up.batch(3000)
    layout, chosen = batch.text.layout, choose_words(batch, TOKENIZER, 0.15)
    seen, original = mask_words(batch, TOKENIZER, chosen).stream.values.numpy(), batch.text.values.numpy()
    assert chosen.sum() / (layout.lengths - 2).sum() == pytest.approx(0.15, abs=0.01)
    assert not chosen[layout.firsts].any()
    assert not chosen[layout.lasts].any()
    assert np.array_equal(seen[~chosen], original[~chosen])
    assert (seen[chosen] == TOKENIZER.mask_id).mean() == pytest.approx(0.8, abs=0.03)
    assert (seen[chosen] == original[chosen]).mean() == pytest.approx(0.1, abs=0.03)


def test_whole_words_are_masked_together():
    batch = made_up.batch(captions=200 * ["a dogsss"])
    chosen = choose_words(batch, TOKENIZER, 0.5, whole_words=True).reshape(200, -1)
    assert chosen.shape[1] == 6  # [CLS] a dogs ##s ##s [SEP]
    assert set(chosen[:, 2:5].sum(1)) == {0, 3}
    assert (chosen[:, 1] != chosen[:, 2]).any()


def test_regions_are_masked_at_the_published_rates():
    batch = made_up.batch(3000, equal_sizes=True)
    features = batch.visual["features"]
    masked = mask_regions(
        batch, features, torch.full((3, 24), 7.0), choose_regions(batch, features.layout, 0.15)
    )
    seen, chosen = masked.stream.values, masked.chosen
    assert chosen.mean() == pytest.approx(0.15, abs=0.01)
    assert torch.equal(seen[~chosen], features.values[~chosen])
    assert (seen[chosen] == 0).all(1).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (seen[chosen] == 7).all(1).float().mean() == pytest.approx(0.1, abs=0.03)


def test_half_of_the_captions_are_swapped():
    pairs = swap_half(made_up.batch(1000))
    assert pairs.matched.mean() == pytest.approx(0.5, abs=0.05)
    assert np.array_equal(pairs.matched, pairs.texts == pairs.images)


def test_a_negative_is_never_the_same_image_or_the_same_caption():
    captions, images = ["a dog", "a cat", "A  DOG", "the cat", "red", "blue"], [5, 5, 6, 7, 8, 9]
    met = set()
    for step in range(60):
        pairs = true_and_false(made_up.batch(captions=captions, image_ids=images, step=step))
        met |= set(pairs.texts[~pairs.matched & (pairs.images == 1)])
    assert met == {3, 4, 5}  # 0 is its image's other caption, and 2 says the same as 0


def test_a_batch_of_one_image_has_no_negatives():
    batch = made_up.batch(captions=["a dog", "a cat", "red"], image_ids=[1, 1, 1])
    assert swap_half(batch).matched.all()
    assert true_and_false(batch).matched.all()


def test_the_contrastive_loss_does_not_push_true_pairs_apart():
    batch = made_up.batch(captions=["a dog", "a cat", "red", "blue"], image_ids=[1, 1, 2, 3])
    expected = (2 * math.log(3) + 2 * math.log(4)) / 4
    assert contrast(torch.zeros(4, 2), torch.zeros(4, 2), batch).mean.item() == pytest.approx(expected)
