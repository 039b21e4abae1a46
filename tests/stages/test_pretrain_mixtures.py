"""Several inputs, stages and parameter groups."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.foreign import write_photos, write_samples
from tests.servers import picture
from tests.sources.published import write
from tests.stages.test_pretrain import QUICK, assert_same_run, metrics, photo_folder
from vltk.batches.mixture import read_mixture
from vltk.errors import UsageError
from vltk.stages.adopt import open_data
from vltk.stages.evaluate import evaluate
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.filter import filter_dataset
from vltk.stages.pretrain import pretrain
from vltk.store.artifact import Artifact
from vltk.train import loop
from vltk.train.stopping import Stopped

KARPATHY = {1: "train", 2: "train", 3: "restval", 4: "val", 5: "test", 6: "train"}
GENOME = {11: 1, 14: 4, 15: 5, 16: 6, 17: None, 18: None}  # each photo's id in COCO
GQA = {11: "train", 14: "train", 15: "train", 16: "val", 17: "train", 18: "train"}


def with_settings(**settings):
    return QUICK | {"settings": QUICK["settings"] | settings}


def report(scores):
    return json.loads((scores / "scores.json").read_text())


@pytest.fixture
def batches(monkeypatch):
    """Those of every run in the test."""
    seen, update = [], loop.Trainer.update
    monkeypatch.setattr(loop.Trainer, "update", lambda self, b, rate: seen.append(b) or update(self, b, rate))
    return seen


@pytest.fixture
def overlapping(tmp_path):
    """COCO, Visual Genome and GQA. No two copies of a photo have the same bytes, and GQA lacks COCO's ids."""
    size, name = {"width": 40, "height": 20}, "COCO_val2014_{:012d}.jpg".format
    coco = {name(photo): picture(photo, (40, 20)) for photo in KARPATHY}
    coco["dataset_coco.json"] = {
        "images": [
            {"filename": name(photo), "split": split, "sentences": [{"raw": f"coco {photo}"}]}
            for photo, split in KARPATHY.items()
        ]
    }
    genome = {f"VG_100K/{photo}.jpg": picture(photo, (40, 20)) for photo in GENOME}
    genome["image_data.json"] = [{"image_id": photo, "coco_id": own, **size} for photo, own in GENOME.items()]
    genome["question_answers.json"] = [
        {"id": photo, "qas": [{"qa_id": photo, "question": f"vg {photo}", "answer": "Yes."}]}
        for photo in GENOME
    ]
    gqa = {f"images/{photo}.jpg": picture(photo + 20, (40, 20)) for photo in GQA}
    for photo, split in GQA.items():
        question = {"imageId": str(photo), "question": f"gqa {photo}", "answer": "no"}
        gqa.setdefault(f"{split}_balanced_questions.json", {})[f"q{photo}"] = question
    folders = {"coco-karpathy": coco, "visual-genome": genome, "gqa": gqa}
    return [fetch(name, from_=write(tmp_path / name, files), workers=1) for name, files in folders.items()]


def test_a_mix_leaves_out_what_any_input_holds_out_by_original_id(overlapping, batches):
    genome_val = read_mixture([Artifact.open(overlapping[1])], "train", None)[0].validation.texts()
    assert genome_val == ["vg 15", "vg 17"], "fetch holds these out, by their content"
    model = pretrain(overlapping, arch="clip", steps=3, **with_settings(own_vocabulary=100))
    mixture = read_mixture(Artifact.open(model).inputs(), "train", None)
    assert [sorted(part.training.texts()) for part in mixture] == [
        ["coco 1", "coco 2", "coco 3"],
        ["vg 11", "vg 18"],
        ["gqa 11", "gqa 18"],
    ]
    assert {(len(batch.image_ids), len(set(batch.image_ids))) for batch in batches} == {(7, 4)}
    for dataset, split, seen in [(0, "val+test", 0), (2, "val", 0), (2, "train", 2)]:
        scores = evaluate(model, data=overlapping[dataset], split=split)
        assert report(scores)["protocol"]["images_seen_in_training"] == seen


