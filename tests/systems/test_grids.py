import numpy as np
import pytest
import torch

from tests import made_up
from vltk.batches.streams import Layout
from vltk.errors import UsageError
from vltk.nn.places import CELL, OTHER, WORD, RelativeBias
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

FOUR_CELLS = {"pooling": 1}  # of an image of 12 pixels


def cells_seen(model, batch):
    seen = []
    encode = model.encode_regions
    model.encode_regions = lambda visual: seen.append(visual["boxes"]) or encode(visual)
    losses = model(batch)
    del model.encode_regions
    return seen[0], losses


def test_pixel_bert_sees_a_sample_of_cells_only_in_pretraining():
    model = made_up.model("pixel-bert", most_regions=3, **FOUR_CELLS)
    (first, losses), (second, _) = (cells_seen(model, made_up.batch(step=step)) for step in (0, 1))
    assert set(first.layout.lengths) == {3} and not torch.equal(first.values, second.values)
    model.total(losses).backward()
    assert all(parameter.grad.any() for parameter in model.convolutions.parameters())
    assert set(model.encode_images(made_up.batch().visual).layout.lengths) == {4}
    assert set(cells_seen(model.eval(), made_up.batch())[0].layout.lengths) == {4}


def test_soho_masks_every_cell_that_shares_the_entry():
    model, batch = made_up.model("soho", entries=3, **FOUR_CELLS), made_up.batch(32)
    corrupted = model.corrupt(batch)
    entries, chosen = corrupted.visual["entries"].values.numpy().reshape(32, 4), corrupted.regions.chosen
    for own, masked in zip(entries, chosen.reshape(32, 4), strict=True):
        assert np.array_equal(masked, own == own[masked][0])
    assert 32 < chosen.sum() < 128 and not corrupted.regions.stream.values[chosen].any()


@pytest.mark.parametrize("micro_batch", [8, 3])
def test_sohos_entries_move_towards_the_mean_of_their_cells(micro_batch):
    model, batch = made_up.model("soho", entries=40, **FOUR_CELLS), made_up.batch()
    seen, expected = model.look(batch.visual), model.dictionary.entries.clone()
    numbers, cells = seen["entries"].values, seen["unquantised"].values.detach()
    assert torch.equal(numbers, torch.cdist(cells, expected).argmin(1))
    for number in numbers.unique():
        expected[number] = 0.9 * expected[number] + 0.1 * cells[numbers == number].mean(0)
    Trainer(model, Optimiser(model, torch.float32), ALONE, micro_batch).update(batch, 1e-3)
    torch.testing.assert_close(model.dictionary.entries, expected, atol=1e-5, rtol=0)


def test_fashionbert_weighs_the_largest_loss_most():
    model = made_up.model("fashionbert", matching_weight=1, region_feature_weight=1)

    def weights(*values):
        losses = torch.tensor(values, requires_grad=True)
        model.weigh(dict(zip(("mlm", "matching", "region_feature"), losses, strict=True))).backward()
        return losses.grad.tolist()

    assert weights(2.0, 2.0, 2.0) == pytest.approx([1 / 3] * 3)
    assert weights(1.0, 99.0, 1.0) == pytest.approx([2 / 7, 3 / 7, 2 / 7])


def test_fashionbert_refuses_more_patches_than_it_has_positions():
    with pytest.raises(UsageError, match="--set patches=6"):
        made_up.model("fashionbert", patches=5)(made_up.batch(equal_sizes=True))


@pytest.mark.parametrize(
    ("use", "first_layer", "last_layer"),
    [("text", {0}, {0}), ("images", {1}, {1}), ("both", {0, 1}, {2})],
)
def test_vlmo_gives_each_modality_its_expert_and_shares_attention(use, first_layer, last_layer):
    model, batch = made_up.model("vlmo"), made_up.batch()
    texts, images = model.encode_text(batch.text), model.encode_images(batch.visual)
    uses = {"text": model.text_vectors(texts), "images": model.image_vectors(images)}
    uses.get(use, model.fuse(texts, images).pooled)[:, 0].sum().backward()
    for layer, expected in zip(model.multiway.layers, (first_layer, last_layer), strict=True):
        gradients = [expert.widen.weight.grad for expert in layer.experts]
        assert {at for at, one in enumerate(gradients) if one is not None and one.any()} == expected
        assert layer.attention.qkv.weight.grad.any()


def test_tokens_share_a_bias_exactly_when_they_share_kinds_and_offset():
    tokens = [
        (OTHER, 0, 0),
        *((CELL, at % 3, at // 3) for at in range(9)),
        *((WORD, at, 0) for at in range(4)),
    ]
    kinds, numbers = np.array([(kind, x + 3 * y) for kind, x, y in tokens]).T
    [context] = RelativeBias(1, 2, words=4, grid=3).contexts(Layout([14]), kinds, numbers)
    meanings = [
        (kind, other, *((x - u, y - v) if kind == other else ()))
        for kind, x, y in tokens
        for other, u, v in tokens
    ]
    entries = context.entries.flatten().tolist()
    assert len(set(zip(meanings, entries, strict=True))) == len(set(meanings)) == len(set(entries))
    assert 0 <= min(entries) <= max(entries) < context.table.shape[1]
