"""Each specialised system's own mechanism."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

import vltk
from tests import made_up
from tests.made_up import TOKENIZER
from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.streams import Layout
from vltk.batches.switching import Switcher, read_dictionary
from vltk.batches.task_loader import TaskBatch
from vltk.errors import UsageError, VltkError
from vltk.metrics.scoring import score
from vltk.nn.layers import initialise
from vltk.objectives import kaleido
from vltk.objectives.relations import AROUND, INSIDE, OVERLAPPING, UNRELATED, relations
from vltk.systems.specialised.vd_bert import END_OF_TURN, PREDICT
from vltk.tasks import find_task
from vltk.tasks.scene_text import MARKERS

BOXES = [[0.0, 0.0, 0.4, 0.4], [0.5, 0.0, 0.9, 0.4], [0.0, 0.5, 0.4, 0.9]]
DIALOGUES = [
    {
        "caption": f"a {thing}",
        "questions": ["red", "blue cat"],
        "answers": ["runs", "sits"],
        "options": [["runs", "water"], ["the grass", "sits", "dogs"]],
        "true_options": [0, 1],
    }
    for thing in ("dog", "cat", "red dog")
]
RELATED = [
    {"boxes": BOXES, "labels": labels, "subjects": [0, 2], "objects": [1, 0], "predicates": ["on", "under"]}
    for labels in (["red dog", "cat", "grass"], ["cat", "water", "dog"], ["dogs", "blue cat", "water"])
]
SIGNS = [
    {"question": "red", "answers": ["stop"], "words": ["GO", "Stop"], "boxes": BOXES[:2]},
    {"question": "blue", "answers": ["the way out"], "words": ["out", "in", "way"], "boxes": BOXES},
    {"question": "cat", "answers": ["yes"], "words": None, "boxes": None},
]
CASES = {
    "vd-bert": ("dialogue", DIALOGUES, []),
    "visdial-bert": ("dialogue", DIALOGUES, []),
    "rvl-bert": ("relationships", RELATED, ["on", "under"]),
    "tap": ("scene-text", SIGNS, [*MARKERS, "the", "yes"]),
}


def build(arch, **settings):
    """Its task, and a batch whose images each have a region at every one of BOXES."""
    name, rows, labels = CASES[arch]
    kind, count = find_task(name), len(rows)
    task = kind(made_up.model(arch), replace(kind.defaults, **settings), labels)
    initialise(task, 0.15)
    visual = made_up.images(count, np.random.default_rng(0), equal_sizes=True)
    visual = {name: visual[name].only(visual[name].layout.positions < 3) for name in made_up.DATA.widths}
    visual["boxes"] = visual["boxes"].with_values(torch.tensor(count * BOXES))
    places = np.arange(count)
    return task, TaskBatch(Draws(0, 0), rows, places, places, visual, Layout(np.ones(count)), name)


def train(task, batch, steps, only=None):
    optimiser = torch.optim.Adam([*task.parameters(), *task.system.parameters()], 4e-3)
    for step in range(steps):
        losses = task(replace(batch, draws=Draws(0, step)))
        sum(loss.mean for name, loss in losses.items() if only in (None, name)).backward()
        optimiser.step()
        optimiser.zero_grad()
    task.eval().system.eval()


def spelled(tokens):
    return " ".join(map(TOKENIZER.backend.id_to_token, tokens.tolist()))


@pytest.mark.parametrize(
    ("arch", "names"),
    [
        ("vd-bert", {"answer", "mlm", "words"}),
        ("visdial-bert", {"answer", "mlm", "region_distribution"}),
        ("rvl-bert", {"predicate", "related", "mask"}),
        ("tap", {"answer", "mlm", "matching", "relation"}),
    ],
)
@torch.no_grad()
def test_a_task_has_the_systems_own_losses_and_is_the_same_in_parts(arch, names):
    task, batch = build(arch)
    whole, parts = task(batch), list(map(task, batch.split(3)))
    assert whole.keys() == names
    for name, loss in whole.items():
        summed = parts[0][name] + parts[1][name] + parts[2][name]
        assert (float(summed.total), summed.count) == pytest.approx((float(loss.total), loss.count), rel=1e-4)
    task.eval().system.eval()
    secret = "predicates" if arch == "rvl-bert" else task.targets[0]
    blind = replace(batch, all_rows=[row | {secret: None} for row in batch.all_rows])
    for part, together in zip(blind.split(3), task.predict(batch), strict=True):
        [found], expected = (row["prediction"] for row in task.predict(part)), together["prediction"]
        assert found == (
            list(map(pytest.approx, expected, [1e-3] * 2, [1e-4] * 2)) if "dial" in batch.task else expected
        )


EXCHANGE = ("a dog", "red", "runs", "blue", "sits", "cat", "the grass")


def test_vd_bert_closes_each_round_and_marks_where_the_answer_begins():
    text = made_up.model("vd-bert").transcribe([EXCHANGE], 40)
    assert (
        spelled(text.values) == "[CLS] a dog [SEP] red runs [SEP] blue sits [SEP] cat [SEP] the grass [SEP]"
    )
    closings = text.layout.marks["segment"][text.values == TOKENIZER.end_id]
    assert closings.tolist() == [END_OF_TURN] * 3 + [PREDICT, 0]


def test_visdial_bert_gives_each_speaker_a_segment():
    text = made_up.model("visdial-bert").transcribe([EXCHANGE], 40)
    assert spelled(text.values[text.layout.marks["segment"] == 1]) == "red [SEP] blue [SEP] cat [SEP]"


@pytest.mark.parametrize(
    ("most", "kept"),
    [
        (16, "[CLS] a dog [SEP] blue [SEP] sits [SEP] cat [SEP] the grass [SEP]"),
        (7, "[CLS] a [SEP] cat [SEP] the [SEP]"),
        (4, "[CLS] [SEP] [SEP] [SEP]"),
    ],
)
def test_a_long_dialogue_loses_its_oldest_rounds_first(most, kept):
    text = made_up.model("visdial-bert").transcribe([EXCHANGE], most)
    assert spelled(text.values) == kept and text.layout.marks["is_cut"].all()


@torch.no_grad()
def test_vd_bert_matches_under_both_masks_and_only_the_open_one_shows_the_answer_early():
    model, visual = made_up.model("vd-bert"), made_up.batch(1).visual
    images, text = (
        model.encode_images(visual).select(np.zeros(2, int)),
        model.transcribe([("a", "cat", "red"), ("a", "cat", "blue")], 40),
    )
    for lot, is_causal in ((0.1, True), (0.9, False)):
        texts = model.encode_text(model.under_drawn_masks(text, np.full(2, lot)))
        fused = model.fuse(texts, images, text.layout.firsts + 3)
        assert torch.allclose(*fused.words, atol=1e-5) == is_causal
        assert not torch.allclose(*fused.pooled, atol=1e-3)


@torch.no_grad()
def test_vd_berts_likelihood_is_that_of_writing_the_answer_a_mask_at_a_time():
    model = made_up.model("vd-bert")
    images, text = model.encode_images(made_up.batch(1).visual), model.transcribe([EXCHANGE], 40)
    causal, expected = model.under_drawn_masks(text, np.zeros(1)), 0.0
    for at in range(len(text.values) - 3, len(text.values)):
        start = causal.only(text.layout.positions <= at)
        start.values[at] = TOKENIZER.mask_id
        state = model.fuse(model.encode_text(start), images, np.array([at])).words
        expected += model.word_head(state, model.text_embedder.words).log_softmax(1)[0, text.values[at]]
    assert float(model.likelihoods(text, images)) == pytest.approx(float(expected), abs=1e-4)


def test_vd_bert_ranks_by_what_it_has_learned_to_write_and_no_other_system_may():
    task, batch = build("vd-bert", generative=True, negatives=1)
    train(task, batch, 25, only="words")
    with torch.no_grad():
        assert [list(map(np.argmax, row["prediction"])) for row in task.predict(batch)] == 3 * [[0, 1]]
    with pytest.raises(UsageError, match="Only vd-bert"):
        build("visdial-bert", generative=True)[0].predict(batch)


def test_rvl_berts_terms_learn_to_see_their_own_objects():
    (task, batch), seen = build("rvl-bert"), []
    train(task, batch, 60, only="mask")
    task.reader.attention.register_forward_hook(
        lambda _, inputs, outputs: seen.append((inputs[3], outputs[0]))
    )
    with torch.no_grad():
        task.predict(batch)
    [(regions, pictures)] = seen
    assert torch.cdist(pictures, regions.values).argmin(1).tolist() == list(range(9))


def test_rvl_berts_predicate_depends_on_the_mask_attention_and_the_spatial_module():
    task, batch = build("rvl-bert")
    task(batch)["predicate"].total.backward()
    assert all(parameter.grad.any() for parameter in task.reader.parameters())


@torch.no_grad()
def test_rvl_bert_has_nothing_to_say_of_one_box():
    task, batch = build("rvl-bert")
    assert task.predict(replace(batch, all_rows=3 * [{"boxes": BOXES[:1]}])) == 3 * [{"prediction": []}]


def test_tap_writes_answers_from_its_vocabulary_and_by_copying():
    task, batch = build("tap")
    train(task, batch, 50, only="answer")
    respelled = [SIGNS[0] | {"words": ["GO", "Stopp"]}, *SIGNS[1:]]  # a word that it has never seen
    with torch.no_grad():
        found = [row["prediction"] for row in task.predict(replace(batch, all_rows=respelled))]
    assert found == ["stopp", "the way out", "yes"]


def test_taps_vocabulary_has_only_words_that_cannot_be_copied():
    kind = find_task("scene-text")
    assert kind.labels_of(Examples(pa.Table.from_pylist(SIGNS)), kind.defaults) == CASES["tap"][2]


def test_taps_text_aware_losses_can_be_a_stage_of_their_own_and_pollute_some_texts():
    task, batch = build("tap", answer_weight=0, text_aware_weight=1)
    with torch.no_grad():
        task.system.match_head.classifier.weight.zero_()
        task.system.match_head.classifier.bias.copy_(torch.tensor([0.0, 1.0]))
        steps = [task(replace(batch, draws=Draws(0, step))) for step in range(20)]
    assert steps[0].keys() == {"mlm", "matching", "relation"} and steps[0]["relation"].count == 5
    # A polluted text costs 1 more than an intact one. About a third of the 60 are.
    polluted = sum(float(one["matching"].total) for one in steps) - 60 * np.log1p(np.exp(-1))
    assert 10 <= polluted <= 30


def test_taps_answers_outweigh_its_text_aware_losses():
    task, batch = build("tap")
    losses = task(batch)

    def pull(loss):
        gradients = torch.autograd.grad(loss, [*task.system.stack.parameters()], retain_graph=True)
        return torch.nn.utils.get_total_norm(gradients)

    assert pull(losses.pop("answer").mean) > pull(sum(loss.mean for loss in losses.values()))


def test_boxes_lie_in_twelve_ways():
    middle, small = np.array([0.4, 0.4, 0.6, 0.6]), np.array([-0.05, -0.05, 0.05, 0.05])
    steps = [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)]
    boxes = [small + 0.5 + 0.3 * np.tile(step, 2) for step in steps]
    boxes += [small + 0.5, [0, 0, 1, 1], small + 0.6, small + 1.1]
    found = relations(np.array(boxes), np.tile(middle, (12, 1)))
    assert found.tolist() == [*range(8), INSIDE, AROUND, OVERLAPPING, UNRELATED]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"boxes": BOXES}, "needs a box"), ({"boxes": None}, "need boxes"), ({"words": None}, "No example has")],
)
def test_ocr_words_and_boxes_must_agree(changes, message):
    kind = find_task("scene-text")
    with pytest.raises(VltkError, match=message):
        kind.choose(pa.Table.from_pylist([SIGNS[0] | {"id": "a"} | changes]), kind.defaults, training=True)


def test_scene_text_is_scored_without_regard_to_case():
    references = pa.table({"id": ["a", "b"], "answers": [10 * ["STOP"], 8 * ["in"] + 2 * ["Out"]]})
    predictions = pa.table({"id": ["a", "b"], "prediction": ["stop", "out"]})
    assert score("scene-text", references, predictions).scores["accuracy"] == pytest.approx(80)


@torch.no_grad()
def test_m3ps_words_take_the_positions_after_the_regions():
    model, batch = made_up.model("m3p"), made_up.batch(1, equal_sizes=True)
    joined = model.embed(model.encode_text(batch.text), model.encode_images(batch.visual))
    placed = model.text_embedder(batch.text.with_marks(place=6 + batch.text.layout.positions))
    torch.testing.assert_close(joined.values[6:], placed.values)


def test_some_words_of_some_captions_are_switched():
    switcher = Switcher({"red": ["rosso", "rossa"], "café": ["bar"]}, caption_share=0.5, word_share=0.4)
    switched = switcher(2000 * ["A Red, reddish cafe\u0301!"], Draws(0, 0))
    counts = {
        word: sum(word in text for text in switched) for word in ("rosso,", "rossa,", " bar!", "reddish")
    }
    assert list(counts.values()) == pytest.approx([200, 200, 400, 2000], abs=70)
    assert switched != switcher(2000 * ["A Red, reddish cafe\u0301!"], Draws(0, 1))


@pytest.mark.parametrize(
    "text",
    [
        "red rosso\nred rossa\nstar stella marina\n",
        "\ufeffRed\trosso\trossa\r\n\r\nstar\tstella marina\t\r\n",
        '"red", "rosso"\n,\nred;rossa\nred,rosso,0.9\nstar,"stella marina"',
    ],
)
def test_a_dictionary_as_people_save_it(text, tmp_path):
    (tmp_path / "words").write_bytes(text.encode())
    assert read_dictionary(str(tmp_path / "words")) == {"red": ["rosso", "rossa"], "star": ["stella marina"]}


def test_pretraining_reads_a_dictionary_and_notices_when_it_changes(shapes, tmp_path):
    def pretrain(content, output="model", **settings):
        (words := tmp_path / "words").write_bytes(content)
        settings = {"dictionary": words, "width": 32, "layers": 1} | settings
        options = {"arch": "m3p", "size": "tiny", "steps": 2, "batch_size": 16, "device": "cpu"}
        return vltk.pretrain(shapes.features, **options, settings=settings, output=tmp_path / output)

    for content, message in (
        (b"rosso red", "none of the captions' words"),
        (b"red rosso\nblue\n", "Line 2"),
        ("red rosso".encode("utf-16"), "not UTF-8"),
    ):
        with pytest.raises(UsageError, match=message):
            pretrain(content, "refused")
    model, unswitched = pretrain(b"red rosso"), pretrain(b"red rosso", "other", switch_caption_share=0)
    assert "rosso" in json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    assert "rosso" not in (unswitched / "tokenizer.json").read_text()
    with pytest.raises(VltkError, match="dictionary_words"):
        pretrain(b"red rot")
    (tmp_path / "words").unlink()  # nothing later needs it
    tuned = vltk.finetune(model, task="multilingual-retrieval", steps=1, settings={"gallery": 2})
    assert load_file(tuned / "model.safetensors").keys() == load_file(model / "model.safetensors").keys()
    ranked = vltk.evaluate(tuned, gallery=4)
    stored, again = json.loads((ranked / "scores.json").read_text()), vltk.score(predictions=ranked)
    assert (again["task"], again["scores"]) == ("multilingual-retrieval", stored["scores"])


def test_multilingual_retrieval_from_elsewhere_is_scored_in_one_language(shapes, tmp_path):
    def scored(matrix, references, **options):
        np.save(predictions := tmp_path / "scores.npy", np.float32(matrix))
        found = vltk.score(
            "multilingual-retrieval", predictions=predictions, references=references, **options
        )
        return found["scores"]["t2i_r1"], found["scores"]["i2t_r1"]

    files = [tmp_path / "val.de", tmp_path / "val.fr"]
    for file, lines in zip(files, ("ein Hund\neine Katze\n", "un chien\nun chat\n"), strict=True):
        file.write_text(lines)
    assert scored([[3, 0], [2, 1]], files, subset="fr") == scored([[3, 0], [2, 1]], files[0]) == (50, 100)
    with pytest.raises(UsageError, match="into de, fr: choose one with --subset"):
        scored(np.eye(2), files)
    rows = vltk.Artifact.open(shapes.dataset).table("translations").to_pylist()
    images = [row["media"][0] for row in rows if row["split"] == "val"]
    assert scored(np.array(images)[:, None] == list(dict.fromkeys(images)), shapes.dataset) == (100, 100)


def test_kaleido_patches_are_the_squares_of_five_grids():
    model, visual = made_up.model("kaleido-bert"), made_up.batch(1).visual
    visual["patches"].values[:] = 0
    visual["patches"].values[2] = 255  # the top right ninth
    seen = model.look(visual)
    assert seen["boxes"].layout.lengths.tolist() == [55]
    corners = seen["boxes"].values
    shared = (corners[:, 2] - corners[:, 0].clamp(min=2 / 3)).relu() * (
        corners[:, 3].clamp(max=1 / 3) - corners[:, 1]
    ).relu()
    expected = shared / (corners[:, 2:] - corners[:, :2]).prod(1)
    torch.testing.assert_close(seen["patches"].values.mean((1, 2, 3)) / 255, expected, atol=0.1, rtol=0)


def test_a_kaleido_patch_must_give_its_network_more_than_one_cell():
    with pytest.raises(UsageError, match="patch_side must exceed"):
        made_up.model("kaleido-bert", patch_side=4)(made_up.batch(2))


def test_each_scale_is_spoiled_as_its_answer_says():
    model, batch = made_up.model("kaleido-bert"), made_up.batch(12)
    spoiled, spare = model.corrupt(batch).regions, model.look(batch.spare)["patches"].values
    answers = spoiled.stream.layout.marks["answer"].reshape(12, 55)
    assert len({*answers[:, 0]}) > 2 and len({*answers[:, 1]}) > 2
    each = zip(
        spoiled.stream.values.split(55),
        spoiled.original.split(55),
        answers,
        spoiled.chosen.reshape(12, 55),
        strict=True,
    )
    for seen, original, answer, chosen in each:
        assert torch.equal(seen[0], original[0].rot90(answer[0]))
        assert torch.equal(seen[1:5], original[1 + kaleido.ORDERS[answer[1]]])
        foreign, *others = np.flatnonzero((seen != original).flatten(1).any(1)[5:]) + 5
        assert foreign == 5 + answer[5] and (spare == seen[foreign]).flatten(1).all(1).any()
        assert others == [at for at in np.flatnonzero(chosen) if at >= 14]
        assert kaleido.SIDES[others].tolist() == [4, 4, 5, 5, 5]
        assert (seen[others[:2]].std(3) < 1e-3).all() and not seen[others[2:]].any()


@torch.no_grad()
def test_kaleidos_aligner_cannot_know_a_words_own_image_by_its_being_spoiled():
    model, batch = made_up.model("kaleido-bert"), made_up.batch()
    unspoiled = model(replace(batch, objectives=frozenset({"aligner"})))
    torch.testing.assert_close(model(batch)["aligner"].total, unspoiled["aligner"].total)


def test_a_patch_is_spoiled_with_a_word_that_is_shown_and_never_with_one_that_is_hidden():
    model, batch = made_up.model("kaleido-bert"), made_up.batch(64)
    affinities = np.zeros((64, 2, 55))
    affinities[:, 0, [30, 31]], affinities[:, 1, 31] = 8, 8
    is_hidden = np.tile([False, True], (64, 1))
    odds, patches = kaleido.guide(affinities, ~is_hidden, is_hidden), model.look(batch.visual)["patches"]
    chosen = kaleido.spoil(batch, patches, patches.values, [kaleido.BLANK], odds).chosen.reshape(64, 55)
    assert chosen[:, 30].all() and not chosen[:, 31].any()
    # And the system's own odds follow its words.
    visual, other = model.look(batch.visual), made_up.batch(64, seed=1)
    reworded = replace(batch, text=other.text, tokens=other.tokens)
    assert not np.array_equal(*(model.mask_regions(one, visual).chosen for one in (batch, reworded)))
