"""The mechanism of each system that is pretrained to write."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import made_up
from tests.made_up import DATA, TOKENIZER, sequences
from vltk import evaluate, extract, fetch, load_model, pretrain
from vltk.batches.draws import Draws
from vltk.batches.streams import Layout, Stream
from vltk.errors import UsageError, VltkError
from vltk.nn.decoding.search import Strategy, search
from vltk.nn.decoding.writers import following
from vltk.nn.experts import Experts
from vltk.nn.layers import Shape, initialise
from vltk.objectives.sets import set_loss
from vltk.store.artifact import Artifact
from vltk.systems import generative
from vltk.systems.generative.opt import AUDIO, CODES, IMAGE, OTHER_TEXT, SOUND, SWAPPED, TEXT
from vltk.systems.system import DataShape
from vltk.train.gradients import Gradients
from vltk.train.optimiser import Optimiser
from vltk.train.ranks import ALONE
from vltk.train.schedule import objectives_for


def encoded(arch, size=8, **settings):
    model, batch = made_up.model(arch, **settings), made_up.batch(size)
    return model, batch, model.encode_images(batch.visual)


def only(batch, *objectives):
    return replace(batch, objectives=frozenset(objectives))


def assert_parts_give_the_whole(build, batch):
    found = []
    for micro_batch in (len(batch.places), 3):
        model = build()
        losses = Gradients(model, Optimiser(model, torch.float32), ALONE, micro_batch).fill(batch)
        found.append(losses | {name: one.grad for name, one in model.named_parameters()})
    assert all(one is not None for one in found[0].values())
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("arch", generative.SYSTEMS)
@torch.no_grad()
def test_a_prediction_ignores_later_tokens_and_reads_its_prompt(arch):
    model, _, images = encoded(arch, 1)

    def states(prompt, text):
        writer = model.writer().after(TOKENIZER.encode([prompt], 20))
        return writer.states(images, TOKENIZER.encode([text], 20))

    first, second = states("the cat", "a red dog runs"), states("the cat", "a red cat sits on")
    torch.testing.assert_close(first[:3], second[:3], atol=1e-5, rtol=0)
    assert not torch.allclose(first[3], second[3], atol=1e-3)
    assert not torch.allclose(first[0], states("the dog", "a red dog runs")[0], atol=1e-4)


@pytest.mark.parametrize("arch", ["simvlm", "m6", "xgpt"])
@torch.no_grad()
def test_a_pair_is_ranked_by_its_captions_mean_log_probability(arch):
    model, _, images = encoded(arch, 3)
    found = search(model.eval().writer().generator(images), 4, None)
    text = Stream.pack([np.append(TOKENIZER.start_id, one.tokens) for one in found])
    model.word_head.bias += model.writer()._bans  # as in decoding
    scores = model.pair_scores(model.encode_text(text), images)
    assert scores.tolist() == pytest.approx([one.log_probability / 4 for one in found], abs=1e-4)


@pytest.mark.parametrize("arch", ["simvlm", "m6"])
@torch.no_grad()
def test_text_alone_teaches_a_prefix_model_and_no_image_is_read(arch):
    model, batch = made_up.model(arch), replace(made_up.batch(), modality="texts")
    assert objectives_for(model, batch, 0) == {"prefix_lm"}
    other = replace(batch, visual=made_up.batch(seed=1).visual)
    assert model(batch)["prefix_lm"].total == model(other)["prefix_lm"].total


@torch.no_grad()
def test_simvlm_has_no_loss_on_a_prefix_and_with_none_it_captions():
    model, batch = made_up.model("simvlm", prefix_share=1), made_up.batch(16)
    prefixes, rests = model.cut(batch)
    pieces = zip(sequences(prefixes), sequences(rests), strict=True)
    assert [prefix + rest[1:] for prefix, rest in pieces] == sequences(batch.text)
    assert len(set(prefixes.layout.lengths)) > 3
    assert model(batch)["prefix_lm"].count == len(batch.tokens) - len(prefixes.values)
    losses = made_up.model("simvlm", prefix_share=0, caption_weight=1)(batch)
    assert losses["prefix_lm"].total == losses["caption"].total


def test_simvlm_learns_a_bias_for_each_offset_between_cells():
    model = made_up.model("simvlm", cells=2)
    model(made_up.batch())["prefix_lm"].total.backward()
    assert model.offsets.tables.grad[..., -9:].all()


def test_simvlm_at_base_sees_14_by_14_cells_of_a_resnets_third_stage():
    system = generative.SYSTEMS["simvlm"].load()
    with torch.device("meta"):
        model = system.SYSTEM(system.PRESETS["base"], TOKENIZER, DataShape())
        assert model.convolutions.network.forward_features(torch.empty(1, 3, 224, 224)).shape[1:] == (
            model.project.in_features,
            14,
            14,
        )


def test_m6_draws_its_four_tasks_and_masks_a_span_with_one_token():
    model, batch, images = encoded("m6", 64, imageless_share=0.5, denoising_share=0.5, word_share=0.4)
    shown, prompts = model.prefix(batch, images)
    assert len(set(zip(shown.layout.lengths > 0, prompts.layout.lengths > 1, strict=True))) == 4
    is_mask = prompts.values == TOKENIZER.mask_id
    assert is_mask.any() and not (is_mask[1:] & is_mask[:-1]).any()
    losses = model(batch)
    assert losses.keys() == {"prefix_lm"} and losses["prefix_lm"].count == len(following(batch.text))


@pytest.mark.parametrize("active", [1, 2])
@torch.no_grad()
def test_experts_equal_a_dense_sum_over_each_tokens_best_few(active):
    torch.manual_seed(0)
    experts, states = Experts(Shape(8, 1), 4, active), torch.randn(50, 8)
    initialise(experts, 0.5)
    gates = experts.router(states).softmax(1)
    gates[gates < gates.topk(active).values[:, -1:]] = 0
    each = [
        narrow(F.gelu(widen(states))) for widen, narrow in zip(experts.widen, experts.narrow, strict=True)
    ]
    torch.testing.assert_close(experts(states), (torch.stack(each, 1) * gates[..., None]).sum(1))


def test_m6_with_experts_trains_its_router_whatever_the_parts_and_decodes_with_its_cache():
    assert_parts_give_the_whole(lambda: made_up.model("m6", experts=4), made_up.batch())
    model, batch, images = encoded("m6", experts=4)
    model(batch)["prefix_lm"].total.backward()
    assert model.stack.layers[0].experts.router.weight.grad.any()
    writer = model.eval().writer()
    found = search(writer.generator(images), 4, None, Strategy(beams=2))
    text = Stream.pack([np.append(TOKENIZER.start_id, one.tokens) for one in found])
    total = F.cross_entropy(writer.writable_logits(writer.states(images, text)), following(text))
    assert -32 * total.item() == pytest.approx(sum(one.log_probability for one in found), abs=1e-3)
    with pytest.raises(UsageError, match="at most experts"):
        made_up.model("m6", experts=2, active_experts=3)


def test_xgpt_decodes_with_the_encoders_weights_alone():
    model, batch, images = encoded("xgpt")
    assert not list(model.decoder.parameters())
    model.decode(images.with_values(images.values.detach()), batch.text)[:, 0].sum().backward()
    assert all(parameter.grad.any() for parameter in model.stack.parameters())


def test_xgpt_writes_the_run_of_words_that_its_encoder_is_not_shown():
    model, batch, _ = encoded("xgpt")
    for text, masked, fragment in zip(*map(sequences, (batch.text, *model.fragments(batch))), strict=True):
        first, count = masked.index(TOKENIZER.mask_id), (len(text) - 1) // 2
        assert masked == text[:first] + count * [TOKENIZER.mask_id] + text[first + count :]
        assert fragment[1:-1] == text[first : first + count]


@torch.no_grad()
def test_xgpt_generates_a_region_from_the_text_and_the_regions_before_it():
    model, batch, images = encoded("xgpt")
    before = model.generate_features(batch.text, images)
    images.values[images.layout.firsts + 1] *= -1
    is_changed = (model.generate_features(batch.text, images) != before).any(1)
    assert is_changed.tolist() == (images.layout.positions > 1).tolist()
    assert (model.generate_features(made_up.batch(seed=1).text, images) != before).any(1).all()


def test_tden_shares_its_two_encoders_and_keeps_the_joint_encoder_from_the_decoder():
    def reached(objective):
        model = made_up.model("tden", word_share=0.5)
        model(only(made_up.batch(), objective))[objective].total.backward()
        parts = ("text_stack", "region_stack", "fusion", "decoder")
        grads = {part: next(model.get_submodule(part).parameters()).grad for part in parts}
        return {part for part, grad in grads.items() if grad is not None and grad.any()}

    assert reached("contrastive") == {"text_stack", "region_stack"}
    assert reached("mlm") == {"text_stack", "region_stack", "fusion"}
    assert reached("caption") == {"text_stack", "region_stack", "decoder"}


@torch.no_grad()
def test_tdens_second_pass_reads_samples_of_its_guesses_and_is_taught_the_true_words():
    model, batch, images = encoded("tden", 64, word_share=0.5)
    dog, cat = TOKENIZER.encode(["dog cat"], 4).values[1:3].tolist()
    model.word_head.transform.norm.weight.zero_()
    model.word_head.transform.norm.bias.zero_()
    model.word_head.bias.fill_(-30)[[dog, cat]] = torch.tensor([0.75, 0.25]).log()
    filled, rows = model.resampled(batch, images)
    assert set(filled.values[rows].tolist()) == {dog, cat}
    assert (filled.values[rows] == dog).float().mean() == pytest.approx(0.75, abs=0.1)
    assert np.array_equal(np.delete(filled.values.numpy(), rows), np.delete(batch.tokens, rows))
    true = torch.cat([following(batch.text), batch.text.values[rows]])
    loss = model(only(batch, "second_pass"))["second_pass"]
    assert loss.total.item() == pytest.approx(-model.word_head.bias[true].sum().item(), rel=1e-3)


def test_a_sets_loss_is_that_of_its_likeliest_order_whatever_order_it_is_given_in():
    torch.manual_seed(0)
    logits, sets = 2 * torch.randn(7, 9), Layout([4, 0, 1, 2])
    orders = [[*one, 5, *other] for one in permutations([1, 2, 3, 4]) for other in permutations([1, 8])]
    best = max(orders, key=lambda order: logits.softmax(1)[range(7), order].sum())
    expected = F.cross_entropy(logits, torch.tensor(best), reduction="sum")
    assert all(set_loss(logits, np.array(order), sets).total == expected for order in orders)


@torch.no_grad()
def test_vivo_masks_whole_tags_of_a_set_and_reads_no_caption(monkeypatch):
    model, batch = made_up.model("vivo", tag_share=0), made_up.batch(captions=["a dog"])
    for name in DATA.widths:
        batch.visual[name] = Stream(torch.rand(4, DATA.widths[name]), Layout([4]))
    batch.visual["classes"].values[range(4), [2, 4, 2, 6]] = 2  # red dog, grass, red dog, dogs on grass
    other = replace(made_up.batch(captions=["the water"]), visual=batch.visual)
    assert model(batch)["tag_set"].total == model(other)["tag_set"].total
    masked = set()
    monkeypatch.setattr(
        model, "tag_loss", lambda _, tags, chosen: masked.add((*tags.values[chosen].tolist(),))
    )
    for step in range(30):
        model(replace(batch, draws=Draws(0, step)))
    names = sequences(TOKENIZER.encode(["red dog", "grass", "dogs on grass"], 9))
    assert masked == {tuple(name[1:-1]) for name in names}
    assert len(model.tags_of(model.encode_images(batch.visual)).values) == 7


def test_vivo_pretrains_on_images_that_have_no_captions(shapes, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    members = [member for shard in Artifact.open(shapes.dataset).shards for member in shard.members("jpg")]
    for number, (_, jpeg) in enumerate(members[:6]):
        (photos / f"{number}.jpg").write_bytes(jpeg)
    regions = extract(fetch(photos), features="region", image_size=64, regions=3)
    model = load_model(
        pretrain(regions, arch="vivo", size="tiny", steps=2, batch_size=4, settings={"width": 32})
    )
    assert model.tokenizer.backend.token_to_id("giraffe")
    with pytest.raises(VltkError, match="no image with a caption"):
        pretrain(regions, arch="m6", size="tiny", steps=2)


def hearing(**settings):
    system = generative.SYSTEMS["opt"].load()
    data = replace(DATA, widths=DATA.widths | {AUDIO: 6, CODES: 1}, codes=11)
    torch.manual_seed(0)
    preset = system.PRESETS["tiny"].override(made_up.small_settings("opt") | settings)
    model = system.SYSTEM(preset, TOKENIZER, data)
    initialise(model, 0.15)
    return model


def with_sound(size, seed=0):
    """Every fourth sample is silent."""
    batch, rng = made_up.batch(size), np.random.default_rng(seed)

    def added(count):
        sounds = [rng.random((3 + at % 3, 6), np.float32) for at in range(count)]
        sounds[3::4] = len(sounds[3::4]) * [np.zeros((1, 6), np.float32)]
        return {AUDIO: Stream.pack(sounds), CODES: Stream.pack(list(rng.integers(0, 11, (count, 4, 1))))}

    return replace(batch, visual=batch.visual | added(size), spare=batch.spare | added(2))


def test_opt_with_sound_and_codes_has_all_its_losses_whatever_the_parts():
    assert len(hearing()(with_sound(8))) == 8
    assert made_up.model("opt").objectives == [
        "mlm",
        "region_class",
        "region_feature",
        "text_rebuilding",
        "sample_matching",
    ]
    assert_parts_give_the_whole(lambda: hearing(audio_share=0.4), with_sound(8))


@torch.no_grad()
def test_opt_drops_modalities_at_their_rate_but_never_all():
    model, batch = hearing(), with_sound(800)
    dropped, is_silent = model.dropped(batch, model.encode_images(batch.visual)), np.arange(800) % 4 == 3
    assert dropped[~is_silent].mean(0) == pytest.approx(3 * [0.29], abs=0.06)
    assert not dropped.all(1).any() and not dropped[is_silent, :SOUND].all(1).any()


@pytest.mark.parametrize("modality", [TEXT, IMAGE, SOUND])
@torch.no_grad()
def test_opt_rebuilds_from_states_that_ignore_exactly_the_dropped_modality(modality):
    model, batch = hearing(drop_share=0.5), with_sound(16)
    images = model.encode_images(batch.visual)
    dropped, before = model.dropped(batch, images)[:, modality], model.remainder(batch, images)
    values = (batch.text, batch.visual["features"], batch.visual[AUDIO])[modality].values
    if modality == TEXT:
        values[values > TOKENIZER.mask_id] -= 1
    else:
        values *= 2
    after = model.remainder(batch, model.encode_images(batch.visual))
    is_same = [one == other for one, other in zip(sequences(before), sequences(after), strict=True)]
    assert is_same == dropped.tolist() and 0 < dropped.sum() < 16


@torch.no_grad()
def test_opts_five_cases_swap_what_they_say():
    model, batch = hearing(), with_sound(32)
    images = model.encode_images(batch.visual)
    texts, shown, cases = model.samples(batch, images)
    assert set(cases) == set(range(5)) and set(cases[35::4]) == {4}
    regions, sounds = (sequences(images.only(images.layout.marks["sound"] == one)) for one in (False, True))
    for at, (case, text, rows) in enumerate(zip(cases, sequences(texts), sequences(shown), strict=True)):
        own, sound = regions[at % 32], sounds[at % 32]
        kept = text == sequences(batch.text)[at % 32], rows[-len(own) :] == own, rows[: len(sound)] == sound
        assert kept == tuple(~SWAPPED[case] | [False, False, not sound])


@pytest.mark.parametrize("silent_donors", [[0], [0, 1]])
@torch.no_grad()
def test_opt_never_swaps_a_sound_for_silence(silent_donors):
    model, batch = hearing(), with_sound(32)
    spare = batch.spare[AUDIO]
    spare.values[np.isin(spare.layout.owners, silent_donors)] = 0
    both = [model.encode_images(one) for one in (batch.visual, batch.spare)]
    _, shown, cases = model.samples(batch, both[0])
    sounds = [row for one in both for row in one.values[one.layout.marks["sound"]].tolist()]
    has_sound = np.array([rows[0] in sounds for rows in sequences(shown)])
    assert has_sound.tolist() == 16 * [True, True, True, False]
    assert set(cases[32:][has_sound[32:]]) == ({1, 2, 3, 4} if len(silent_donors) == 1 else {OTHER_TEXT})


def test_opt_learns_to_tell_sound_and_codes_from_the_picture():
    model, rng = hearing(audio_share=1, drop_share=0), np.random.default_rng(0)
    names, notes = ("audio_feature", "audio_contrast", "image_rebuilding"), np.eye(6, dtype=np.float32)
    plain = only(made_up.batch(captions=32 * ["a dog"]), *names)

    def drawn(shift=0):
        """Each picture shows two of six things, which its sound and its codes name in turn."""
        things = rng.random((32, 6)).argsort(1)[:, :2]
        seen = np.tile(notes[np.roll(things, shift, 0)].reshape(32, 1, 12), 2)
        streams = {"features": seen, "boxes": np.zeros((32, 1, 4), np.float32)}
        streams |= {AUDIO: notes[things], CODES: things[..., None]}
        return replace(plain, visual={name: Stream.pack(list(one)) for name, one in streams.items()})

    optimiser = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    for _ in range(100):
        model.total(model(drawn())).backward()
        optimiser.step()
        optimiser.zero_grad()
    seen, shuffled = model(drawn()), model(drawn(shift=1))
    assert all(seen[name].mean < shuffled[name].mean / 2 for name in names)


@torch.no_grad()
def test_opt_does_not_hear_the_sound_that_it_must_predict():
    model, batch = hearing(audio_share=1), only(with_sound(8), "audio_feature")
    predicted = []
    model.audio_heads["audio_feature"].register_forward_hook(lambda *call: predicted.append(call[2]))
    first = model(batch)["audio_feature"]
    batch.visual[AUDIO].values.mul_(2)
    assert model(batch)["audio_feature"].total != first.total and first.count == 24
    assert torch.equal(*predicted)


def test_opt_learns_from_the_sound_and_the_codes_of_videos(videos, tiny_wav2vec):
    small = {"width": 32, "one_objective": False}
    sound = extract(videos.dataset, features="audio", model=tiny_wav2vec, fps=2, workers=1)
    inputs = [videos.features, sound, videos.codes]
    model = pretrain(inputs, arch="opt", size="tiny", steps=2, batch_size=8, settings=small)
    assert {"audio_feature", "audio_contrast", "image_rebuilding"} < {*load_model(model).objectives}
    assert (evaluate(model) / "scores.json").exists()
