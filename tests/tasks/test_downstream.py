"""The tasks that choose among texts or boxes, and those that classify an image or a text."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import vltk
from vltk.batches.draws import Draws
from vltk.batches.examples import Examples
from vltk.batches.identity import image_ids
from vltk.batches.mixture import dataset_of
from vltk.batches.task_loader import TaskLoader
from vltk.errors import UsageError, VltkError
from vltk.metrics.boxes import iou
from vltk.sources.tables import TABLES
from vltk.stages.model_inputs import visual_source
from vltk.stages.task_data import chosen, table_of
from vltk.tasks import find_task, pair_readers
from vltk.tasks.candidates import choice_loss
from vltk.tasks.choices import spelled_out
from vltk.tasks.fluency import Fluency
from vltk.tasks.pointing import proposals
from vltk.tasks.regions import blend
from vltk.tasks.spans import Spans
from vltk.tasks.tuned import task_of

CPU = torch.device("cpu")
QUICK = {"workers": 1, "precision": "fp32", "device": "cpu"}
WITH_BOXES = ["referring", "grounding", "relationships"]
FOR_ALL = ["choices", "vcr", "dialogue", "foils", "glue", "classification"]
ABLE = {"lxmert": FOR_ALL + WITH_BOXES, "vilt": FOR_ALL + WITH_BOXES, "clip": FOR_ALL}
PAIRS = [(arch, name) for arch, names in ABLE.items() for name in names]


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    dataset = vltk.fetch("shapes", limit=250, output=folder / "dataset", workers=1)
    options = {"boxes": True, "backbone": "timm/resnet18.a1_in1k", "image_size": 128}
    return vltk.Artifact.open(vltk.extract(dataset, **options, output=folder / "regions", workers=1))


@pytest.fixture(scope="module")
def tuned(regions):
    """A system's folder, model and input, after a step of each task that it can do."""
    made = {}

    def get(arch):
        if arch not in made:
            data = regions if arch == "lxmert" else dataset_of(regions)
            settings = {"width": 32, "rounds": 1} | ({"text_width": 32} if arch == "clip" else {})
            options = {"arch": arch, "size": "tiny", "steps": len(ABLE[arch]), "batch_size": 4, **QUICK}
            path = vltk.finetune(task=ABLE[arch], data=data.path, settings=settings, **options)
            made[arch] = path, vltk.load_model(path), data
        return made[arch]

    return get


def batch_of(task, data, count=5, **columns):
    """Held-out examples, with any columns replaced."""
    dataset = dataset_of(data)
    rows = Examples.read_table(dataset, data, table_of(task.name, data), image_ids([dataset])[0])
    table = chosen(task.name, rows.in_splits("val").spread(count), task.settings, training=False).table
    for name, values in columns.items():
        table = table.drop_columns([name]).append_column(name, pa.array(values))
    source = None if task.images == 0 else visual_source([data], task.system, 1)
    return TaskLoader(Examples(table), source, CPU, task.name).batch(np.arange(len(table)), Draws(0, 0))


def leaves(value):
    if isinstance(value, dict | list):
        return [
            leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)
        ]
    return [value]


def report(model, **options):
    return json.loads((vltk.evaluate(model, **options, **QUICK) / "scores.json").read_text())


@pytest.mark.parametrize(("arch", "name"), PAIRS)
@torch.no_grad()
def test_neither_the_batch_nor_the_answers_change_a_prediction(tuned, arch, name):
    _, model, data = tuned(arch)
    batch = batch_of(task := task_of(model, name), data)
    whole, parts = task(batch), [task(part) for part in batch.split(2)]
    for key, loss in whole.items():
        summed = parts[0][key] + parts[1][key]
        assert (float(summed.total), summed.count) == pytest.approx((float(loss.total), loss.count), rel=1e-3)
        assert loss.total > 0

    secret = ["predicates"] if name == "relationships" else task.targets  # its pairs are given
    blind = replace(batch, all_rows=[row | dict.fromkeys(secret) for row in batch.all_rows])
    alone = [row for part in blind.split(len(batch)) for row in task.predict(part)]
    assert leaves(alone) == pytest.approx(leaves(task.predict(batch)), abs=1e-3)


