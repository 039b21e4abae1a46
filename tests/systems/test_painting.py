"""The image generators' own mechanisms."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import made_up
from vltk.batches.draws import Draws
from vltk.batches.streams import CAUSAL, Layout, Stream
from vltk.errors import UsageError
from vltk.nn.axial import COLUMN, ROW, WINDOW, AxialStack, mask_of_layer, patterns
from vltk.nn.decoding.search import GREEDY, Strategy
from vltk.nn.layers import Shape, initialise
from vltk.systems import SYSTEMS, painting
from vltk.systems.painting.documents import Parts, draw_spans, move_spans

SIDE, CELLS = 5, 25


def painter(arch, monkeypatch, **settings):
    """On a grid that is larger than DALL-E's window."""
    monkeypatch.setattr(made_up, "DATA", replace(made_up.DATA, grid=SIDE))
    return made_up.model(arch, **{"window": 3} if arch == "dall-e" else {}, **settings).eval()


def pairs(count=3):
    codes = torch.randint(made_up.DATA.codes, (count, CELLS), generator=torch.Generator().manual_seed(0))
    return made_up.batch(count).text, codes


def as_visual(codes):
    return {"codes": Stream(torch.as_tensor(codes).reshape(-1, 1), Layout([CELLS] * len(codes)))}


def uncached_logits(model, text, codes, cells):
    """[pairs, cells, codes], from one pass over each prompt and all that follows it."""
    parts = Parts(text.layout, as_visual(codes)["codes"].layout)
    documents = [
        np.append(model.prompt(parts, number, cells), parts.codes(number)[cells.start : cells.stop - 1])
        for number in range(len(codes))
    ]
    joined = model.embed(text, model.encode_images(as_visual(codes)), documents)
    states = model.stack(joined, joined.layout.tails(np.full(len(codes), len(cells))))
    return model.code_logits(states).view(len(codes), len(cells), -1)


