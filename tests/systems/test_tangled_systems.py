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
from vltk.nn.tokenising import ClassTokeniser
from vltk.objectives.video_masks import attention_received, by_weight, first_blocks, lowest
from vltk.systems import SYSTEMS
from vltk.systems.system import DataShape
from vltk.systems.video import vx2text
from vltk.train.loop import Trainer
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE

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
    model, batch = with_regions("actbert")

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


@pytest.mark.parametrize("loss", ["action", "object"])
@torch.no_grad()
def test_given_only_regions_actbert_masks_a_frame_together_with_them(loss):
    model = made_up.model("actbert", region_share=0.4, region_blank_share=1)
    batch = replace(made_up.batch(), objectives=frozenset([loss]))
    before, hidden = model(batch)[loss], model.choose_regions(batch, model.look(batch.visual))
    batch.visual["features"].values[hidden] += 1
    assert before.count == hidden.sum() > 0 and torch.equal(before.logits, model(batch)[loss].logits)


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
def test_actbert_can_look_for_the_frames_that_a_question_is_about(size):
    """That needs the queries of its last layer of actions to have heard the question."""
    preset = SYSTEMS["actbert"].preset(size)
    model, batch = with_regions(
        "actbert", **{name: getattr(preset, name) for name in ("action_layers", "tangled_layers")}
    )
    inputs, videos = [], model.encode_images(batch.visual)
    model.action_stack.layers[-1].register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    for order in (np.arange(8), np.arange(8)[::-1]):
        model.fuse(model.encode_text(batch.text.select(order)), videos)
    assert not torch.allclose(*inputs, atol=1e-3)


@pytest.mark.parametrize("arch", ["hero", "vx2text"])
def test_other_systems_take_masked_actions_and_objects(arch):
    model, batch = with_regions(arch, action_weight=1, object_weight=1, region_share=0.5, one_objective=False)
    losses = model(batch)
    assert losses["action"].logits.shape[1] == len(CLASSES) and losses["object"].logits.shape[1] == 5
    assert losses["action"].count == losses["object"].count > 0


NAMED = {"frame_tokens": 3, "learned_tokens": 0, "subtitles": False}


@pytest.mark.parametrize("temperature", [1, 0])
def test_a_frames_tokens_are_class_names_and_the_text_trains_the_classifier(temperature):
    model, batch = (
        made_up.model("vx2text", noise=1, temperature=temperature, **NAMED),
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


def test_a_token_after_a_certain_one_still_trains_the_classifier():
    tokeniser, names = ClassTokeniser(1, 3, count=2, noise=0, temperature=1), torch.eye(3)
    with torch.no_grad():
        tokeniser.classifier.weight.zero_()
        tokeniser.classifier.bias.copy_(torch.tensor([50, 0.01, 0]))
    tokens = tokeniser(torch.ones(1, 1), names)[0]
    assert torch.equal(tokens, names[:2])
    [slope] = torch.autograd.grad(tokens[1, 2], tokeniser.classifier.bias)
    assert slope.tolist() == pytest.approx([0, -0.25, 0.25], abs=1e-3)


@torch.no_grad()
def test_only_learned_tokens_see_motion_and_a_new_t5_attends_to_its_neighbours():
    model, visual = (
        made_up.model("vx2text", subtitles=False).eval(),
        made_up.batch(16, equal_sizes=True).visual,
    )
    model.fit_videos(visual, None)

    def tokens(order):
        """[videos, frames, tokens of a frame, width], with the frames shown in this order."""
        rows = visual["features"].values.view(16, 6, -1)[:, order].flatten(0, 1)
        encoded = model.encode_images(visual | {"features": visual["features"].with_values(rows)})
        return encoded.values.view(16, 4, 6, -1).flip(1).transpose(1, 2)[:, np.argsort(order)]

    is_same = (tokens([0, 1, 2, 3, 4, 5]) == tokens([5, 4, 3, 2, 1, 0])).all(3).float().mean((0, 1))
    assert is_same[3] == 1 and (is_same[:3] < 0.7).all()
    near, free = model.t5.encoder_distances.between(np.array([20]), np.arange(41))[0, [0, -1], 0]
    assert near.softmax(0)[16:25].sum() > 0.7 and free.softmax(0)[16:25].sum() < 0.4


@pytest.mark.parametrize(("tokens", "kinds"), [(1, [(1, True)]), (2, [(1, False), (1, True)])])
def test_a_frame_with_few_tokens_keeps_a_named_one(tokens, kinds):
    model = made_up.model("vx2text", frame_tokens=tokens)
    assert [(one.tokens, one.is_named) for one in model.sources if one.stream == "features"] == kinds


@torch.no_grad()
def test_the_tokeniser_starts_as_the_classifier_of_the_stored_scores():
    model = made_up.model("vx2text", root_features=False, **NAMED).eval()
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
    assert unnamed.class_embeddings(0).std() > 5  # as T5's words; a random table's is below 0.2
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


def test_muon_moves_the_swins_matrices_too():
    model = made_up.model("violet", weight_decay=0)
    matrix = model.swin.network.features[0][0].mlp[0].weight
    before = matrix.detach().clone()
    Trainer(model, Optimiser(model, torch.float32), ALONE, 4).update(
        as_clips(made_up.batch(4), [4] * 4), 1e-2
    )
    stretches = torch.linalg.svdvals(matrix.detach() - before)
    assert stretches[0] < 2 * stretches[len(stretches) // 2]  # by AdamW, it is four times


@pytest.mark.parametrize("changes", [False, True])
@torch.no_grad()
def test_the_swin_is_torchvisions_with_a_stride_of_one_frame_and_knows_the_order(changes):
    model, batch = (
        made_up.model("violet", pixel_changes=changes).eval(),
        as_clips(made_up.batch(3), [4, 1, 4]),
    )
    swin, frames = model.swin, model.look(batch.visual)["patches"]
    states, network = swin(frames), swin.network
    clip = frames.values[5:].view(4, 3, 3, 4, 4, 3).permute(5, 0, 1, 3, 2, 4).reshape(3, 4, 12, 12) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None, None]
    clip, first = (clip - mean) / deviation, network.patch_embed
    clip = torch.cat([clip, changes * clip[:, -1:]], 1)
    now, then = first.proj.weight.view(-1, 2, 2, 2, 3).permute(1, 0, 4, 2, 3)
    kernel = torch.stack([now - changes * then, then], 2)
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