@pytest.mark.parametrize("where", ["split == 'train'", "source_id != '4'"])
def test_a_held_out_image_that_a_filter_dropped_is_still_left_out(overlapping, where):
    inputs = [filter_dataset(overlapping[0], where=where, workers=1), *overlapping[1:]]
    mixture = read_mixture(list(map(Artifact.open, inputs)), "train", None)
    assert sorted(mixture[1].training.texts()) == ["vg 11", "vg 18"]


def test_a_collections_own_names_give_the_ids_in_folders_and_tars(overlapping, tmp_path):
    names = ["COCO_val2014_000000000004", "val2017/000000000005", "VG_100K/16", "000000000004", "mine/16"]
    files = {
        f"{'train' * (n < 5) or 'val'}/{name}.jpg": picture(n + 50) for n, name in enumerate([*names, "x"])
    }
    files |= {name.replace("jpg", "txt"): name for name in files}
    urls = ["http://images.cocodataset.org/train2017/000000000004.jpg", "http://a.test/4", "http://a.test/5"]
    samples = {
        str(n): {"jpg": picture(n + 60), "txt": url, "json": {"url": url}} for n, url in enumerate(urls)
    }
    write_samples(tmp_path / "tars/val.tar", {"9": {"jpg": picture(70), "txt": "held out"}})
    write_samples(tmp_path / "tars/train.tar", samples)
    inputs = [*overlapping, fetch(write(tmp_path / "mine", files), workers=1)]
    *_, folder, tars = read_mixture(
        [*map(Artifact.open, inputs), open_data(tmp_path / "tars")], "train", None
    )
    assert sorted(folder.training.texts()) == ["train/000000000004.jpg", "train/mine/16.jpg"]
    assert tars.training.texts() == urls[1:]


def test_tars_in_a_folder_called_test_are_refused_with_the_cause(tmp_path):
    tars = open_data(write_photos(tmp_path / "test/0.tar", range(4)).parent)
    with pytest.raises(UsageError, match=r"held out as test, by their names.*--train-split test"):
        pretrain(tars.path, arch="clip", size="tiny")
    assert len(read_mixture([tars], "test", None)[0].training) == 4


def test_training_on_one_inputs_val_does_not_take_in_anothers_dev(tmp_path):
    inputs = []
    for first, held in ((0, "val"), (10, "dev")):
        files = {f"{held if n < 2 else 'train'}/{n}.jpg": picture(first + n, (40, 20)) for n in range(4)}
        files |= {name.replace("jpg", "txt"): name for name in files}
        inputs.append(Artifact.open(fetch(write(tmp_path / held, files), workers=1)))
    first, second = read_mixture(inputs, "train+val", None)
    assert (len(first.training), len(second.training), len(second.validation)) == (4, 2, 2)


def test_weights_set_each_inputs_share_and_a_mix_resumes_to_the_same_bits(shapes, tmp_path, batches, vltk):
    other = fetch("shapes", seed=1, limit=20, workers=1)  # whose features are extracted as the first's were
    train = partial(pretrain, [shapes.features, other], arch="lxmert", mix=[1, 3], steps=8, **QUICK)
    with pytest.raises(Stopped):
        train(stop_after="3steps")
    model = train()
    assert [(batch.image_ids >= 120).sum() for batch in batches] == 8 * [12]
    assert_same_run(model, train(output=tmp_path / "whole"))
    assert report(evaluate(model))["protocol"]["images"] == 12
    command = ["pretrain", "--arch=lxmert", "--size=tiny", "--mix=1,3", "--steps=8", "--batch-size=16"]
    piped = vltk(*command, "--set=width=32", "--set=dropout=0.1", piped=f"{shapes.features}\n{other}\n")
    assert piped.stdout == f"{model}\n"


def test_texts_and_images_alone_teach_only_their_own_objectives(shapes, tmp_path, batches):
    (tmp_path / "corpus.txt").write_text("".join(f"A zebra ate {n} apples today.\n" for n in range(50)))
    corpus = fetch(tmp_path / "corpus.txt", workers=1)
    photos = fetch(
        write(tmp_path / "photos", {f"{n}.jpg": picture(n, (64, 64)) for n in range(20)}), workers=1
    )
    model = pretrain([corpus, shapes.features, photos], arch="lxmert", mix=[1, 1, 1], steps=6, **QUICK)
    table = metrics(model)
    assert [batch.modality for batch in batches] == 2 * ["texts", "pairs", "images"]
    for name, taught in {"mlm": (1, 1, 0), "matching": (0, 1, 0), "region_class": (0, 1, 1)}.items():
        assert [loss is not None for loss in table[name]] == 2 * list(map(bool, taught))
    assert "zebra" in (model / "tokenizer.json").read_text()
    assert report(evaluate(model))["protocol"]["images"] == 12
    with pytest.raises(UsageError, match="learns from texts alone"):
        pretrain([shapes.dataset, corpus], arch="clip", steps=1, **QUICK)
    with pytest.raises(UsageError, match="Text alone"):
        pretrain(corpus, arch="lxmert", steps=1, **QUICK)


