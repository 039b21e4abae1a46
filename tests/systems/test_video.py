"""The video objectives, and the mechanisms of VideoBERT, HERO, UniVL and VICTOR."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import made_up
from vltk.batches.frames import frame_spans
from vltk.batches.streams import Layout, Stream
from vltk.batches.subtitles import lines_in
from vltk.batches.visuals import CPU
from vltk.objectives import orders, video_matching
from vltk.objectives.lines import choose_lines
from vltk.systems import SYSTEMS
from vltk.train.gradients import Gradients
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.schedule import check_objectives, objectives_for

ARCHS = [arch for arch, entry in SYSTEMS.items() if entry.video]
OBJECTIVES = ["mlm", "matching", "contrastive", "mil", "global", "local", "reconstruction", "sentence_order"]
OBJECTIVES += ["frame_regression", "frame_contrast", "frame_code", "frame_order"]
EVERYTHING = {f"{name}_weight": 1 for name in OBJECTIVES} | {"decoder_layers": 1, "sentence_order_share": 0.5}


def only(batch, *objectives):
    return replace(batch, objectives=frozenset(objectives))


def with_stream(batch, name, values):
    return replace(batch, visual=batch.visual | {name: batch.visual[name].with_values(values)})


def clips(size, **options):
    """Of six frames each, which have patches too."""
    batch = made_up.batch(size, equal_sizes=True, **options)

    def with_pixels(visual):
        frames = visual["features"].layout
        layout = Layout(9 * frames.lengths, marks={"span": frames.marks["span"].repeat(9, 0)})
        pixels = torch.randint(256, (len(layout.owners), 48), generator=torch.manual_seed(0)).byte()
        return visual | {"patches": Stream(pixels, layout)}

    return replace(batch, visual=with_pixels(batch.visual), spare=with_pixels(batch.spare))


def changed_rows(one, other):
    return ((one - other).abs().amax(1) > 1e-5).numpy()


@pytest.mark.parametrize("arch", ARCHS)
def test_every_system_takes_every_objective_and_adds_up_over_parts(arch):
    found, batch = [], clips(9) if arch == "violet" else made_up.batch(9)
    batch = replace(batch, visual=batch.visual | {"narration": batch.visual["subtitles"]})
    for micro_batch in (9, 2):
        model = made_up.model(arch, **EVERYTHING, text_drop_share=0.5)
        losses = Gradients(model, Optimiser(model, torch.float32), ALONE, micro_batch).fill(batch)
        found.append(losses | {name: one.grad for name, one in model.named_parameters() if one.requires_grad})
    # VIOLET is given no stored codes, and has `visual_token` for those of its own.
    assert all(
        found[0][name.replace("frame_code", "visual_token") if arch == "violet" else name] > 0
        for name in OBJECTIVES
    )
    torch.testing.assert_close(*found, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("arch", ARCHS)
@torch.no_grad()
def test_a_frames_state_follows_the_order_and_an_image_is_one_frame(arch):
    model, batch = made_up.model(arch).eval(), clips(4)

    def states(visual):
        videos, frames = model.encode_images(visual), frame_spans(visual)[0]
        rows = videos.layout.tails(frames.lengths)
        return model.fuse(model.encode_text(batch.text), videos, region_rows=rows).regions

    def backwards(rows):
        return rows.view(4, 6, -1).flip(1).view_as(rows)

    unsaid = {name: batch.visual[name] for name in ("features", "boxes", "classes", "codes.codes", "patches")}
    reversed_video = {name: one.with_values(backwards(one.values)) for name, one in unsaid.items()}
    assert changed_rows(states(unsaid), backwards(states(reversed_video))).all()
    untimed = {
        name: Stream(one.values, Layout(one.layout.lengths))
        for name, one in made_up.batch(4).visual.items()
        if name != "subtitles"
    }
    assert len(states(untimed)) == 4


@pytest.mark.parametrize("arch", ARCHS)
@torch.no_grad()
def test_frame_order_cannot_be_read_off_the_positions(arch):
    """With all frames alike, two shuffles of all of them have other answers and the same logits."""
    model = made_up.model(arch, frame_order_weight=1, frame_order_share=1).eval()
    seen, answers, name = [], [], model.masked_stream
    for step in (0, 1):
        batch = only(clips(8, step=step), "frame_order")
        alike = with_stream(batch, name, torch.ones_like(batch.visual[name].values))
        seen.append([model(one)["frame_order"].logits[:, :6] for one in (alike, batch)])
        answers.append(orders.shuffle_frames(batch, batch.visual["features"], 1)[1])
    assert (answers[0] != answers[1]).mean() > 0.5
    torch.testing.assert_close(seen[0][0], seen[1][0])
    assert changed_rows(seen[0][1], seen[1][1]).all()


@pytest.mark.parametrize("arch", ARCHS)
@torch.no_grad()
def test_nothing_that_stays_in_place_tells_where_a_frame_was(arch):
    model, batch = made_up.model(arch, frame_order_weight=1).eval(), only(clips(4), "frame_order")
    moved = with_stream(batch, "boxes", batch.visual["boxes"].values.roll(1, 0))
    assert torch.equal(model(batch)["frame_order"].logits, model(moved)["frame_order"].logits)


@pytest.mark.parametrize("arch", ARCHS)
@torch.no_grad()
def test_a_text_cannot_be_rebuilt_by_copying_it(arch):
    model = made_up.model(
        arch, reconstruction_weight=1, text_drop_share=0, word_share=1, decoder_layers=1
    ).eval()
    batches = [made_up.batch(captions=20 * [f"a {last}"]) for last in ("dog", "cat")]
    one, other = (model(only(batch, "reconstruction"))["reconstruction"].logits for batch in batches)
    # A tenth of the chosen words stay as they are.
    assert changed_rows(one, other)[1::3].mean() < 0.5


def test_a_moved_frames_label_is_where_it_came_from():
    lengths = [1, 2, 40, 40]
    frames = Layout(lengths)
    rows = Layout(
        2 * np.array(lengths), marks={"span": np.float32(frames.positions.repeat(2)[:, None] + [0, 1])}
    )
    shuffled, origins = orders.shuffle_frames(
        made_up.batch(4), Stream(torch.tensor(rows.positions), rows), 0.3
    )
    is_moved = origins != orders.UNSHUFFLED
    expected = 2 * np.where(is_moved, origins, frames.positions)[:, None] + [0, 1]
    assert shuffled.values.tolist() == expected.ravel().tolist()
    assert (origins != frames.positions).all()
    assert np.bincount(frames.owners[is_moved])[:2].tolist() == [0, 2] and 10 < is_moved.sum() < 40


def test_undoing_the_labelled_order_restores_the_sentence():
    batch = made_up.batch(captions=40 * ["a the red blue dog cat"] + ["a dog"])
    shuffled, labels = orders.shuffle_sentences(batch, batch.text, 1)
    assert {*labels[:-1]} == {*range(6)} and labels[-1] == orders.UNSHUFFLED
    for tokens, label in zip(shuffled.values[:320].view(40, 8), labels, strict=False):
        restored = tokens[1:-1].view(3, 2)[orders.ORDERS[label].argsort()].flatten()
        assert [tokens[0], *restored, tokens[-1]] == batch.text.values[:8].tolist()


def test_mil_nce_equals_its_formula():
    batch, lengths = made_up.batch(4), [3, 1, 2, 3]
    texts, videos = torch.randn(9, 5, generator=torch.manual_seed(0)), torch.randn(4, 5)
    bags, powers = Stream(texts, Layout(lengths)), (texts @ videos.T).exp()
    expected = 0
    for video, first in enumerate(bags.layout.firsts):
        own = powers[first : first + lengths[video], video].sum()
        expected -= (own / (powers[:, video].sum() + powers[first].sum() - powers[first, video])).log()
    torch.testing.assert_close(video_matching.mil_nce(bags, 3, videos, batch).total, expected)
    single = Stream(torch.zeros(4, 5), Layout([1] * 4))
    assert video_matching.mil_nce(single, 3, videos, batch).mean == pytest.approx(math.log(2 * 4 - 1))


def test_global_matching_is_a_hinge_on_the_best_frame():
    frames = Stream(torch.tensor([[1.0, 0], [0, 1], [3, 4]]), Layout([2, 1]))
    loss = video_matching.global_matching(torch.eye(2), frames, made_up.batch(2), margin=0.1, most_frames=4)
    # The scores are [[1, 0.6], [1, 0.8]].
    assert float(loss.mean) == pytest.approx((0.3 + 0.1) / 4)


def test_a_masked_frame_is_told_from_its_own_videos_and_the_spare_ones():
    frames, targets = Stream(torch.eye(7), Layout([2, 5])), np.array([1, 3])
    blind = video_matching.frame_contrast(torch.zeros(2, 7), frames, targets, torch.zeros(3, 7))
    assert float(blind.total) == pytest.approx(math.log(2 + 3) + math.log(5 + 3))
    assert (
        video_matching.frame_contrast(100 * torch.eye(7)[targets], frames, targets, torch.zeros(3, 7)).total
        < 1e-3
    )


def test_the_subtitle_that_is_searched_for_is_taken_out_and_is_not_the_only_gap():
    batch = made_up.batch(200, equal_sizes=True)
    asked, is_during, rest = choose_lines(batch, batch.visual, batch.visual["features"].layout)
    firsts = is_during.reshape(200, 6).argmax(1)
    assert {*firsts} == {0, 3} and (is_during.reshape(200, 6).sum(1) == 2).all()
    lines = batch.visual["subtitles"].values.view(200, 2, -1)
    assert asked.values.tolist() == lines[range(200), firsts // 3].flatten().tolist()
    left, owners, _ = lines_in(rest["subtitles"], CPU)
    assert left.values.tolist() == lines[owners, 1 - firsts[owners] // 3].flatten().tolist()
    assert 70 < len(owners) < 130


def test_local_matching_learns_to_find_a_subtitles_frames():
    model, batch = (
        made_up.model("hero", local_weight=1, muon=False),
        only(made_up.batch(8, equal_sizes=True), "local"),
    )
    trainer = Trainer(model, Optimiser(model, torch.float32), ALONE, 8)
    losses = [float(trainer.update(batch, 1e-2)["local"]) for _ in range(30)]
    assert losses[0] > 1.5 and losses[-1] < 0.3


@torch.no_grad()
def test_videobert_sees_only_a_frames_leaf_and_scores_it_with_the_words():
    widths = made_up.DATA.widths | {"codes.features": 24, "codes.codes": 1}
    tiny = made_up.model("videobert", region_share=0.5)
    model = type(tiny)(tiny.preset, tiny.tokenizer, replace(made_up.DATA, widths=widths)).eval()
    model.load_state_dict(tiny.state_dict())
    batch, centroids = made_up.batch(8), torch.randn(made_up.DATA.codes, 24)
    codes = batch.visual["codes.codes"]
    batch.visual["codes.features"] = codes.with_values(centroids[codes.values[:, 0].long()])
    model.fit_videos(batch.visual, centroids)
    losses, nudged = model(batch), model(with_stream(batch, "features", 1 - batch.visual["features"].values))
    for name in ("mlm", "frame_code"):
        assert losses[name].logits.shape[1] == model.tokenizer.size + made_up.DATA.codes
        assert torch.equal(losses[name].logits, nudged[name].logits)
    model.centroids[3] += 1
    assert changed_rows(model(batch)["mlm"].logits.T, losses["mlm"].logits.T).nonzero()[0] == [
        model.tokenizer.size + 3
    ]


@torch.no_grad()
def test_in_hero_a_subtitle_reaches_other_frames_only_through_the_temporal_transformer():
    model, batch = made_up.model("hero", word_share=0.5).eval(), made_up.batch(1, equal_sizes=True)
    tokens = batch.visual["subtitles"].values.clone()
    tokens[-4:-1] = tokens[1:4]  # of the second line, which is said during frames 3 and 4
    edited = with_stream(batch, "subtitles", tokens)
    before, after = (model.encode_images(one.visual) for one in (batch, edited))
    assert changed_rows(before.values, after.values).nonzero()[0].tolist() == [3, 4]
    assert changed_rows(model.apart(before, False).values, model.apart(after, False).values).all()

    (logits, targets), (others, other_targets) = (
        model.masked_words(one, model.look(one.visual)) for one in (batch, edited)
    )
    is_changed = changed_rows(logits, others)
    assert 0 < is_changed.sum() <= 3 and is_changed[-is_changed.sum() :].all()
    assert len(targets) == len(other_targets) > 3


def test_univls_first_stage_leaves_the_cross_encoder_and_the_decoder_alone():
    model, batch = made_up.model("univl"), made_up.batch(8)
    trainer, start = (
        Trainer(model, Optimiser(model, torch.float32), ALONE, 8),
        made_up.model("univl").state_dict(),
    )

    def moved(spent):
        trainer.update(only(batch, *objectives_for(model, batch, spent)), 1e-2)
        return {
            name.partition(".")[0]
            for name, one in model.state_dict().items()
            if not torch.equal(one, start[name])
        }

    assert moved(0.1) == {"text_embedder", "text_stack", "frame_embedder", "frame_stack", "contrast_head"}
    assert moved(0.9) >= {"stack", "decoder", "match_head", "word_head", "region_heads"}


def test_univl_leaves_out_a_loss_without_targets_as_other_systems_do(capsys):
    check_objectives(made_up.model("univl", object_weight=1), ["pairs"])
    assert "have no targets: object" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0, 1])
@torch.no_grad()
def test_univl_rebuilds_a_dropped_text_from_the_video_and_the_words_before(share):
    model = made_up.model("univl", text_drop_share=share, word_share=0).eval()
    one, other = (
        model(only(made_up.batch(captions=[f"a red dog {last}"]), "reconstruction"))["reconstruction"].logits
        for last in ("runs", "sits")
    )
    assert changed_rows(one, other).tolist() == [not share] * 4 + [True]


def test_victors_keys_follow_by_momentum_and_its_queues_give_a_lone_pair_negatives():
    model = made_up.model("victor", queue=6, momentum=0.75)
    trainer, name = Trainer(model, Optimiser(model, torch.float32), ALONE, 4), "stack.layers.0.widen.weight"
    lone = made_up.batch(1, seed=9, image_ids=[99])
    assert [float(model(lone)[loss].total.detach()) for loss in ("contrastive", "frame_queue")] == [0, 0]
    for step in range(2):
        batch, key = (
            made_up.batch(4, seed=step, image_ids=4 * step + np.arange(4)),
            model.keys.get_parameter(name).clone(),
        )
        with torch.no_grad():
            newest = model.keys.image_vectors(model.keys.encode_regions(model.look(batch.visual)))
        trainer.update(batch, 1e-2)
        torch.testing.assert_close(
            model.keys.get_parameter(name), 0.75 * key + 0.25 * model.get_parameter(name)
        )
        torch.testing.assert_close(model.video_queue.keys[:4], newest)
    assert not torch.equal(model.get_parameter(name), key)
    assert all(one.grad is None for one in model.keys.parameters())
    for queue in (model.video_queue, model.text_queue, model.frame_queue):
        assert queue.ids[:, 0].tolist() == [4, 5, 6, 7, 0, 1]
        torch.testing.assert_close(queue.keys, F.normalize(queue.keys))
    assert all(model(lone)[loss].total > 0 for loss in ("contrastive", "frame_queue"))


@torch.no_grad()
def test_victors_queued_frame_is_masked_even_in_a_pass_of_its_own():
    model = made_up.model("victor", separate_passes=True, region_blank_share=1)
    batch = only(made_up.batch(8), "frame_queue")
    frames = model.corrupt(batch).regions.stream
    assert np.logical_or.reduceat(~frames.values.any(1).numpy(), frames.layout.firsts).all()