@pytest.mark.parametrize(
    ("arch", "cells"),
    [(arch, cells) for arch in painting.SYSTEMS for cells in (range(CELLS), range(15, CELLS))]
    + [("cm3", range(5, 15))],
)
@torch.no_grad()
def test_cached_decoding_equals_uncached(arch, cells, monkeypatch):
    model, (text, codes) = painter(arch, monkeypatch), pairs()
    generator, written = model.generator(text, codes, cells), codes[:, None, cells.start : cells.stop]
    cached = torch.cat([generator.next_logits(written[..., :length]) for length in range(len(cells))], 1)
    torch.testing.assert_close(cached, uncached_logits(model, text, codes, cells), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", painting.SYSTEMS)
@torch.no_grad()
def test_it_paints_a_whole_grid_of_the_codes_that_it_scores_highest(arch, monkeypatch):
    model, (text, _) = painter(arch, monkeypatch), pairs()
    painted = model.paint(text, GREEDY, Draws(0, 0), np.arange(3))
    assert painted.shape == (3, SIDE, SIDE)
    logits = uncached_logits(model, text, painted, range(CELLS))
    assert (logits.argmax(2).numpy() == painted.reshape(3, -1)).all()
    bits = -logits.log_softmax(2).amax(2).mean(1) / np.log(2)
    torch.testing.assert_close(model.code_bits(text, as_visual(painted)), bits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", painting.SYSTEMS)
@torch.no_grad()
def test_a_code_is_predicted_from_the_text_and_the_earlier_codes_alone(arch, monkeypatch):
    model, (text, codes) = painter(arch, monkeypatch), pairs()
    before, changed = uncached_logits(model, text, codes, range(CELLS)), codes.clone()
    changed[:, 12] = (codes[:, 12] + 1) % made_up.DATA.codes
    moved = (uncached_logits(model, text, changed, range(CELLS)) - before).abs().amax((0, 2)) > 1e-5
    assert not moved[:13].any() and moved[13]
    other = uncached_logits(model, text.select(np.array([1, 2, 0])), codes, range(CELLS))
    assert ((other - before).abs().amax(2) > 1e-5).all()


@pytest.mark.parametrize("arch", painting.SYSTEMS)
@torch.no_grad()
def test_guidance_pushes_away_from_the_pictures_that_it_learned_with_no_text(arch, monkeypatch):
    share = {"no_text_share": 1} if arch == "dall-e" else {"picture_first_share": 1}
    model = painter(arch, monkeypatch, **share, **{"masked_share": 0} if arch == "cm3" else {})
    text, _ = pairs()
    plain, guided = (model.paint(text, GREEDY, Draws(0, 0), np.arange(3), guidance=one) for one in (1, 4))

    visual = as_visual(guided)
    parts = Parts(text.layout, visual["codes"].layout)
    documents = [model.training_document(parts, number, made_up.batch(3)) for number in range(3)]
    before = np.flatnonzero(parts.are_codes(np.concatenate(documents))) - 1
    states = model.stack(model.embed(text, model.encode_images(visual), documents), before)
    unprompted = model.code_logits(states).view(3, CELLS, -1)
    logits = 4 * uncached_logits(model, text, guided, range(CELLS)) - 3 * unprompted
    assert (logits.argmax(2).numpy() == guided.reshape(3, -1)).all()
    assert (guided != plain).any()


@pytest.mark.parametrize(("arch", "share"), [("dall-e", "no_text_share"), ("cm3", "picture_first_share")])
def test_only_a_model_that_learned_to_paint_with_no_text_is_guided(arch, share):
    tiny = SYSTEMS[arch].load().PRESETS["tiny"]
    assert (tiny.guidance_for(None), tiny.guidance_for(2)) == (tiny.guidance, 2) and tiny.guidance > 2
    unable = tiny.override({share: 0})
    assert unable.guidance_for(None) == unable.guidance_for(1) == 1
    with pytest.raises(UsageError, match=f"--set {share}"):
        unable.guidance_for(2)


def test_the_three_masks_are_a_row_a_column_and_a_window():
    row, column, window = (np.flatnonzero(one[2 + 17, : 2 + 18] == 0) - 2 for one in patterns(2, SIDE, 3))
    assert row.tolist() == [-2, -1, 12, 13, 14, 15, 16, 17]  # the text is at -2 and -1
    assert column.tolist() == [-2, -1, 2, 7, 12, 17]
    assert window.tolist() == [-2, -1, 11, 12, 13, 16, 17]
    assert [mask_of_layer(number, 8) for number in range(8)] == [
        ROW,
        COLUMN,
        ROW,
        ROW,
        ROW,
        COLUMN,
        ROW,
        WINDOW,
    ]


def test_a_sparse_layer_reads_nothing_outside_its_mask():
    initialise(stack := AxialStack(Shape(16, 2, norm="pre"), 1, 2, SIDE, 3), 0.3)
    vectors = torch.randn(2 + CELLS, 16, requires_grad=True)
    stack(Stream(vectors, Layout([2 + CELLS], np.full(2 + CELLS, CAUSAL))))[2 + 17, 0].backward()
    assert (np.flatnonzero(vectors.grad.any(1)) - 2).tolist() == [-2, -1, 11, 12, 13, 16, 17]


def test_dall_e_weighs_words_and_codes_one_to_seven_and_pads_each_position_with_its_own_token():
    model, batch = (
        made_up.model("dall-e", no_text_share=0),
        made_up.batch(captions=["a dog", "the red cat runs"]),
    )
    losses = model(batch)
    assert (losses["next_word"].count, losses["next_code"].count) == (3 + 5, 2 * 9)
    torch.testing.assert_close(
        model.total(losses), (losses["next_word"].mean + 7 * losses["next_code"].mean) / 8
    )
    model.total(losses).backward()
    assert np.flatnonzero(model.marks.weight.grad.any(1)).tolist() == list(range(4, model.preset.max_tokens))


@pytest.mark.parametrize(("arch", "is_unmoved"), [("cogview", True), ("cm3", False)])
@torch.no_grad()
def test_sandwich_norms_hide_the_scale_of_a_branch(arch, is_unmoved):
    model, batch = made_up.model(arch).eval(), made_up.batch(4)
    before = model.fuse(batch.text, model.encode_images(batch.visual)).pooled
    for projection in (model.stack.layers[0].attention.out, model.stack.layers[1].narrow):
        projection.weight *= 1000
        projection.bias *= 1000
    after = model.fuse(batch.text, model.encode_images(batch.visual)).pooled
    assert torch.allclose(before, after, atol=1e-3) == is_unmoved


def test_moving_spans_can_be_undone_and_their_number_is_a_clamped_poisson():
    document, sentinels, counts = np.arange(40), np.arange(100, 116), []
    for place in range(600):
        spans = draw_spans(len(document), Draws(0, 0), place)
        moved = move_spans(document, spans, sentinels)
        pieces = np.split(moved, np.flatnonzero(moved >= 100))
        assert [piece[0] for piece in pieces[1:]] == 2 * sentinels[: len(spans)].tolist()
        afters, inside = pieces[1 : 1 + len(spans)], pieces[1 + len(spans) :]
        restored = [pieces[0], *(piece[1:] for pair in zip(inside, afters, strict=True) for piece in pair)]
        assert np.concatenate(restored).tolist() == document.tolist()
        counts.append(len(spans))
    assert min(counts) == 1 and np.mean(counts) == pytest.approx(1 + 1 / np.e, abs=0.1)


def test_cm3_trains_on_moved_spans_but_never_predicts_a_sentinel():
    model, batch = made_up.model("cm3", masked_share=1), made_up.batch(8)
    parts = Parts(batch.text.layout, batch.visual["codes"].layout)
    documents = [model.training_document(parts, number, batch) for number in range(8)]
    plain = batch.text.layout.lengths + 9 + 3  # with the picture's two marks, and the document's end
    assert all(len(one) >= length + 2 for one, length in zip(documents, plain, strict=True))
    unread = sum(one[0] < parts.first_mark + 3 for one in documents)  # a first token has no prediction
    assert sum(loss.count for loss in model(batch).values()) == plain.sum() - unread


@torch.no_grad()
def test_only_cm3_infills_from_what_lies_below(monkeypatch):
    model, (text, codes) = painter("cm3", monkeypatch), pairs()
    changed, band = codes.clone(), range(5, 15)
    changed[:, 20] = (codes[:, 20] + 1) % made_up.DATA.codes
    first, second = (uncached_logits(model, text, one, band) for one in (codes, changed))
    assert ((first - second).abs().amax(2) > 1e-5).all()
    painted = model.paint(text, Strategy(temperature=50), Draws(0, 0), np.arange(3), codes[0], band)
    differs = (painted.reshape(3, -1) != codes[0].numpy()).any(0)
    assert np.flatnonzero(differs).tolist() == list(band)
    with pytest.raises(UsageError, match="cannot see what lies below"):
        painter("cogview", monkeypatch).generator(text, codes, band)


@pytest.mark.parametrize("arch", painting.SYSTEMS)
@pytest.mark.parametrize(("modality", "loss"), [("texts", "next_word"), ("images", "next_code")])
def test_either_side_alone_is_a_document(arch, modality, loss):
    model = made_up.model(arch, **{"masked_share": 0} if arch == "cm3" else {})
    batch = replace(made_up.batch(4), modality=modality, objectives=frozenset({loss}))
    (found,) = model(batch).items()
    words = len(batch.text.values) - 4 * (arch != "cm3")  # the first is not predicted, and cm3 adds an end
    assert (found[0], found[1].count) == (loss, words if modality == "texts" else 4 * 9)


def test_features_that_are_not_codes_of_pixels_are_refused():
    system = SYSTEMS["cogview"].load()
    with pytest.raises(UsageError, match="--features codes"):
        system.SYSTEM(system.PRESETS["tiny"], made_up.TOKENIZER, replace(made_up.DATA, grid=0))
