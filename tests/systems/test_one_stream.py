"""The mechanism of each system that puts words and regions through one BERT."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests import made_up
from tests.made_up import CLASSES, DATA, TOKENIZER, sequences
from vltk.batches.streams import CAUSAL, Stream
from vltk.errors import UsageError
from vltk.objectives.pairs import Pairs
from vltk.objectives.rewriting import many_positives, rewrite
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.pretrain import pretrain
from vltk.store.artifact import Artifact
from vltk.systems import SYSTEMS
from vltk.systems.one_stream.oscar import INTACT, OTHER_CAPTION, OTHER_TAGS
from vltk.systems.one_stream.vl_bert import box_waves
from vltk.systems.system import DataShape

TEXT = TOKENIZER.encode(["a red dog runs", "the cat sits on grass"], 20)  # of 6 and 7 tokens


def two_images():
    return made_up.batch(2, equal_sizes=True).visual


def changed(visual, stream, rows=slice(None)):
    values = visual[stream].values.clone()
    values[rows] = (values[rows] + 0.4) % 1
    return visual | {stream: visual[stream].with_values(values)}


def mentioning(regions):
    """By the rows of the words that name them."""
    return TEXT.with_marks(mentions=np.array([regions.get(row, -1) for row in range(len(TEXT.values))]))


@torch.no_grad()
def embedded(model, text, visual):
    return model.eval().embed(model.encode_text(text), model.encode_images(visual))


def differing(one, other):
    return np.flatnonzero(~torch.isclose(one.values, other.values, atol=1e-6).all(1)).tolist()


def test_b2t2_binds_a_box_to_the_words_that_name_it_and_the_image_to_position_1():
    model, visual, text = made_up.model("b2t2"), two_images(), mentioning({8: 2, 10: 2, 11: 0, 3: 2})
    before = embedded(model, text, visual)
    assert before.layout.lengths.tolist() == TEXT.layout.lengths.tolist()
    assert differing(before, embedded(model, text, changed(visual, "boxes", 6 + 2))) == [8, 10]
    assert differing(before, embedded(model, text, changed(visual, "boxes", 6 + 4))) == []
    assert differing(before, embedded(model, text, changed(visual, "features", 6 + 4))) == [7]


def test_visualbert_ignores_boxes_and_places_a_region_by_the_words_that_name_it():
    model, visual = made_up.model("visualbert"), two_images()
    before = embedded(model, TEXT, visual)
    assert torch.equal(before.values, embedded(model, TEXT, changed(visual, "boxes")).values)
    assert differing(before, embedded(model, mentioning({8: 2, 10: 2}), visual)) == [12 + 2]


def test_vl_bert_adds_the_image_to_every_word_but_not_at_first():
    def words_that_change(model):
        one, other = (embedded(model, TEXT, each) for each in (visual, changed(visual, "features", 0)))
        return np.flatnonzero(np.isin(one.layout.tails(TEXT.layout.lengths), differing(one, other))).tolist()

    model, visual = made_up.model("vl-bert"), two_images()
    assert words_that_change(model) == list(range(6))
    fresh = type(model)(model.preset, TOKENIZER, DATA)
    fresh.load_state_dict({k: v for k, v in model.state_dict().items() if "picture_norm" not in k}, False)
    assert words_that_change(fresh) == []
    assert model(made_up.batch()).keys() == {"mlm", "region_distribution"}


def test_vl_bert_spells_a_box_in_sines_of_its_centre_and_sides():
    waves = box_waves(torch.tensor([[0.1, 0.2, 0.5, 1.0]]), 256).view(4, 2, 256)
    angles = np.array([30, 60, 40, 80])[:, None] / 1000 ** (np.arange(256) / 256)
    assert waves.numpy() == pytest.approx(np.stack([np.sin(angles), np.cos(angles)], 1), abs=1e-4)


def test_uniter_masks_one_side_at_a_time_and_neither_for_matching():
    model, batch = made_up.model("uniter"), made_up.batch(16)
    masked = {}
    for part in model.passes(batch):
        corrupted = model.corrupt(part)
        sides = (
            np.add.reduceat(side.chosen, side.stream.layout.firsts) > 0
            for side in (corrupted.words, corrupted.regions)
        )
        masked[part.objectives] = [side.mean() for side in sides]
    assert masked == {
        frozenset({"mlm"}): [1, 0],
        frozenset({"region_feature", "region_distribution"}): [0, 1],
        frozenset({"matching", "alignment"}): [0, 0],
    }


def test_uniter_regresses_through_its_input_projection():
    model = made_up.model("uniter")
    model.region_heads["region_feature"](torch.randn(3, 32)).square().sum().backward()
    assert model.region_embedder.features.weight.grad.any()


@pytest.mark.parametrize("arch", ["unicoder-vl", "imagebert"])
def test_mismatched_pairs_teach_nothing_but_matching(arch):
    model, batch = made_up.model(arch), made_up.batch(16)
    wrong = Pairs(np.roll(batch.places, 1), batch.places, np.zeros(16, bool))
    assert not SYSTEMS[arch].load().PRESETS["base"].predict_mismatched
    model.total(model.losses(batch, replace(model.corrupt(batch), pairs=wrong))).backward()
    heads = [*model.word_head.parameters(), *model.region_heads.parameters()]
    assert not any(parameter.grad.any() for parameter in heads)
    assert model.match_head.classifier.weight.grad.any()


def test_imagebert_gives_all_regions_one_position_and_segment():
    model = made_up.model("imagebert")
    model.encode_images(two_images()).values[:, 0].sum().backward()
    embedder = model.text_embedder
    assert embedder.positions.weight.grad.any(1).nonzero().tolist() == [[511]]
    assert embedder.segments.weight.grad.any(1).tolist() == [False, True]


def test_imageberts_second_stage_goes_on_from_the_first_with_its_own_corpus(tmp_path):
    pooled = {"features": "region", "boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 64}
    web, clean = (extract(fetch("shapes", limit=limit), **pooled, workers=1) for limit in (30, 40))
    quick = {"steps": 2, "batch_size": 8, "workers": 1}
    first = pretrain(web, arch="imagebert", size="tiny", settings={"width": 32}, **quick)
    second = pretrain(clean, init=first, settings={"learning_rate": 1e-9}, **quick)
    weights = [load_file(stage / "model.safetensors") for stage in (first, second)]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)
    assert [(second / one.path).resolve() for one in Artifact.open(second).manifest.inputs] == [clean, first]


def tags_of(visual):
    names = [[CLASSES[best] for best in one] for one in sequences(best_classes(visual))]
    return [row[1:] for row in sequences(TOKENIZER.encode([" ".join(one) for one in names], 16))]


def best_classes(visual):
    return visual["classes"].with_values(visual["classes"].values.argmax(1))


def spans(model, batch):
    """Each pair's class, and whether its caption and its tags are its own."""
    corrupted = model.corrupt(batch)
    pairs, words = corrupted.pairs, corrupted.words
    assert torch.equal(corrupted.regions.stream.values, model.look(batch.visual)["features"].values)
    texts = sequences(Stream(words.original, words.stream.layout).select(pairs.texts))
    captions, tags, found = sequences(batch.text), tags_of(batch.visual), []
    for text, image, label in zip(texts, pairs.images, pairs.labels, strict=True):
        end = text.index(TOKENIZER.end_id) + 1
        assert text[:end] in captions and text[end:] in [tags[image], *tags_of(batch.spare)]
        found.append((label, text[:end] == captions[image], text[end:] == tags[image]))
    return found