def test_inputs_that_cannot_be_mixed_are_refused(shapes):
    other = extract(fetch("shapes", seed=1, limit=10, workers=1), image_size=96, regions=6)
    with pytest.raises(UsageError, match="differs in image_size"):
        pretrain([shapes.features, other], arch="lxmert", **QUICK)
    with pytest.raises(UsageError, match="a weight for each of the 1 datasets"):
        pretrain([shapes.dataset, shapes.features], arch="lxmert", mix=[1, 2], **QUICK)


def test_one_objective_a_step_and_an_objective_that_joins_late(shapes):
    settings = with_settings(one_objective=True, starts="matching:0.5", region_feature_weight=0)
    table = metrics(pretrain(shapes.features, arch="lxmert", steps=30, **settings))
    names = ("mlm", "matching", "region_class")
    drawn = [[name for name in names if table[name][step] is not None] for step in range(30)]
    assert {len(one) for one in drawn} == {1}
    assert [{name for (name,) in half} for half in (drawn[:15], drawn[15:])] == [{*names[::2]}, {*names}]


def test_a_second_stage_starts_from_the_first_and_parts_have_their_own_rates(shapes):
    first = pretrain(shapes.features, arch="lxmert", steps=2, **with_settings(muon=False, weight_decay=0))
    before = load_file(first / "model.safetensors")

    def changes(**settings):
        second = pretrain(shapes.features, init=first, steps=1, settings=settings | {"contrastive_weight": 1})
        after = load_file(second / "model.safetensors")
        assert after.keys() > before.keys()
        return {name: after[name] - before[name] for name in before}

    usual, paced = (
        changes(clip_norm=0),
        changes(clip_norm=0, rates="text_stack:0, fusion:0.5, fusion.layers.1:2"),
    )
    for name, change in usual.items():
        pace = {"text_stack.layers.": 0, "fusion.layers.0": 0.5, "fusion.layers.1": 2}
        factor = next((value for start, value in pace.items() if name.startswith(start)), 1)
        torch.testing.assert_close(paced[name], factor * change, atol=1e-6, rtol=0)
    assert 0 < max(change.abs().max() for change in usual.values()) < 4e-3
    for options, message in [
        ({"settings": {"rates": "text_stak:0"}}, "did you mean 'text_stack'"),
        ({"settings": {"width": 64}}, "change a size"),
        ({"settings": {"heads": 4}}, "keeps its heads"),
        ({"settings": {"root_features": False}}, "keeps its root_features"),
        ({"arch": "clip"}, "has --arch lxmert"),
    ]:
        with pytest.raises(UsageError, match=message):
            pretrain(shapes.features, init=first, steps=1, **options)


def test_a_second_stage_keeps_each_answers_row(shapes, tmp_path):
    photos, models = photo_folder(shapes, tmp_path / "photos", 9), [None]
    for answers in (["yes", "yes", "no"], ["two", "no", "no"]):
        rows = "".join(f"{n}.jpg,what is {n}?,{answers[n % 3]}\n" for n in range(9))
        (tmp_path / "qa.csv").write_text(f"image,question,answer\n{rows}")
        features = extract(fetch(photos, captions=tmp_path / "qa.csv", workers=1), image_size=64, regions=4)
        options = with_settings(rates="answer_head:0") if models[-1] else QUICK
        models.append(pretrain(features, arch="lxmert", init=models[-1], steps=1, **options))
    first, second = (load_file(model / "model.safetensors")["answer_head.1.weight"] for model in models[1:])
    assert torch.equal(first[1], second[0])
    assert not torch.equal(first[0], second[1])
