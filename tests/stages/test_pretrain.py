import json
import shutil
import signal
import subprocess
import time
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests import made_up
from tests.conftest import VLTK
from vltk.errors import UsageError, VltkError
from vltk.stages.extract import extract
from vltk.stages.fetch import fetch
from vltk.stages.pretrain import pretrain
from vltk.stages.verify import verify
from vltk.store.artifact import Artifact
from vltk.store.names import MODEL_FILES
from vltk.train import loop
from vltk.train.saved import load_tensors

QUICK = {"size": "tiny", "batch_size": 16, "settings": {"width": 32, "dropout": 0.1}}


def metrics(model):
    return pq.read_table(model / "metrics.parquet").drop_columns("seconds").to_pydict()


def assert_same_run(first, second):
    assert metrics(first) == metrics(second)
    for name in ("model.safetensors", "best.safetensors"):
        torch.testing.assert_close(load_file(first / name), load_file(second / name), atol=0, rtol=0)


def interrupt_the_third_step(monkeypatch):
    """Returns the list to which each step is added as it is taken."""
    steps, update = [], loop.Trainer.update

    def watched(trainer, batch, rate):
        steps.append(batch.draws.step)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return update(trainer, batch, rate)

    monkeypatch.setattr(loop.Trainer, "update", watched)
    return steps


def photo_folder(shapes, folder, count):
    folder.mkdir()
    members = [member for shard in Artifact.open(shapes.dataset).shards for member in shard.members("jpg")]
    for number, (_, jpeg) in enumerate(members[:count]):
        (folder / f"{number}.jpg").write_bytes(jpeg)
    return folder


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("arch", ["lxmert", "vilt", "clip"])  # test_command_line has them all
def test_an_interrupted_run_resumes_to_the_same_bits(arch, precision, shapes, tmp_path, monkeypatch):
    data, narrow = shapes.features, made_up.small_settings(arch) | {"dropout": 0.1}
    options = QUICK | {"arch": arch, "steps": 6, "precision": precision, "settings": narrow}
    whole = pretrain(data, output=tmp_path / "whole", **options)
    steps = interrupt_the_third_step(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        pretrain(data, **options)
    assert_same_run(pretrain(data, **options), whole)
    assert steps == list(range(6))


def test_a_killed_run_finishes_with_no_step_lost_or_doubled(shapes, tmp_path, vltk):
    killed, checkpoint = tmp_path / "killed", tmp_path / "killed" / "checkpoint.safetensors"
    arguments = ["pretrain", shapes.features, "--arch=lxmert", "--size=tiny", "--steps=60", "--batch-size=16"]
    arguments += ["--set=width=32"]
    often = "from vltk.train import run; run.CHECKPOINT_EVERY_SECONDS, run.CHECKPOINT_SHARE = 0, 1"
    often += "; from vltk.cli import main; main()"
    with subprocess.Popen([VLTK[0], "-c", often, *arguments, "-o", killed]) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.2)
        process.kill()
    assert "finish it with `vltk pretrain " in vltk("eval", status=1).stderr
    assert "continuing after step" in vltk(*arguments, "-o", killed).stderr

    options = {"arch": "lxmert", "size": "tiny", "steps": 60, "batch_size": 16, "settings": {"width": 32}}
    assert_same_run(killed, pretrain(shapes.features, **options))
    assert metrics(killed)["step"] == list(range(1, 61))
    assert verify(killed) == []
    assert {path.name for path in killed.iterdir()} <= {*MODEL_FILES, "vltk.json", ".lock"}
    assert len({(killed / name).stat().st_mode for name in MODEL_FILES}) == 1


def test_the_seed_decides_the_run(shapes):
    first, second = (pretrain(shapes.features, arch="lxmert", steps=2, seed=seed, **QUICK) for seed in (0, 1))
    assert metrics(first)["loss"] != metrics(second)["loss"]


def test_metrics_have_each_loss_and_the_best_weights_are_those_of_the_best_validation(shapes, monkeypatch):
    monkeypatch.setattr(loop, "LEAST_STEPS_PER_VALIDATION", 1)
    model = pretrain(shapes.features, arch="lxmert", steps=20, **QUICK)
    table = pq.read_table(model / "metrics.parquet").to_pydict()
    assert {"step", "seconds", "loss", "mlm", "matching", "region_class", "region_feature"} <= set(table)
    assert table["seconds"] == sorted(table["seconds"])
    validated = {step: loss for step, loss in zip(table["step"], table["val_loss"], strict=True) if loss}
    assert list(validated) == list(range(2, 21, 2))
    assert load_tensors(model / "best.safetensors")[1]["step"] == min(validated, key=validated.get)