def test_a_dual_encoder_is_refused_boxes(tuned):
    for name in WITH_BOXES:
        with pytest.raises(UsageError, match=f"cannot do {name}, since it sums up an image in one vector"):
            vltk.finetune(tuned("clip")[0], task=name, steps=1, **QUICK)


def test_a_model_that_moves_its_pictures_is_refused_boxes(tuned):
    with pytest.raises(UsageError, match="would move the picture under the boxes"):
        vltk.finetune(tuned("vilt")[0], task="referring", steps=1, settings={"flip_share": 0.5}, **QUICK)


def test_pointing_is_learned_from_the_picture(regions):
    options = {"arch": "uniter", "size": "tiny", "steps": 120, "settings": {"width": 64}, **QUICK}
    model = vltk.finetune(task="grounding", data=regions.path, **options)
    assert report(model)["scores"]["r1"] > 75
    assert report(model, shuffle_images=True)["scores"]["r1"] < 40


def test_a_span_has_its_own_tokens_in_either_segment_and_none_once_it_is_cut(tuned):
    task = task_of(tuned("lxmert")[1], "choices", {"max_tokens": 12})
    texts = [("é [SEP] red  star", "a blue circle"), ("a red star", "a " * 30 + "cross")]
    tokens, words = task.tokens(texts), task.system.tokenizer.backend.id_to_token
    task_of(task.system, "choices", {"max_tokens": 80})
    long = Spans.of(texts, uncut := task.tokens(texts), task.system.tokenizer)
    assert [words(token) for token in uncut.values[long.rows(0, 8, 17)].tolist()] == ["red", "star"]
    assert [words(token) for token in uncut.values[long.rows(0, 2, 6, segment=1)].tolist()] == ["blue"]
    assert len(long.rows(1, 60, 65, segment=1)) == 1
    assert len(Spans.of(texts, tokens, task.system.tokenizer).rows(1, 60, 65, segment=1)) == 0


def test_a_mention_becomes_its_label_and_points_at_its_region(tuned, monkeypatch):
    row = {"boxes": [[0, 0, 1, 1]] * 3, "labels": ["person", "dog", "person"]}
    assert spelled_out("[2] pats [1] in [1999]", row) == (
        "person 2 pats dog in [1999]",
        [(0, 8, 2), (14, 17, 1)],
    )

    _, model, data = tuned("lxmert")
    batch, seen, encode = batch_of(task := task_of(model, "vcr"), data), [], model.encode_text
    monkeypatch.setattr(model, "encode_text", lambda text: seen.append(text) or encode(text))
    task(batch)
    for at, row in enumerate(batch.rows):
        text, box = seen[0].select(np.array([4 * at])), int(row["question"].split("[")[1][0])
        marks = text.layout.marks["mentions"]
        assert marks[marks >= 0].tolist() == [box, box]  # in the question and in the answer
        assert set(text.values[marks >= 0].tolist()) == {
            model.tokenizer.backend.token_to_id(row["labels"][box])
        }


def test_a_round_reads_the_past_and_never_its_own_answer_or_the_future(tuned):
    row = {"caption": "cap", "questions": ["q1", "q2", "q3", "q4"], "answers": ["a1", "a2", "a3", "a4"]}
    task = task_of(tuned("lxmert")[1], "dialogue")
    assert task.text_of(row, 2, "maybe") == ("q3 maybe", "cap q2 a2 q1 a1")
    assert task_of(task.system, "dialogue", {"history": 1}).text_of(row, 2, "so") == ("q3 so", "cap q2 a2")
    task_of(task.system, "dialogue", {"history": 9})


