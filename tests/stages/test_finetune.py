import json
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.stages.test_pretrain import assert_same_run, metrics
from vltk import Artifact, evaluate, extract, fetch, finetune, load_model, pretrain, verify
from vltk.errors import UsageError
from vltk.train import loop
from vltk.train.stopping import Stopped

QUICK = {"batch_size": 16, "workers": 1, "precision": "fp32"}
NARROW = {"width": 32, "dropout": 0, "feature_dropout": 0}


@pytest.fixture(scope="module")
def pretrained(shapes):
    return pretrain(shapes.features, arch="lxmert", size="tiny", steps=2, settings=NARROW, **QUICK)


def report(scores):
    return json.loads((scores / "scores.json").read_text())


def weights(model, name="model"):
    return load_file(model / f"{name}.safetensors")


def moved(before, after):
    """The names of the weights that both have, and that differ."""
    return {name for name, old in before.items() if not torch.equal(old, after[name][: len(old)])}


def test_a_pipe_fine_tunes_on_the_models_own_data_and_scores_as_validation_did(pretrained, vltk):
    tuned = vltk("finetune", "--task=vqa", "--steps=40", "--workers=1", piped=f"{pretrained}\n")
    found = json.loads(vltk("eval", "--json", "--workers=1", piped=tuned.stdout).stdout)
    model = Artifact.open(tuned.stdout.strip())
    accuracy, protocol = found["scores"]["accuracy"], found["protocol"]
    assert accuracy == pytest.approx(metrics(model.path)["val_vqa"][-1], abs=0.01)
    assert accuracy > model.manifest.details["step_zero"]["vqa"] and "step 0, held out: vqa" in tuned.stderr
    assert protocol["intervals"]["accuracy"][0] < accuracy < protocol["intervals"]["accuracy"][1]
    assert (found["task"], protocol["split"], protocol["images_seen_in_training"]) == ("vqa", "val", 0)
    assert verify(model.path) == []


@pytest.mark.parametrize("settings", [{"dropout": 0.1, "stop_and_go": True}, {"lora": 2}], ids=str)
def test_several_tasks_take_turns_and_resume_to_the_same_bits(pretrained, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "LEAST_STEPS_PER_VALIDATION", 1)
    train = partial(finetune, pretrained, task="entailment+nlvr2", steps=10, settings=settings, **QUICK)
    with pytest.raises(Stopped):
        train(stop_after="7steps")
    assert_same_run(model := train(), train(output=tmp_path / "whole"))
    assert [loss is None for loss in metrics(model)["nlvr2/label"][:2]] == [True, False]
    assert "consistency" in report(evaluate(model, task="nlvr2"))["scores"]


