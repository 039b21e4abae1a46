"""What is particular to each system with two streams."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import BridgeTowerTextConfig
from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerBertCrossLayer

from tests import made_up
from tests.made_up import TOKENIZER, padded
from tests.systems.oracles import Ties, assert_close
from vltk.batches.streams import Layout, Stream
from vltk.nn.encoders import UNREAD
from vltk.nn.layers import initialise
from vltk.objectives.blocks import choose_blocks
from vltk.objectives.grounding import MARGIN, grounding
from vltk.objectives.pairs import Pairs
from vltk.objectives.similar import tfidf_cosines
from vltk.stages.training.tower_choice import with_tower_rates
from vltk.systems import SYSTEMS
from vltk.train.gradients import Gradients
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.stop_and_go import is_stopped, task_at


@torch.no_grad()
def states(model, text, visual):
    """The final states of all the words and of all the regions."""
    texts, images = model.eval().encode_text(text), model.encode_images(visual)
    fused = model.fuse(texts, images, np.arange(len(texts.values)), np.arange(len(images.values)))
    return fused.words, fused.regions


def sides_that_read_the_other(model):
    batch, other = made_up.batch(4), made_up.batch(4, seed=1)
    words, regions = states(model, batch.text, batch.visual)
    return (
        not torch.allclose(words, states(model, batch.text, other.visual)[0], atol=1e-5),
        not torch.allclose(regions, states(model, other.text, batch.visual)[1], atol=1e-5),
    )


@pytest.mark.parametrize("arch", ["vilbert", "interbert", "mvptr", "meter", "flava"])
@torch.no_grad()
def test_the_rows_that_are_asked_for_do_not_depend_on_which_others_are(arch):
    model, batch = made_up.model(arch), made_up.batch(4)
    words, regions = states(model, batch.text, batch.visual)
    encoded, rows = (model.encode_text(batch.text), model.encode_images(batch.visual)), np.array([7, 2, 9])
    assert_close(model.fuse(*encoded, rows, UNREAD).words, words[rows])
    assert_close(model.fuse(*encoded, UNREAD, rows).regions, regions[rows])


@torch.no_grad()
def test_vilbert_has_a_bridge_of_its_own_in_each_direction():
    model = made_up.model("vilbert")
    assert model.text_width != model.region_width and sides_that_read_the_other(model) == (True, True)
    for side, expected in enumerate([(False, True), (False, False)]):
        for bridge in model.fusion.layers:
            bridge.sides[side].attention.out.weight.zero_()
        assert sides_that_read_the_other(model) == expected


@torch.no_grad()
def test_vilbert_equals_its_equations():
    model, batch = made_up.model("vilbert").eval(), made_up.batch(1)

    def layer(own, states, other, read, heads):
        query, (_, key, value) = (
            own.attention.qkv(states).chunk(3, 1)[0],
            other.attention.qkv(read).chunk(3, 1),
        )
        split = (one.unflatten(1, (heads, -1)).transpose(0, 1) for one in (query, key, value))
        mixed = F.scaled_dot_product_attention(*split).transpose(0, 1).flatten(1)
        states = own.around_attention.norm(states + own.attention.out(mixed))
        return own.around_network.norm(states + own.narrow(F.gelu(own.widen(states))))

    words, regions = model.text_embedder(batch.text).values, model.encode_images(batch.visual).values
    (first, *later), heads = model.text_stack.layers, model.preset.region_heads
    words = layer(first, words, first, words, 4)
    for bridge, text, vision in zip(model.fusion.layers, later, model.region_stack.layers, strict=True):
        one, other = bridge.sides
        words, regions = layer(one, words, other, regions, heads), layer(other, regions, one, words, heads)
        words, regions = layer(text, words, text, words, 4), layer(vision, regions, vision, regions, heads)
    assert_close(states(model, batch.text, batch.visual), (words, regions))


def test_12_in_1_reads_which_task_a_text_is_of():
    model, batch = made_up.model("12-in-1"), made_up.batch(2)
    tasks = np.repeat([0, 1], batch.text.layout.lengths)
    mixed, alike = (
        states(model, batch.text.with_marks(task=one), batch.visual)[1] for one in (tasks, 0 * tasks)
    )
    first = 1 + batch.visual["boxes"].layout.lengths[0]
    assert_close(mixed[:first], alike[:first])
    assert not torch.allclose(mixed[first:], alike[first:], atol=1e-3)


def test_a_task_stops_after_two_flat_checks_and_goes_again_when_it_falls():
    scores = [50, 60, 60.05, 60.05, 59.8, 59.6, 61, 61, 61]
    stopped = [is_stopped(scores[: known + 1]) for known in range(len(scores))]
    assert stopped == [False, False, False, True, True, False, False, False, True]


def test_a_stopped_task_trains_in_every_fourth_round_and_reads_each_batch_once():
    checks = [(4 * at, {"a": 10 + at, "b": score}) for at, score in enumerate([50, 50, 50])]
    steps = [task_at(step, "ab", [*checks, (28, {"a": 20, "b": 40})]) for step in range(36)]
    order = "".join(task for task, _ in steps)
    assert order == 4 * "ab" + 4 * "aaaba" + 4 * "ab"
    for name in "ab":
        assert [turn for task, turn in steps if task == name] == list(range(order.count(name)))


@torch.no_grad()
def test_interbert_keeps_the_sides_apart_after_its_joint_layers():
    model, batch = made_up.model("interbert"), made_up.batch(4)
    assert sides_that_read_the_other(model) == (True, True)
    for side, layer in enumerate([model.stack.layers[-1], model.region_stack.layers[0]]):
        before = states(model, batch.text, batch.visual)
        layer.widen.weight += torch.randn_like(layer.widen.weight)
        after = states(model, batch.text, batch.visual)
        assert torch.equal(before[1 - side], after[1 - side]) and not torch.allclose(
            before[side], after[side]
        )


def test_interbert_blanks_every_region_that_overlaps_an_anchor():
    batch = made_up.batch(64, equal_sizes=True)
    pairs_of_boxes = torch.tensor([[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5.0]]).repeat_interleave(2, 0) / 5
    batch.visual["boxes"] = batch.visual["boxes"].with_values(pairs_of_boxes.repeat(64, 1))
    regions = made_up.model("interbert").corrupt(batch).regions
    assert regions.chosen.any() and np.array_equal(regions.chosen[::2], regions.chosen[1::2])
    assert not regions.stream.values[regions.chosen].any()


@pytest.mark.parametrize("arch", ["interbert", "lxmert"])
def test_a_similar_negative_is_the_nearest_caption_that_is_not_too_alike(arch):
    captions = [
        "red dog runs",
        "the red dog runs",
        "blue dog sits on grass",
        "cat under water",
        "a cat",
        "dogs",
    ]
    batch, model = made_up.batch(captions=captions), made_up.model(arch, negatives="similar", similar_share=1)
    cosines = tfidf_cosines(batch)[0]
    assert cosines[0] == pytest.approx(1) and cosines[1] > 0.5 > cosines[2] > 0 == cosines[3]
    for step in range(5):
        wrong = model.corrupt(replace(batch, draws=replace(batch.draws, step=step))).pairs.texts[6:]
        assert wrong[[0, 1, 3, 4]].tolist() == [2, 2, 4, 3]


PHRASES = [["red", "dog"], ["blue", "cat"], ["dog", "runs on", "grass"]]


def mvptr(**settings):
    plain = made_up.model("mvptr", **settings)
    model = type(plain)(plain.preset, TOKENIZER, replace(made_up.DATA, phrases=PHRASES))
    initialise(model, 0.15)
    return model


def test_mvptr_adds_a_row_for_each_phrase_but_for_none_with_a_masked_word():
    captions = ["a red dog runs on the grass", "a red cat sits on a blue dog", "blue cat"]
    text, model = TOKENIZER.encode(captions, 20), mvptr()
    phrases = model.phrases_of(text)
    assert (phrases.values.tolist(), phrases.layout.lengths.tolist()) == ([0, 2, 1], [2, 0, 1])
    assert (model.encode_text(text).layout.lengths - text.layout.lengths).tolist() == [2, 0, 1]
    text.values[2] = TOKENIZER.mask_id
    assert model.phrases_of(text).values.tolist() == [2, 1]


def test_mvptr_recovers_tags_before_the_joint_layers_and_grounds_phrases_after_them():
    captions = [f"{phrase} {word}" for phrase in ("red dog", "blue cat") for word in made_up.WORDS]
    model = mvptr(negatives="random")
    for name, is_joint in (("tag", False), ("contrastive", False), ("grounding", True)):
        model.zero_grad()
        loss = model(made_up.batch(captions=captions))[name]
        loss.total.backward()
        assert loss.count and model.region_stack.layers[0].widen.weight.grad.any()
        assert (model.stack.layers[0].widen.weight.grad is not None) == is_joint
    assert model.phrase_table.weight.grad.any()


@pytest.mark.parametrize(("negatives", "objectives"), [("random", None), ("hard", frozenset(["grounding"]))])
def test_mvptr_with_phrases_learns_the_same_from_a_batch_in_parts(negatives, objectives):
    captions = [f"{phrase} {word}" for phrase in ("red dog", "blue cat", "a") for word in made_up.WORDS[:4]]
    batch = replace(made_up.batch(captions=captions), objectives=objectives)
    found = [
        Gradients(model, Optimiser(model, torch.float32), ALONE, size).fill(batch)
        | {"gradient": model.phrase_table.weight.grad}
        for model, size in ((mvptr(negatives=negatives), 12), (mvptr(negatives=negatives), 5))
    ]
    assert found[0]["grounding"] > 0
    assert_close(*found)


@torch.no_grad()
def test_mvptr_lets_tags_inform_the_regions_and_then_leaves_them_out():
    model, visual = mvptr().eval(), made_up.batch(3).visual
    renamed = visual | {"classes": visual["classes"].with_values(visual["classes"].values.roll(1, 1))}
    images = model.encode_images(visual)
    assert images.layout.lengths.tolist() == (1 + visual["boxes"].layout.lengths).tolist()
    assert not torch.allclose(images.values, model.encode_images(renamed).values, atol=1e-3)


def test_grounding_is_a_hinge_on_one_of_each_phrases_three_best_regions():
    pairs = Pairs(np.array([0, 1, 1, 0]), np.array([0, 1, 0, 1]), np.array([True, True, False, False]))
    cosines = torch.tensor([0.9, 0.5, 0.1, -0.8, 1, 0.6, 1])
    regions = Stream(torch.stack([cosines, (1 - cosines**2).sqrt()], 1), Layout([4, 1, 1, 1]))
    phrases = Stream(
        torch.tensor(3 * [[2.0, 0]]), Layout([1, 0, 1, 1])
    )  # the second image's own text has none
    losses = [grounding(made_up.batch(2, step=step), phrases, regions, pairs) for step in range(20)]
    assert {loss.count for loss in losses} == {1}
    expected = [max(MARGIN + 0.6 - best, 0) for best in (0.9, 0.5, 0.1)]
    assert sorted({float(loss.total) for loss in losses}) == pytest.approx(expected, abs=1e-5)


@torch.no_grad()
def test_meters_fusion_equals_bridgetowers_cross_layers():
    model, batch, ties = made_up.model("meter").eval(), made_up.batch(4), Ties()
    config = BridgeTowerTextConfig(
        hidden_size=32, num_attention_heads=4, intermediate_size=128, layer_norm_eps=1e-12
    )
    config._attn_implementation = "eager"
    theirs = torch.nn.ModuleList(BridgeTowerBertCrossLayer(config) for _ in range(4)).eval()
    for at, other in enumerate(theirs):
        side, facing = (model.fusion.layers[at // 2].sides[number % 2] for number in (at, at + 1))
        own, cross = other.attention, other.crossattention
        ties.module(side.attention.qkv, own.self.query, own.self.key, own.self.value)
        ties.module(side.attention.out, own.output.dense)
        ties.module(side.around_attention.norm, own.output.LayerNorm)
        ties.module(side.query, cross.self.query)
        ties.module(facing.offer, cross.self.key, cross.self.value)
        ties.module(side.cross.attention.out, cross.output.dense)
        ties.module(side.cross.around_attention.norm, cross.output.LayerNorm)
        ties.module(side.cross.widen, other.intermediate.dense)
        ties.module(side.cross.narrow, other.output.dense)
        ties.module(side.cross.around_network.norm, other.output.LayerNorm)
    assert ties.pairs.keys() == set(model.fusion.parameters())
    ties.copy(theirs)

    (words, is_word), (patches, _) = (
        padded(model.encode_text(batch.text)),
        padded(model.encode_images(batch.visual)),
    )
    hiding, showing = (
        torch.where(is_word, 0, -torch.inf)[:, None, None],
        torch.zeros(4, 1, 1, patches.shape[1]),
    )
    for text, vision in zip(theirs[::2], theirs[1::2], strict=True):
        words, patches = text(words, patches, hiding, showing)[0], vision(patches, words, showing, hiding)[0]
    assert_close(states(model, batch.text, batch.visual), (words[is_word], patches.flatten(0, 1)))


def test_meters_towers_learn_at_a_fifth_of_the_rate_of_its_fusion():
    model = made_up.model("meter", muon=False, weight_decay=0)
    watched = [model.text_stack.layers[0], model.patch_stack.layers[0], model.fusion.layers[0].sides[0].cross]
    optimiser, before = (
        Optimiser(model, torch.float32),
        [one.widen.weight.detach().clone() for one in watched],
    )
    model.total(model(made_up.batch())).backward()
    optimiser.step(1e-2, optimiser.gradient_norm())
    moves = [
        float((one.widen.weight.detach() - old).abs().max()) for one, old in zip(watched, before, strict=True)
    ]
    assert moves == pytest.approx([2e-3, 2e-3, 1e-2], rel=0.01)
    for size, expected in (("base", 1e-5), ("tiny", 1e-4)):
        preset = with_tower_rates(SYSTEMS["meter"].load().PRESETS[size].override({"text_tower": "a/b"}))
        assert preset.part_rates["text_tower"] * preset.learning_rate == pytest.approx(expected)


@pytest.mark.parametrize(
    ("modality", "offered", "loss", "tower"),
    [
        ("texts", {"mlm", "mlm_alone"}, "mlm_alone", "text_stack"),
        ("images", {"region_class", "region_alone"}, "region_alone", "patch_stack"),
    ],
)
def test_flava_teaches_one_tower_from_one_modality(modality, offered, loss, tower):
    model = made_up.model("flava")
    losses = model(replace(made_up.batch(), modality=modality, objectives=frozenset(offered)))
    model.total(losses).backward()
    taught = {name.partition(".")[0] for name, one in model.named_parameters() if one.grad is not None}
    assert list(losses) == [loss] and taught & {"text_stack", "patch_stack", "stack"} == {tower}


def test_flavas_codes_are_clusters_of_the_training_patches():
    model, kinds = made_up.model("flava", codes=4), torch.arange(400) % 4
    noise = torch.randint(5, (400, 48), generator=torch.Generator().manual_seed(0))
    patches = (torch.tensor([0, 40, 200, 240])[kinds, None] + noise).byte()
    model.fit_pixels(lambda: {"patches": Stream(patches, Layout([400]))})
    codes = model.codes(patches)
    assert len(codes.unique()) == 4 and torch.equal(codes, codes[kinds])


def test_blocks_mask_an_exact_number_of_patches_that_lie_together():
    corners = torch.cartesian_prod(*2 * [torch.arange(14)]) / 14
    boxes = Stream(torch.cat([corners, corners + 1 / 14], 1).repeat(16, 1), Layout(16 * [196]))
    chosen = choose_blocks(made_up.batch(16), boxes, 0.38).reshape(16, 14, 14)
    assert (chosen.sum((1, 2)) == 75).all() and len(np.unique(chosen, axis=0)) == 16
    assert (chosen[:, 1:] & chosen[:, :-1]).sum() / chosen.sum() > 0.7  # 0.35 for lone patches