@pytest.mark.parametrize("arch", ["oscar", "minivlm"])
def test_oscars_negatives_differ_in_their_tags_only(arch):
    assert set(spans(made_up.model(arch), made_up.batch(24))) == {(1, True, True), (0, True, False)}


def test_vinvl_has_three_classes_as_two_to_one_to_one_and_each_changes_its_own_span():
    found = spans(made_up.model("vinvl", swap_half=True), made_up.batch(600))
    shares = {kind: found.count(kind) / 600 for kind in set(found)}
    expected = {
        (INTACT, True, True): 0.5,
        (OTHER_TAGS, True, False): 0.25,
        (OTHER_CAPTION, False, True): 0.25,
    }
    assert shares == pytest.approx(expected, abs=0.06)


def test_oscars_tags_are_masked_as_words_are():
    words = made_up.model("oscar").corrupt(made_up.batch(200)).words
    is_tag = (words.stream.layout.marks["segment"] == 1) & (words.original != TOKENIZER.end_id).numpy()
    assert words.chosen[is_tag].mean() == pytest.approx(made_up.model("oscar").preset.word_share, abs=0.04)
    assert (words.stream.values[words.chosen & is_tag] == TOKENIZER.mask_id).float().mean() > 0.7


@torch.no_grad()
def test_oscar_sees_the_same_tags_in_a_task_as_in_pretraining():
    model, batch = made_up.model("oscar").eval(), replace(made_up.batch(), objectives=frozenset())
    corrupted, images = model.corrupt(batch), model.encode_images(batch.visual)
    tagged = model.encode_text(corrupted.words.stream.select(corrupted.pairs.texts))
    plain = model.encode_text(batch.text)
    torch.testing.assert_close(model.fuse(plain, images).pooled, model.fuse(tagged, images).pooled)
    other = model.encode_images(changed(batch.visual, "classes"))
    assert not torch.allclose(model.fuse(plain, other).pooled, model.fuse(plain, images).pooled, atol=1e-3)


