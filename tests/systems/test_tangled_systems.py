"""ActBERT, VX2TEXT and VIOLET."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests import made_up
from tests.made_up import CLASSES, DATA, TOKENIZER
from vltk.batches.streams import Layout, Stream, join
from vltk.convert.towers import Towers
from vltk.errors import UsageError
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.layers import initialise
from vltk.objectives.video_masks import attention_received, by_weight, first_blocks, lowest
from vltk.systems import SYSTEMS
from vltk.systems.system import DataShape
from vltk.systems.video import vx2text

T5 = "google-t5/t5-small"
REGIONS = {"region.features": 10, "region.boxes": 4, "region.classes": 5}


def with_regions(arch, **settings):
    """A model, and a batch that has two regions for each frame."""
    system, batch = SYSTEMS[arch].load(), made_up.batch()
    preset = system.PRESETS["tiny"].override(made_up.small_settings(arch) | settings)
    torch.manual_seed(0)
    initialise(model := system.SYSTEM(preset, TOKENIZER, replace(DATA, widths=DATA.widths | REGIONS)), 0.15)
    for visual in (batch.visual, batch.spare):
        frames = visual["features"].layout
        layout = Layout(2 * frames.lengths, marks={"span": frames.marks["span"].repeat(2, 0)})
        visual |= {
            name: Stream(torch.rand(len(layout.owners), width), layout) for name, width in REGIONS.items()
        }
    return model, batch


def test_actberts_words_hear_of_regions_only_through_the_actions_questions():
    model, batch = with_regions("actbert", tangled_layers=2)

    def slope(actions):
        """Of the words' states, with respect to the regions' features."""
        visual = model.look(batch.visual)
        regions = visual["region.features"].values.requires_grad_()
        visual["features"] = visual["features"].with_values(actions * visual["features"].values)
        fused = model.fuse(
            model.encode_text(batch.text), model.encode_regions(visual), batch.text.layout.lasts
        )
        return torch.autograd.grad(fused.words[:, 0].sum(), regions)[0]

    assert slope(1).any() and not torch.allclose(slope(1), slope(-1), rtol=0.01)
    for question in model.fusion.layers:
        torch.nn.init.zeros_(question.attention.out.weight)
    assert not slope(1).any()


@torch.no_grad()
def test_actbert_predicts_masked_actions_and_objects_without_seeing_them():
    model, batch = with_regions("actbert", region_share=0.4, region_blank_share=1)
    seen = []
    encode, model.encode_regions = model.encode_regions, lambda visual: seen.append(visual) or encode(visual)
    before = model(batch)
    for name in ("features", "region.features"):
        hidden = seen[0][name].layout.marks["masked"]
        batch.visual[name].values[hidden] += 1
        assert before["action" if name == "features" else "object"].count == hidden.sum() > 0
    batch.visual["region.classes"].values[hidden] = torch.eye(5)[2]
    after = model(batch)
    assert all(torch.equal(before[name].logits, after[name].logits) for name in ("action", "object"))
    torch.testing.assert_close(after["object"].total, -after["object"].logits.log_softmax(1)[:, 2].sum())


@pytest.mark.parametrize("arch", ["hero", "vx2text"])
def test_other_systems_take_masked_actions_and_objects(arch):
    model, batch = with_regions(arch, action_weight=1, object_weight=1, region_share=0.5, one_objective=False)
    losses = model(batch)
    assert losses["action"].logits.shape[1] == len(CLASSES) and losses["object"].logits.shape[1] == 5
    assert losses["action"].count == losses["object"].count > 0


@pytest.mark.parametrize("arch", ["actbert", "vx2text", "violet"])
def test_they_take_the_other_video_objectives_and_build_at_base(arch):
    added = {"mlm", "matching", "frame_regression", "frame_contrast", "frame_order", "sentence_order"}
    added |= {"reconstruction", "global", "local", "mil"}
    model = made_up.model(arch, **{f"{name}_weight": 1 for name in added})
    losses = model(made_up.batch())
    assert added <= losses.keys() and model.total(losses).isfinite()
    with torch.device("meta"):
        model.__class__(SYSTEMS[arch].load().PRESETS["base"], TOKENIZER, DataShape(DATA.widths))


@pytest.mark.parametrize("temperature", [1, 0])
def test_a_frames_tokens_are_class_names_and_the_text_trains_the_classifier(temperature):
    model, batch = (
        made_up.model("vx2text", noise=1, temperature=temperature, subtitles=False),
        made_up.batch(),
    )
    names, encoded = model.class_embeddings(0), model.encode_images(batch.visual)
    words = model.text_embedder.words.weight[[TOKENIZER.backend.token_to_id(one) for one in ("red", "dog")]]
    torch.testing.assert_close(names[CLASSES.index("red dog")], words.mean(0))
    rows, classes = (encoded.values[:, None] == names).all(2).nonzero().T
    assert rows.tolist() == list(range(3 * len(batch.visual["features"].values)))
    by_frame = classes[np.lexsort((encoded.layout.marks["order"], encoded.layout.owners))].view(-1, 3)
    assert all(len(set(frame)) == 3 for frame in by_frame.tolist())

    model.total(model(batch)).backward()
    gradient = model.tokenisers[0].classifier.weight.grad
    assert gradient.any() if temperature else gradient is None


@torch.no_grad()
def test_the_tokeniser_starts_as_the_classifier_of_the_stored_scores():
    model = made_up.model("vx2text", root_features=False, subtitles=False).eval()
    visual = made_up.batch(64).visual
    scores = (visual["features"].values @ torch.randn(24, 7)).softmax(1)
    model.fit_videos(visual | {"classes": visual["classes"].with_values(scores)}, None)
    encoded = model.encode_images(visual)
    likeliest = encoded.values[encoded.layout.tails(visual["features"].layout.lengths)]
    assert (likeliest == model.class_embeddings(0)[scores.argmax(1)]).all(1).float().mean() > 0.98


@torch.no_grad()
def test_an_answer_is_scored_by_its_likelihood_after_the_question():
    model, visual = made_up.model("vx2text").eval(), made_up.batch(2).visual
    questions, answers, videos = (
        ["the dog", "a red cat runs"],
        ["sits on grass", "water"],
        model.encode_images(visual),
    )
    scores = model.pair_scores(model.encode_text(TOKENIZER.encode_pairs(questions, answers, 20)), videos)
    writer, text = model.writer().after(TOKENIZER.encode(questions, 20)), TOKENIZER.encode(answers, 20)
    chances = writer.logits(writer.states(videos, text)).log_softmax(1)
    each = chances[range(6), text.values[[1, 2, 3, 4, 6, 7]]]
    torch.testing.assert_close(scores, torch.stack([each[:4].mean(), each[4:].mean()]))


@torch.no_grad()
def test_t5_equals_transformers_with_the_published_weights():
    towers = Towers.open(vx2text.PRESETS["tiny"].override({"text_tower": T5}), {})
    ours = vx2text.Vx2text(towers.preset, towers.tokenizer, DATA, towers.design).eval()
    towers.load_into(ours)
    theirs, tokenizer = transformers.T5ForConditionalGeneration.from_pretrained(T5).eval(), towers.tokenizer
    asked = [
        "translate English to German: The red square moves left.",
        "summarize: " + 30 * "a dog runs on. ",
    ]
    prompts, texts = tokenizer.encode(asked, 200), tokenizer.encode(["Das Quadrat", 20 * "a dog "], 200)
    prompts = prompts.only(prompts.layout.positions > 0)  # T5 has no start token
    memory, writer = ours.t5.encode(ours.text_embedder(prompts)), ours.writer()

    (tokens, mask), (written, is_written) = made_up.padded(prompts), made_up.padded(texts)
    written[:, 0] = 0
    expected = theirs(tokens, mask, decoder_input_ids=written[:, :-1])
    torch.testing.assert_close(memory.values, expected.encoder_last_hidden_state[mask], atol=1e-4, rtol=0)
    logits = writer.logits(writer.decode(memory, texts))[:, : tokenizer.known_size]
    torch.testing.assert_close(
        logits, expected.logits[is_written[:, 1:], : tokenizer.known_size], atol=1e-4, rtol=1e-4
    )

    writer.memory = lambda videos: videos
    [found] = search(writer.generator(memory.select(np.array([0]))), 20, tokenizer.end_id, Strategy(beams=3))
    best = theirs.generate(tokens[:1], attention_mask=mask[:1], num_beams=3, max_new_tokens=20)
    assert found.tokens.tolist() == best[0, 1:].tolist()
    unnamed = vx2text.Vx2text(
        replace(towers.preset, layers=1), tokenizer, DataShape(DATA.widths), towers.design
    )
    towers.load_into(unnamed)
    unnamed.fit_videos(made_up.batch().visual, None)
    assert unnamed.class_embeddings(0).std() > 5  # as T5's words; a random table's is below 0.1
    with pytest.raises(UsageError, match="not a T5"):
        Towers.open(towers.preset.override({"text_tower": "google-bert/bert-base-uncased"}), {})


def as_clips(batch, lengths):
    """The batch with videos of so many frames."""
    frames = Layout(lengths)
    layout = Layout(
        9 * frames.lengths, marks={"span": np.float32(frames.positions.repeat(9)[:, None] + [0, 1])}
    )
    pixels = torch.randint(256, (len(layout.owners), 48), dtype=torch.uint8)
    return replace(batch, visual={"patches": Stream(pixels, layout)})


def test_a_masked_patch_decides_its_code_but_not_the_logits():
    model = made_up.model("violet", attended_share=0, codes=16)
    batch = as_clips(made_up.batch(4), [4, 1, 3, 4])
    model.fit_pixels(lambda: batch.visual)
    before, (_, chosen) = model(batch)["visual_token"], model.choose_masks(batch, model.corrupt(batch))
    assert before.count == chosen.sum() == 6 + 2 + 5 + 6
    batch.visual["patches"].values[chosen] = model.codebook[5].view(3, 16).T.flatten().round().byte()
    after = model(batch)["visual_token"]
    assert torch.equal(before.logits, after.logits)
    torch.testing.assert_close(after.total, -after.logits.log_softmax(1)[:, 5].sum())
    after.total.backward()
    assert model.swin.network.patch_embed.proj.weight.grad.any()


@torch.no_grad()
def test_the_swin_is_torchvisions_with_a_stride_of_one_frame_and_knows_the_order():
    model, batch = made_up.model("violet").eval(), as_clips(made_up.batch(3), [4, 1, 4])
    swin, frames = model.swin, model.look(batch.visual)["patches"]
    states, network = swin(frames), swin.network
    clip = frames.values[5:].view(4, 3, 3, 4, 4, 3).permute(5, 0, 1, 3, 2, 4).reshape(3, 4, 12, 12) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None, None]
    clip, first = torch.nn.functional.pad((clip - mean) / deviation, (0, 0, 0, 0, 0, 1)), network.patch_embed
    kernel = first.proj.weight.view(-1, 2, 2, 2, 3).permute(0, 4, 1, 2, 3)
    tokens = torch.conv3d(clip[None], kernel, first.proj.bias, (1, 2, 2)).permute(0, 2, 3, 4, 1)
    expected = network.norm(network.features(first.norm(tokens))).view(4, 9, -1)
    torch.testing.assert_close(states[5:], expected, atol=1e-4, rtol=0)
    backwards = swin(Stream(frames.values[5:].flip(0), Layout([4])))
    assert (backwards.flip(0) - expected).abs().mean() > 0.1


def test_blocks_stay_in_place_from_frame_to_frame():
    frames, patches = Layout([4] * 200), Layout([4 * 49] * 200)
    chosen = lowest(patches, first_blocks(made_up.batch(200), frames, 7), np.full(200, 30)).reshape(
        200, 4, 7, 7
    )
    for axis in (1, 2, 3):  # at random, 0.15 of a chosen patch's neighbours would be chosen
        along = np.moveaxis(chosen, axis, 0)
        assert (along[1:] & along[:-1]).sum() / along[1:].sum() > 0.45


@torch.no_grad()
def test_attended_masks_follow_the_attention(monkeypatch):
    model, batch = (
        made_up.model("violet", attended_share=1, word_share=0.3),
        as_clips(made_up.batch(4), [2] * 4),
    )
    joined = join(model.encode_images(batch.visual), model.encode_text(batch.text))
    paid = attention_received(model.stack, joined)
    assert np.bincount(joined.layout.owners, paid) == pytest.approx(2 * joined.layout.lengths)  # 2 layers
    drawn = by_weight(np.array([1, 3]), np.random.default_rng(0).random((4000, 2))).argmin(1)
    assert drawn.mean() == pytest.approx(0.75, abs=0.03)

    def earliest_most(stack, stream):
        return 1e6 ** (4.0 - stream.layout.positions % 20)  # a video has 20 rows

    monkeypatch.setattr("vltk.systems.video.violet.attention_received", earliest_most)
    corrupted = model.corrupt(batch)
    words, patches = model.choose_masks(batch, corrupted)
    assert (np.flatnonzero(patches) % 18).tolist() == [0, 1, 2] * 4
    layout, rows = batch.text.layout.select(corrupted.pairs.texts)
    counts = np.bincount(layout.owners, corrupted.words.chosen[rows])[layout.owners]
    is_early = layout.positions < 6  # later ones tie at no attention
    assert words.any() and (words == (layout.positions > 0) & (layout.positions <= counts))[is_early].all()