@torch.no_grad()
def test_dense_training_is_cross_entropy_to_the_relevance(tuned, monkeypatch):
    _, model, data = tuned("lxmert")
    task = task_of(model, "dialogue")
    monkeypatch.setattr(task, "settings", replace(task.settings, dense=True))
    batch, expected = batch_of(task, data), 0
    for row, found in zip(batch.rows, task.predict(batch), strict=True):
        scores, gains = (
            torch.tensor(found["prediction"][row["relevance_round"] - 1]),
            torch.tensor(row["relevance"]),
        )
        expected -= scores.log_softmax(0) @ gains / gains.sum()
    assert task(batch)["answer"].total.item() == pytest.approx(expected.item(), rel=1e-4)


def test_each_question_has_its_own_softmax_and_one_without_a_target_is_left_out():
    scores = torch.randn(9, generator=torch.Generator().manual_seed(0))
    loss = choice_loss(scores, [np.array([0, 1]), np.zeros(3), np.array([0, 0, 0, 2])])
    expected = F.cross_entropy(scores[:2], torch.tensor(1)) + F.cross_entropy(scores[5:], torch.tensor(3))
    assert (float(loss.total), loss.count) == pytest.approx((float(expected), 2))


def test_a_grid_proposes_every_rectangle_with_the_sum_of_its_cells():
    cells = np.array(
        [[x / 3, y / 2, (x + 1) / 3, (y + 1) / 2] for y in range(2) for x in range(3)], np.float16
    )
    cells, scores = cells.astype(np.float32), torch.tensor([-1.0, 2, 3, -4, 1, -0.5])
    boxes, sums = proposals(cells, scores)
    assert len({tuple(box) for box in boxes}) == 6 * 3
    assert sums.tolist() == pytest.approx((iou(boxes, cells) > 0.01) @ scores.numpy())
    assert boxes[sums.argmax()] == pytest.approx([1 / 3, 0, 1, 1], abs=1e-3)
    assert len(proposals(cells[:2], scores[:2])[0]) == 2  # which leave some of the picture bare
    assert blend([[1 / 3, 0, 1, 0.5], [2, 2, 3, 3]], cells, scores).tolist() == pytest.approx(
        [2.5, 0], abs=0.01
    )


@torch.no_grad()
def test_relationships_are_offered_for_the_known_pairs_or_for_all(tuned):
    _, model, data = tuned("lxmert")
    known = {"subjects": [[1]] * 5, "objects": [[0]] * 5}
    for all_pairs in (True, False):
        task = task_of(model, "relationships", {"all_pairs": all_pairs})
        for row, found in zip(
            (batch := batch_of(task, data, **known)).rows, task.predict(batch), strict=True
        ):
            pairs, boxes = {(one["subject"], one["object"]) for one in found["prediction"]}, len(row["boxes"])
            assert len(pairs) == boxes * (boxes - 1) if all_pairs else pairs == {(1, 0)}


def test_relationships_are_predicted_with_the_labels_of_their_boxes(tuned, tmp_path, monkeypatch):
    (path, _, _), read, labels = tuned("lxmert"), [], pair_readers._labels
    monkeypatch.setattr(pair_readers, "_labels", lambda batch: read.append(labels(batch)) or read[-1])
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    ask = partial(vltk.predict, path, tmp_path / "a.png", boxes=[[0, 0, 9, 9], [9, 9, 60, 60]], **QUICK)
    assert len(ask(task="relationships", choices=["man", "horse"])[0]["prediction"]) == 2
    assert read[-1] == [["man", "horse"]]
    with pytest.raises(UsageError, match="one for each --box"):
        ask(task="relationships", choices=["man"])
    (tmp_path / "a.csv").write_text(
        'image,boxes,subjects,predicates,objects\na.png,"0,0,.5,.5|.5,.5,1,1",0,on,1\n'
    )
    protocol = report(tuned("vilt")[0], task="relationships", data=tmp_path / "a.csv")["protocol"]
    assert protocol["without_labels"] == 1 and "labels" not in protocol