@pytest.mark.parametrize("fsdp", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ranks_and_passes_change_nothing(pretrained, fsdp, tmp_path):
    train = partial(finetune, pretrained, task="nlvr2+vqa", steps=4, **QUICK | {"batch_size": 7})
    with pytest.raises(Stopped):
        train(stop_after="2steps", devices=2, fsdp=fsdp)
    divided, plain = metrics(train(micro_batch_size=2)), metrics(train(output=tmp_path / "plain"))
    for name in ("loss", "gradient_norm"):
        assert divided[name] == pytest.approx(plain[name], rel=1e-3)


def test_frozen_parts_stay_and_lora_leaves_an_ordinary_model_changed_by_low_ranks(pretrained):
    before, train = weights(pretrained), partial(finetune, pretrained, task="gqa", steps=3, **QUICK)
    assert not moved(before, weights(train(settings={"freeze": "all"})))
    parts = {name.partition(".")[0] for name in moved(before, weights(train(settings={"freeze": "towers"})))}
    assert "fusion" in parts and not {"text_embedder", "text_stack"} & parts

    model = train(settings={"lora": 2})
    after = weights(model)
    ranks = [torch.linalg.matrix_rank(after[name] - before[name], atol=1e-6) for name in moved(before, after)]
    assert len(ranks) > 10 and max(ranks) == 2
    scored = report(evaluate(model, precision="fp32"))["scores"]["accuracy"]
    assert scored == pytest.approx(metrics(model)["val_gqa"][-1], abs=0.01)


def questions(shapes, folder, answers):
    """A dataset of 20 photos, each asked one question."""
    folder.mkdir()
    members = [member for shard in Artifact.open(shapes.dataset).shards for member in shard.members("jpg")]
    rows = ["image,question,answer"]
    for number, (_, jpeg) in enumerate(members[:20]):
        (folder / f"{number}.jpg").write_bytes(jpeg)
        rows.append(f"{number}.jpg,What of number {number % len(answers)}?,{answers[number % len(answers)]}")
    (folder / "rows.csv").write_text("\n".join(rows))
    return folder / "rows.csv"


def test_twenty_rows_of_a_csv_are_learned_and_scored_whole(shapes, tmp_path):
    rows = questions(shapes, tmp_path / "mine", ["yes", "No", "a dog"])
    model = finetune(
        task="vqa", data=rows, arch="vilt", size="tiny", steps=40, settings={"width": 32}, **QUICK
    )
    found = report(scores := evaluate(model, data=rows))
    assert found["scores"]["accuracy"] == 100
    assert found["protocol"]["examples"] == 20
    assert found["protocol"]["images_seen_in_training"] == Artifact.open(model).manifest.counts["examples"]
    assert pq.read_table(scores / "predictions.parquet")["id"].to_pylist() == list(map(str, range(1, 21)))

    (unlabelled := rows.with_name("new.csv")).write_text(
        "question_id,image,question\nq7,0.jpg,What of number 2?"
    )
    scores = evaluate(model, data=unlabelled, split="test")
    assert (report(scores)["scores"], report(scores)["protocol"]["split"]) == ({}, "test")
    (row,) = pq.read_table(scores / "predictions.parquet").to_pylist()
    assert (row["id"], row["prediction"]) == ("q7", "dog")


def test_answer_rows_follow_their_strings_from_pretraining_and_from_an_earlier_head(shapes, tmp_path):
    def features(name, answers):
        rows = questions(shapes, tmp_path / name, answers)
        return extract(fetch(rows, task="vqa", workers=1), features="patch", image_size=32, workers=1)

    first, second = features("a", ["yes", "yes", "cat", "2"]), features("b", ["two", "two", "fox", "yes"])
    still = {"task": "vqa", "steps": 1, "settings": {"learning_rate": 0}, **QUICK}
    start = pretrain(first, arch="lxmert", size="tiny", steps=2, settings=NARROW, **QUICK)
    tuned = finetune(start, data=second, **still)
    system, head = load_model(start), load_model(tuned).task("vqa")
    for answer in ("2", "yes"):
        theirs = system.answer_head[1].weight[system.data.answers.index(answer)]
        assert torch.equal(head.head.output.weight[head.labels.index(answer)], theirs)

    tuned = finetune(start, data=second, task="vqa", steps=2, **QUICK)
    before, after = (load_model(one).task("vqa") for one in (tuned, finetune(tuned, data=first, **still)))
    assert before.labels != after.labels
    assert torch.equal(*(one.head.output.weight[one.labels.index("yes")] for one in (before, after)))


def test_a_run_that_ends_worse_says_so_and_keeps_its_start_as_the_best(pretrained, capsys):
    good = finetune(pretrained, task="vqa", steps=40, **QUICK)
    spoiled = finetune(good, task="vqa", steps=1, settings={"learning_rate": 30, "muon": False}, **QUICK)
    assert "worse than the" in capsys.readouterr().err
    assert not moved(weights(good), weights(spoiled, "best"))


def test_eval_counts_the_images_of_every_stage(pretrained):
    model = finetune(pretrained, task="gqa", steps=1, train_split="val", **QUICK)
    for split in ("train", "val"):  # the first was seen in pretraining, and the second in fine-tuning
        protocol = report(evaluate(model, split=split, limit=5))["protocol"]
        assert protocol["images_seen_in_training"] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "vga"}, "did you mean 'vqa'"),
        ({"settings": {"most_answer": 5}}, "did you mean 'most_answers'"),
        ({"settings": {"lora": -1}}, "at least 0"),
        ({"settings": {"freeze": "legs"}}, "Unknown part to freeze"),
        ({"model": None}, "Name a model"),
        (
            {"model": None, "arch": "clip", "size": "tiny"},
            "cannot do vqa, since its text and its image never",
        ),
    ],
)
def test_refusals(pretrained, shapes, options, message):
    with pytest.raises(UsageError, match=message):
        finetune(**{"model": pretrained, "task": "vqa", "data": shapes.features, "steps": 1} | options)


def test_eval_refuses_what_the_model_has_not_learned(pretrained):
    with pytest.raises(UsageError, match="no head for vqa"):
        evaluate(pretrained, task="vqa")
    with pytest.raises(UsageError, match="most_answers is settled"):
        evaluate(finetune(pretrained, task="vqa", steps=1, **QUICK), settings={"most_answers": 5})


def test_a_later_stage_of_pretraining_leaves_out_what_an_earlier_one_held_out(shapes, tmp_path):
    narrow = {"size": "tiny", "steps": 1, "settings": {"width": 32}, **QUICK}
    first = pretrain(shapes.dataset, arch="vilt", **narrow)
    (folder := tmp_path / "again").mkdir()
    for shard in Artifact.open(shapes.dataset).shards:
        for row, jpeg in shard.members("jpg"):
            (folder / f"{row['key']}.jpg").write_bytes(jpeg)
            (folder / f"{row['key']}.txt").write_text("a copy")
    copies = fetch(folder, split="all", workers=1)
    second = pretrain(copies, init=first, train_split="all", **narrow)
    kept = Artifact.open(shapes.dataset).manifest.counts["splits"]["train"]
    assert Artifact.open(second).manifest.counts["examples"] == kept
    assert report(evaluate(second, data=shapes.dataset))["protocol"]["images_seen_in_training"] == 0


def test_eval_on_the_wrong_media_names_its_own_option(pretrained):
    with pytest.raises(UsageError, match="holds videos: give --data a dataset of images"):
        evaluate(pretrained, data=fetch("shapes-video", limit=2, workers=1))
