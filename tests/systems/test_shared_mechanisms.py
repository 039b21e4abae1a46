"""Any fusion system takes any other's objectives, as settings."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog

from tests import made_up
from tests.made_up import TOKENIZER
from vltk.batches.streams import Layout, Stream
from vltk.errors import UsageError
from vltk.nn.perturbation import perturbing
from vltk.objectives.masking import choose_words, with_overlapping
from vltk.objectives.transport import alignment, plan
from vltk.systems import SYSTEMS
from vltk.systems.fusion_presets import FusionPreset, RegionPreset
from vltk.systems.system import DataShape
from vltk.train.schedule import check_objectives, objectives_for


def having(kind):
    return [arch for arch, entry in SYSTEMS.items() if isinstance(entry.load().PRESETS["tiny"], kind)]


@pytest.mark.parametrize("arch", having(FusionPreset))
def test_a_contrastive_loss_and_transport_can_be_added_and_masked_words_dropped(arch):
    model = made_up.model(arch, contrastive_weight=1, alignment_weight=1, mlm_weight=0)
    losses = model(made_up.batch())
    assert {"contrastive", "alignment"} <= losses.keys() and "mlm" not in losses
    losses["contrastive"].total.backward()
    assert model.contrast_head.text.weight.grad.any() and model.text_embedder.words.weight.grad.any()


@pytest.mark.parametrize("arch", ["lxmert", "visualbert", "uniter", "vl-bert", "vilbert"])
def test_the_controlled_set_up_gives_the_five_studied_systems_one_recipe(arch):
    model = made_up.model(arch, controlled=True)
    assert model(made_up.batch()).keys() == {"mlm", "matching", "region_distribution"}
    assert model.match_head.kind == "twin" and model.preset.global_region
    base = SYSTEMS[arch].load().PRESETS["base"].override({"controlled": "true", "epochs": 3})
    own_geometry = arch in ("visualbert", "vl-bert")  # none, and sines
    assert isinstance(base, RegionPreset) and base.box_code == ("none" if own_geometry else "box5")
    assert (base.pooler_width, base.max_tokens, base.clip_norm, base.epochs) == (1024, 38, 5, 3)
    assert not (base.predict_mismatched or base.one_objective or base.separate_passes)


def test_the_controlled_set_up_follows_a_chosen_width_and_ends_a_systems_own_training():
    def controlled(arch, **settings):
        return SYSTEMS[arch].load().PRESETS["base"].override({"controlled": True} | settings)

    narrow = controlled("vilbert", width=96, heads=2)
    assert (narrow.region_width, narrow.region_heads, narrow.pooler_width) == (96, 2, 128)
    assert not controlled("villa").adversarial_steps and not controlled("fashionbert").adaptive


# One of each way in which a region might show through: a global region, tags, or its class scores.
@pytest.mark.parametrize(
    "arch", ["b2t2", "vl-bert", "uniter", "unified-vlp", "oscar", "unimo", "vilbert", "mvptr", "flava"]
)
@pytest.mark.parametrize("replaced", [0, 0.5])
@torch.no_grad()
def test_nothing_of_a_masked_region_reaches_its_prediction(arch, replaced):
    fates = {"region_blank_share": 1 - replaced, "region_replace_share": replaced}
    model = made_up.model(arch, region_class_weight=1, region_share=0.4, negatives="random", **fates)
    batch = made_up.batch()
    before, chosen = model(batch)["region_class"].logits, model.corrupt(batch).regions.chosen
    for name in ["patches"] if arch == "flava" else ["features", "classes", "attributes"]:
        batch.visual[name].values[chosen] = batch.visual[name].values[chosen].flip(1)
    assert len(before) and torch.equal(before, model(batch)["region_class"].logits)


@pytest.mark.parametrize(
    ("arch", "name", "value"),
    [
        ("unified-vlp", "word_unit", "span"),
        ("unified-vlp", "node_share", 0.3),
        ("soho", "mask_blocks", True),
        ("fashionbert", "most_regions", 8),
        ("vlmo", "most_regions", 8),
        ("flava", "separate_passes", True),
    ],
)
def test_a_setting_that_a_system_would_overrule_is_refused(arch, name, value):
    with pytest.raises(UsageError, match=f"takes no {name}"):
        made_up.model(arch, **{name: value})


def test_a_loss_that_has_no_targets_is_named(capsys):
    lxmert = made_up.model("lxmert")
    check_objectives(lxmert, ["pairs"])
    assert not capsys.readouterr().err
    check_objectives(type(lxmert)(lxmert.preset, TOKENIZER, DataShape({"features": 24, "classes": 7})), [])
    assert "no targets: region_attribute, qa." in " ".join(capsys.readouterr().err.split())


def test_streams_of_unequal_width_can_be_pooled_by_their_product():
    assert made_up.model("vilbert", pooler="product")(made_up.batch())["matching"].total.isfinite()


@torch.no_grad()
def test_matching_reads_the_caption_in_a_system_whose_words_are_predicted_causally():
    model = made_up.model("unified-vlp", matching_weight=1, swap_half=False, bidirectional_share=0)
    true, false = model(made_up.batch())["matching"].logits.chunk(2)
    assert not torch.isclose(true, false, atol=1e-5).all(1).any()


def test_an_adversarial_round_meets_the_same_hard_negatives():
    model, batch = made_up.model("lxmert", contrastive_weight=1, negatives="hardest"), made_up.batch()
    with perturbing(lambda side, vectors, layout: vectors + torch.randn_like(vectors)):
        met = model.corrupt(batch).pairs.texts
    assert np.array_equal(met, model.corrupt(batch).pairs.texts)


def test_transport_has_uniform_marginals_and_the_cost_of_the_linear_programme():
    torch.manual_seed(0)
    words, regions = Stream(torch.randn(8, 6), Layout([5, 3])), Stream(torch.randn(6, 6), Layout([2, 4]))
    best = []
    for one, other in zip(words.values.split([5, 3]), regions.values.split([2, 4]), strict=True):
        n, m, cost = len(one), len(other), 1 - F.normalize(one) @ F.normalize(other).T
        sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
        best.append(linprog(cost.numpy().ravel(), A_eq=sums, b_eq=[1 / n] * n + [1 / m] * m).fun)
    for matched, expected in (([True, True], best[0] + best[1]), ([True, False], best[0] - best[1])):
        assert alignment(words, regions, np.array(matched)).total == pytest.approx(expected, abs=0.01)

    has_row, has_column = torch.arange(5)[None] < 3, torch.arange(6)[None] < 4
    [moved] = plan(torch.rand(1, 5, 6), has_row, has_column)
    assert moved.sum(1).tolist() == pytest.approx([1 / 3] * 3 + [0] * 2, abs=5e-3)
    assert moved.sum(0).tolist() == pytest.approx([1 / 4] * 4 + [0] * 2, abs=1e-5)


def test_the_hardest_negative_is_the_wrong_caption_with_the_highest_logit():
    model, batch = made_up.model("lxmert", contrastive_weight=1, negatives="hardest"), made_up.batch()
    texts, images = model.encode_text(batch.text), model.encode_images(batch.visual)
    logits = (model.image_vectors(images) @ model.text_vectors(texts).T).fill_diagonal_(-torch.inf)
    assert model.corrupt(batch).pairs.texts[8:].tolist() == logits.argmax(1).tolist()


def test_one_objective_is_drawn_by_its_odds_and_alignment_rides_with_matching():
    model = made_up.model("vilt", one_objective=True, objective_odds="mlm:3", alignment_weight=0.1)
    batch = made_up.batch(2)
    drawn = [objectives_for(model, replace(batch, draws=replace(batch.draws, step=n)), 0) for n in range(800)]
    assert set(drawn) == {frozenset({"mlm"}), frozenset({"matching", "alignment"})}
    assert drawn.count({"mlm"}) == pytest.approx(600, abs=50)


def test_spans_are_masked_in_runs_at_about_the_rate():
    batch = made_up.batch(captions=400 * [" ".join(18 * ["dog"])])
    chosen = choose_words(batch, TOKENIZER, 0.15, whole_words=True, longest_span=3).reshape(400, 20)
    assert chosen[:, 1:-1].mean() == pytest.approx(0.15, abs=0.02) and not chosen[:, [0, -1]].any()
    assert (chosen[:, 1:] & chosen[:, :-1]).sum() / chosen.sum() > 0.4  # 0.15 for single words
    assert (choose_words(batch, TOKENIZER, 0, at_least_one=True).reshape(400, 20).sum(1) == 1).all()


def test_overlap_spreads_a_mask_within_an_image_only():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.6], [0, 0, 1, 1], [0, 0, 0.5, 0.5]])
    grown = with_overlapping(np.array([True, False, False, False]), Stream(boxes, Layout([3, 1])), 0.4)
    assert grown.tolist() == [True, True, False, False]