@pytest.mark.parametrize(
    ("name", "row", "fault"),
    [
        ("relationships", {"boxes": [[0, 0, 1, 1]], "subjects": [0]}, "needs its object"),
        ("relationships", {"boxes": [[0, 0, 1, 1]], "predicates": ["on"]}, "needs its subject"),
        ("relationships", {"boxes": [[0, 0, 1, 1]], "subjects": [None]}, "must be a position"),
        (
            "dialogue",
            {"questions": ["a", "b"], "options": [None, ["c"]], "true_options": [0, 0]},
            "positions",
        ),
    ],
)
def test_an_example_with_a_gap_is_named(name, row, fault):
    rows = pa.Table.from_pylist(
        [{"id": "x", **row}], pa.schema([("id", pa.string()), *TABLES[find_task(name).table]])
    )
    with pytest.raises(VltkError, match=f"In the example 'x', .*{fault}"):
        find_task(name).choose(rows, find_task(name).defaults, True)


@pytest.mark.parametrize(
    ("name", "row", "fault"),
    [
        ("choices", {"choices": ["a", "b"], "answer": 2}, "answer must be a position in choices"),
        ("referring", {"boxes": [[0, 0, 1, 1]], "target": -1}, "target must be a position in boxes"),
        ("grounding", {"sentence": "a dog", "start": 2, "end": 9}, "positions of characters"),
        ("glue", {"subset": "stsb", "label": "high"}, "must be a number"),
        ("foils", {"media": ["a", "b", "c"]}, "one image or two"),
    ],
)
def test_an_example_that_contradicts_itself_is_named(name, row, fault):
    with pytest.raises(VltkError, match=f"In the example 'x', .*{fault}"):
        find_task(name).choose(pa.Table.from_pylist([{"id": "x", **row}]), find_task(name).defaults, True)


@pytest.fixture(scope="module")
def clip(regions):
    settings = {"width": 32, "text_width": 32}
    return vltk.pretrain(
        dataset_of(regions).path, arch="clip", size="tiny", steps=2, settings=settings, **QUICK
    )


@torch.no_grad()
def test_zero_shot_classes_are_the_normalised_means_of_their_prompts(clip, regions):
    model, names = vltk.load_model(clip), ["red_star", "circle", "blue_cross"]
    task = task_of(
        model, "classification", {"prompts": "a {}|there is a {} at the top", "classes": "|".join(names)}
    )
    batch, means = batch_of(task, dataset_of(regions)), []
    for name in (name.replace("_", " ") for name in names):
        text = model.tokenizer.encode([f"a {name}", f"there is a {name} at the top"], 20)
        means.append(F.normalize(model.text_vectors(model.encode_text(text))).mean(0))
    cosines = model.image_vectors(model.encode_images(batch.visual)) @ F.normalize(torch.stack(means)).T
    expected = [[names[at] for at in order] for order in cosines.argsort(descending=True).tolist()]
    assert [row["prediction"] for row in task.predict(batch)] == expected