def test_a_budget_in_epochs_or_minutes(shapes):
    by_epochs = Artifact.open(pretrain(shapes.features, arch="lxmert", epochs=0.5, **QUICK)).manifest.counts
    assert by_epochs["steps"] == -(-(by_epochs["examples"] // 16) // 2)
    seconds = pq.read_table(
        pretrain(shapes.features, arch="lxmert", minutes=0.01, **QUICK) / "metrics.parquet"
    )["seconds"]
    assert [second >= 0.599 for second in seconds.to_pylist()].count(True) == 1


def test_attributes_and_answers_are_learned_when_the_data_has_them(shapes, tmp_path):
    boxes = extract(shapes.dataset, image_size=64, boxes=True)
    assert "region_attribute" in metrics(pretrain(boxes, arch="lxmert", steps=1, **QUICK))

    rows = [f"{number}.jpg,is this picture {number}?,{'Yes' if number % 3 else 'no'}" for number in range(20)]
    (tmp_path / "qa.csv").write_text("\n".join(["image,question,answer", *rows]))
    dataset = fetch(photo_folder(shapes, tmp_path / "photos", 20), captions=tmp_path / "qa.csv", workers=1)
    model = pretrain(extract(dataset, image_size=64), arch="lxmert", steps=2, **QUICK)
    assert all(loss > 0 for loss in metrics(model)["qa"])
    assert json.loads((model / "config.json").read_text())["data"]["answers"] == ["yes", "no"]


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_copy_of_a_held_out_image_is_not_trained_on(shapes, tmp_path, split):
    train = photo_folder(shapes, tmp_path / "train", 6)
    shutil.copytree(train, tmp_path / "photos" / "train")
    (tmp_path / "photos" / split).mkdir()
    shutil.copy(train / "0.jpg", tmp_path / "photos" / split / "copy.jpg")
    for photo in (tmp_path / "photos").rglob("*.jpg"):
        photo.with_suffix(".txt").write_text(f"picture {photo.stem}")
    model = pretrain(fetch(tmp_path / "photos", workers=1), arch="clip", steps=1, **QUICK)
    splits = Artifact.open(model).inputs()[0].stored(["split", "sha256"]).to_pylist()
    held_out = {row["sha256"] for row in splits if row["split"] != "train"}
    clean = [row for row in splits if row["sha256"] not in held_out]
    assert (
        Artifact.open(model).manifest.counts["examples"]
        == len(clean)
        < [row["split"] for row in splits].count("train")
    )


def test_photos_without_captions_are_refused(shapes, tmp_path):
    dataset = fetch(photo_folder(shapes, tmp_path / "photos", 4), workers=1)
    with pytest.raises(VltkError, match="no image with a caption"):
        pretrain(dataset, arch="lxmert", steps=1, **QUICK)


def test_a_dry_run_writes_nothing(shapes, workspace):
    pretrain(shapes.features, arch="lxmert", dry_run=True, **QUICK)
    assert not workspace.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1, "minutes": 1}, "give only one"),
        ({"steps": 0}, "more than 0"),
        ({"seed": -1}, "--seed"),
        ({"train_split": "trian"}, "did you mean 'train'"),
        ({"arch": "lxmret"}, "Unknown architecture"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ],
)
def test_wrong_options_are_refused(shapes, options, message):
    with pytest.raises(UsageError, match=message):
        pretrain(shapes.features, **{"arch": "lxmert"} | QUICK | options)


def test_changed_settings_are_refused_by_name_in_the_same_folder(shapes):
    model = pretrain(shapes.features, arch="lxmert", size="tiny", steps=1)
    with pytest.raises(UsageError, match=r"preset\.dropout 0\.1, not 0\.2"):
        pretrain(
            shapes.features, arch="lxmert", size="tiny", steps=1, settings={"dropout": 0.2}, output=model
        )


@pytest.mark.parametrize("named_folder", [False, True])
def test_an_unfinished_run_keeps_its_revision_when_the_data_grows(named_folder, tmp_path, monkeypatch):
    def run(limit):
        output = tmp_path / "model" if named_folder else None
        return pretrain(fetch("shapes", limit=limit, workers=1), arch="clip", steps=5, output=output, **QUICK)

    steps = interrupt_the_third_step(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run(20)
    assert Artifact.open(run(40)).manifest.counts["examples"] == 18 * 5
    assert steps == list(range(5))


def test_the_same_photos_with_other_captions_give_another_model(shapes, tmp_path):
    photos, models = photo_folder(shapes, tmp_path / "photos", 6), []
    for word in ("first", "second"):
        (tmp_path / "captions.csv").write_text(
            "image,caption\n" + "".join(f"{n}.jpg,{word} {n}\n" for n in range(6))
        )
        features = extract(fetch(photos, captions=tmp_path / "captions.csv", workers=1), image_size=64)
        models.append(pretrain(features, arch="lxmert", steps=1, **QUICK))
    assert "second" in (models[1] / "tokenizer.json").read_text()


def test_a_finished_model_is_never_trained_again_in_place(shapes):
    run = partial(pretrain, shapes.features, arch="lxmert", steps=1, **QUICK)
    model = run()
    (model / "best.safetensors").unlink()
    assert run() == model
    assert not (model / "best.safetensors").exists()
    (model / "model.safetensors").unlink()
    with pytest.raises(VltkError, match=r"model\.safetensors is missing"):
        run()


def test_one_calls_workers_do_not_hold_for_the_next(shapes):
    threads = []
    for seed, workers in enumerate((None, 1, None)):
        pretrain(shapes.features, arch="lxmert", steps=1, seed=seed, workers=workers, device="cpu", **QUICK)
        threads.append(torch.get_num_threads())
    assert threads == [threads[0], 1, threads[0]]