def test_oscar_goes_without_tags_only_when_told_to():
    model, nameless = made_up.model("oscar"), DataShape({"features": 24, "boxes": 4})
    with pytest.raises(UsageError, match="tags=false"):
        type(model)(model.preset, TOKENIZER, nameless)
    untagged = made_up.model("oscar", tags=False)
    assert untagged.ranks_by and not model.ranks_by
    assert untagged(made_up.batch()).keys() == {"mlm", "matching"}


@pytest.mark.parametrize("arch", ["oscar", "vl-bert"])
def test_what_follows_a_causal_text_does_not_tell_its_length(arch):
    model, visual = made_up.model(arch), made_up.batch(1).visual
    texts = (TOKENIZER.encode([words], 20) for words in ("a dog", "a dog runs on grass"))
    short, long = (embedded(model, one.with_spans(np.full(len(one.values), CAUSAL)), visual) for one in texts)
    torch.testing.assert_close(short.values[:-1], long.values[: len(short.values) - 1])


def test_minivlm_has_under_a_third_of_oscars_parameters():
    def count(arch):
        system, data = SYSTEMS[arch].load(), DataShape({"features": 1024, "boxes": 4}, classes=CLASSES)
        tokenizer = SimpleNamespace(size=30522, encode=TOKENIZER.encode, end_id=TOKENIZER.end_id)
        with torch.device("meta"):
            model = system.SYSTEM(system.PRESETS["base"], tokenizer, data)
        return sum(parameter.numel() for parameter in model.parameters())

    assert count("minivlm") < count("oscar") / 3


def test_the_loss_with_many_positives_is_infonce_with_one():
    scores = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    one = many_positives(scores, torch.tensor([True, False, False, False])).mean
    torch.testing.assert_close(one, F.cross_entropy(scores, torch.zeros(5, dtype=torch.long)))
    two = many_positives(scores, torch.tensor([True, True, False, False])).mean
    torch.testing.assert_close(two, -scores.softmax(1)[:, :2].sum(1).log().mean())


def test_a_rewriting_changes_one_word_for_another_that_fits():
    captions = 20 * ["a red dog runs", "a blue dog runs"] + ["the cat"]
    batch = made_up.batch(captions=captions)
    tokens, is_changed = rewrite(batch, 1)
    assert 10 < is_changed.sum() < 40 and not is_changed[-1]
    old, new = sequences(batch.text), sequences(batch.text.with_values(torch.from_numpy(tokens)))
    assert new == [old[number ^ 1 if is_changed[number] else number] for number in range(41)]


def test_unimo_contrasts_all_of_an_images_captions_with_another_and_with_rewritings():
    captions = 3 * ["a red dog runs", "a blue dog runs"] + ["the cat", "the cat sits"]
    batch = made_up.batch(captions=captions, image_ids=[0, 1, 2, 3, 4, 5, 6, 6])
    texts, numbers, is_positive = made_up.model("unimo", rewrites=6).candidates(batch)
    assert numbers[7, is_positive].tolist() == [7, 6, -1, -1]
    negatives = numbers[0, ~is_positive]
    assert negatives[0] in (1, 3, 5, 6, 7)
    rewritten = sequences(texts.select(negatives[negatives >= 8]))
    assert rewritten and all(one == sequences(batch.text)[1] for one in rewritten)


def test_unimo_generates_the_quarter_that_it_cuts_out():
    batch = made_up.batch(captions=["a the red blue dog cat runs sits"])
    text, targets = made_up.model("unimo").cut_fragments(batch)
    rest, fragment = text.values[:8].tolist(), text.values[9:].tolist()
    assert text.layout.spans.tolist() == [0] * 8 + [CAUSAL] * 3
    assert targets.tolist() == [*fragment, TOKENIZER.end_id]
    assert batch.tokens.tolist() in [rest[:at] + fragment + rest[at:] for at in range(1, 8)]