@torch.no_grad()
def test_zero_shot_choices_survive_a_long_question_and_a_tie_ignores_their_order(clip, regions):
    model, data = vltk.load_model(clip), dataset_of(regions)
    task = task_of(model, "choices", {"max_tokens": 12})

    def predicted(question, choices):
        batch = batch_of(task, data, 1, question=[question], choices=[choices], answer=[0])
        return batch, task.predict(batch)[0]

    batch, found = predicted("a red", ["star", "circle"])
    texts = model.encode_text(model.tokenizer.encode(["a red star", "a red circle"], 12))
    expected = model.similarity(texts, model.encode_images(batch.visual))[:, 0].softmax(0)
    assert found["probabilities"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(set(predicted("a red " * 20, ["star", "circle"])[1]["probabilities"])) == 2
    alike = ["star", "STAR"]
    assert predicted("a", alike)[1]["choice"] == predicted("a", alike[::-1])[1]["choice"]


def test_a_linear_probe_learns_a_folder_of_class_folders_and_leaves_the_model_as_it_was(clip, tmp_path):
    for split, count in (("train", 8), ("val", 3)):
        for name, colour in (("red_things", (200, 0)), ("green_things", (0, 200))):
            (folder := tmp_path / "set/images" / split / name / "more").mkdir(parents=True)
            for at in range(count):
                Image.new("RGB", (40, 30), (*colour, 9 * at + count)).save(folder / f"{at}.png")
    dataset = vltk.fetch(tmp_path / "set", task="classification", workers=1)
    probe = vltk.finetune(clip, task="classification", data=dataset, steps=20, **QUICK)
    found = report(probe)
    assert (found["scores"]["accuracy"], found["protocol"]["examples"]) == (100, 6)
    before, after = vltk.load_model(clip).state_dict(), vltk.load_model(probe)
    assert task_of(after).labels == ["green_things", "red_things"]
    assert all(
        torch.equal(old, after.state_dict()[name][: len(old)]) for name, old in before.items() if old.ndim
    )
    with pytest.raises(UsageError, match="no folder for each class"):
        vltk.fetch(tmp_path / "set/images/val/red_things", task="classification")


def test_a_similarity_is_a_regression(clip, tmp_path):
    (tmp_path / "STS-B").mkdir()
    kinds = ["circle", "star", "cross", "square"]
    lines = [f"{at}\ta {kind}\ta shape\t{at}.5" for at, kind in enumerate(kinds)]
    for split in ("train", "dev"):
        (tmp_path / f"STS-B/{split}.tsv").write_text(
            "\n".join(["index\tsentence1\tsentence2\tscore", *lines])
        )
    data = vltk.fetch("glue", from_=tmp_path / "STS-B", workers=1)
    assert report(vltk.finetune(clip, task="glue", data=data, steps=60, **QUICK))["scores"]["pearson"] > 80


def test_winoground_s_two_images_are_scored_as_the_model_ranks_them(clip, regions, tmp_path):
    texts, colours = ["a red star", "a blue circle"], ["red", "blue"]
    for at, colour in enumerate(colours):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"ex_0_img_{at}.png")
    item = {
        f"{key}_{at}": value
        for at in (0, 1)
        for key, value in (("image", f"ex_0_img_{at}"), ("caption", texts[at]))
    }
    (tmp_path / "examples.jsonl").write_text(json.dumps({"id": 0, **item}))
    dataset = vltk.fetch("winoground", from_=tmp_path, output=tmp_path / ".out", workers=1)
    scores = vltk.evaluate(clip, task="foils", data=dataset, **QUICK)
    [prediction] = pq.read_table(scores / "predictions.parquet")["prediction"].to_pylist()

    model = vltk.load_model(clip)
    images = model.encode_images(visual_source([vltk.Artifact.open(dataset)], model, 1).load(np.arange(2)))
    expected = model.similarity(model.encode_text(model.tokenizer.encode(texts, 20)), images).T.flatten()
    assert prediction[:4] == pytest.approx(expected.tolist(), abs=1e-4)
    assert "group" in json.loads((scores / "scores.json").read_text())["scores"]
    assert "text_only_accuracy" in report(clip, task="foils")["scores"]


def test_a_language_model_s_baseline_is_its_own_loss(tuned, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = tuned("clip")[1].tokenizer
    oracle = GPT2LMHeadModel(GPT2Config(vocab_size=tokenizer.size, n_embd=8, n_layer=1, n_head=1)).eval()
    oracle.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_json())
    texts = ["a red star", "there is a blue circle at the top"]
    inputs = [tokenizer.encode([text], 99).values[None, :-1] for text in texts]
    expected = [-oracle(tokens, labels=tokens).loss.item() for tokens in inputs]
    assert Fluency(str(tmp_path), CPU)(texts).tolist() == pytest.approx(expected, abs=1e-4)
