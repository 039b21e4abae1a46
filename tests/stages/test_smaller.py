"""`distil` and `export --int8`."""

import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file

import vltk
from tests.convert import published
from vltk.batches.visuals import cut_into_patches
from vltk.cli import main
from vltk.errors import UsageError, VltkError
from vltk.stages.evaluate import beside
from vltk.train.stopping import Stopped

QUICK = {"workers": 1, "precision": "fp32"}
SHORT = {"steps": 4, "batch_size": 4, **QUICK}
WIDE, NARROW = ({"width": width, "text_width": width} for width in (64, 32))
LEARNED = "vqa+nlvr2+entailment+vcr+retrieval+referring+grounding+captioning+dialogue+relationships+glue"


@pytest.fixture(autouse=True)
def _measured_once(monkeypatch):
    monkeypatch.setattr(beside, "MOST_RUNS", 1)


@pytest.fixture(scope="module")
def clip(shapes):
    return vltk.pretrain(
        shapes.dataset, arch="clip", size="tiny", settings=WIDE | {"image_size": 32}, **SHORT
    )


@pytest.fixture(scope="module")
def tuned(shapes):
    options = {"arch": "lxmert", "size": "tiny", "settings": {"width": 64}}
    return vltk.finetune(task="vqa", data=shapes.features, **options, **SHORT)


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def student_of(teacher, settings=NARROW, **options):
    return vltk.distil(teacher, size="tiny", settings=settings, **SHORT | options)


def weights(model):
    return load_file(model / "model.safetensors")


def scores(model, **options):
    return json.loads((vltk.evaluate(model, **options) / "scores.json").read_text())["scores"]


def figures(model):
    return vltk.Artifact.open(model).manifest.details[beside.BESIDE]


def test_a_student_is_measured_beside_its_teacher_and_works_without_it(clip, photo, tmp_path):
    teacher = shutil.copytree(clip, clip.with_name("teacher"))
    command = ["distil", str(teacher), "--size=tiny", "--set=width=32", "--set=text_width=32", "--steps=2"]
    result = CliRunner().invoke(main, [*command, "--precision=fp32", "--workers=1"], catch_exceptions=False)
    student = result.stdout.strip()
    assert "guides contrastive" in result.stderr and "examples a second" in result.stderr
    found = figures(student)
    assert found["bytes"]["smaller"] < found["bytes"]["original"] / 2
    assert found["tasks"]["pretraining"]["original"]["scores"] == scores(teacher, **QUICK)
    shutil.rmtree(teacher)
    assert found["tasks"]["pretraining"]["smaller"]["scores"] == scores(student, **QUICK)
    assert vltk.load_model(student).preset.image_size == 32
    vltk.finetune(student, task="retrieval", **SHORT)


def test_a_narrower_student_begins_with_some_of_its_teachers_channels(tuned):
    ours, theirs = weights(student_of(tuned, {"width": 32, "learning_rate": 1e-6})), weights(tuned)
    words = "text_embedder.words.weight"
    torch.testing.assert_close(ours[words], theirs[words][:, ::2], rtol=0, atol=1e-3)


def test_a_student_of_a_tower_with_no_patches_has_patches_of_its_own(shapes, tmp_path):
    published.resnet(tmp_path / "resnet")
    settings = {"vision_tower": str(tmp_path / "resnet"), "image_size": 64}
    teacher = vltk.pretrain(shapes.dataset, arch="clip", size="tiny", settings=settings, **SHORT)
    assert vltk.load_model(student_of(teacher)).preset.grid == 4
    model, pixels = vltk.load_model(teacher), np.random.default_rng(0).integers(256, size=(2, 64, 64, 3))
    whole, cut = (
        model.encode_images(cut_into_patches(pixels, side, torch.device("cpu"))) for side in (64, 16)
    )
    assert torch.equal(whole.values, cut.values)


def test_a_student_learns_from_its_teachers_splits_and_the_table_says_what_was_seen(shapes, capsys):
    options = {"settings": WIDE | {"image_size": 32}, "train_split": "train+val", **SHORT}
    teacher = vltk.pretrain(shapes.dataset, arch="clip", size="tiny", **options)
    command = ["distil", str(teacher), "--size=tiny", "--set=width=32", "--set=text_width=32", "--steps=1"]
    result = CliRunner().invoke(main, [*command, "--workers=1"], catch_exceptions=False)
    ours, theirs = (vltk.Artifact.open(one).manifest for one in (result.stdout.strip(), teacher))
    assert ours.counts["examples"] == theirs.counts["examples"]
    assert "of val in dataset. The model was trained on 12 of these images" in result.stderr


def test_a_student_does_not_go_on_with_another_dictionary(shapes, tmp_path):
    (words := tmp_path / "words.txt").write_text("red rosso\n")
    settings = {"dictionary": words, "width": 64, "layers": 1}
    teacher = vltk.pretrain(shapes.features, arch="m3p", size="tiny", settings=settings, **SHORT)
    with pytest.raises(Stopped):
        student_of(teacher, {"width": 16}, stop_after="1steps", output=tmp_path / "student")
    words.write_text("red rouge\n")
    with pytest.raises(VltkError, match="dictionary_words"):
        student_of(teacher, {"width": 16}, output=tmp_path / "student")


def test_a_painter_that_was_fine_tuned_guides_its_student(pixel_codes, capsys):
    options = {"arch": "cm3", "size": "tiny", "settings": {"width": 64}}
    student_of(vltk.finetune(task="generation", data=pixel_codes, **options, **SHORT), {"width": 32})
    assert "guides generation/next_code, generation/next_word" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_resumes_exactly(clip, tmp_path):
    with pytest.raises(Stopped):
        student_of(clip, stop_after="2steps", output=tmp_path / "cut")
    resumed = student_of(clip, output=tmp_path / "cut")
    torch.testing.assert_close(weights(resumed), weights(student_of(clip)), rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_equal_one(clip, tmp_path):
    both = student_of(clip, NARROW | {"muon": False}, devices=2, device="cpu", output=tmp_path / "two")
    torch.testing.assert_close(
        weights(both), weights(student_of(clip, NARROW | {"muon": False})), rtol=0, atol=2e-3
    )


@pytest.mark.slow
def test_a_teacher_guides_each_of_its_tasks(shapes, capsys):
    options = {"steps": 11, "batch_size": 2, "val_split": "val", **QUICK}
    settings = {"width": 48, "image_size": 32, "rounds": 1}
    teacher = vltk.finetune(
        task=LEARNED, arch="vilt", size="tiny", data=shapes.dataset, settings=settings, **options
    )
    student = vltk.distil(teacher, size="tiny", settings={"width": 32}, **options)
    guided = next(line for line in capsys.readouterr().err.splitlines() if "teacher guides" in line)
    assert all(f"{task}/" in guided for task in LEARNED.split("+"))
    assert list(figures(student)["tasks"]) == LEARNED.split("+")


def test_a_student_of_a_task_has_its_teachers_answers_and_no_other_head(tuned):
    student = student_of(tuned, {"width": 32})
    assert vltk.load_model(student).task("vqa").labels == vltk.load_model(tuned).task("vqa").labels
    with pytest.raises(UsageError, match="learned nothing"):
        vltk.evaluate(student, task="retrieval")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "choose a smaller --size"),
        ({"width": 32, "max_tokens": 9}, "has its teacher's max_tokens"),
        ({"lora": 4}, "leave out --set lora"),
        ({"teacher_share": 2}, "at most 1"),
    ],
)
def test_what_cannot_be_taught_is_refused(tuned, settings, message):
    with pytest.raises(UsageError, match=message):
        student_of(tuned, settings)


def test_an_int8_model_stands_in_for_its_original(tuned, photo):
    original = shutil.copytree(tuned, tuned.with_name("original"))
    result = CliRunner().invoke(
        main, ["export", str(original), "--int8", "--workers=1"], catch_exceptions=False
    )
    small = vltk.export(original, int8=True)
    assert result.stdout.strip() == str(small) and "accuracy" in result.stderr
    shutil.rmtree(original)
    found = figures(small)
    assert found["bytes"]["smaller"] < 0.33 * found["bytes"]["original"]
    assert weights(small)["text_embedder.words.weight"].dtype == torch.int8
    assert found["tasks"]["vqa"]["smaller"]["scores"] == scores(small, workers=1)
    ours, theirs = (vltk.predict(one, photo, text="What colour?", **QUICK)[0] for one in (small, tuned))
    assert ours["confidence"] == pytest.approx(theirs["confidence"], rel=0.1)
    assert not vltk.verify(small)

    for refused in (
        lambda: vltk.finetune(small, task="vqa", steps=1),
        lambda: vltk.pretrain(tuned, init=small, steps=1),
        lambda: student_of(small),
        lambda: vltk.export(small),
        lambda: vltk.export(small, int8=True),
        lambda: vltk.load_model(small).train(),
    ):
        with pytest.raises(UsageError, match="int8"):
            refused()


def test_an_int8_model_searches_as_its_original_does(clip, shapes):
    found = []
    for model in (clip, vltk.export(clip, int8=True, limit=4, workers=1)):
        vectors = vltk.extract(shapes.dataset, features="embedding", model=model, **QUICK)
        results = vltk.search(vectors, text="a red star", top=120, **QUICK)
        found.append([one["score"] for one in sorted(results, key=lambda one: one["key"])])
    assert np.corrcoef(found)[0, 1] > 0.9 and found[0] != found[1]


def test_an_int8_painter_paints_when_its_data_is_gone(pixel_codes, tmp_path, capsys):
    codes = shutil.copytree(pixel_codes, pixel_codes.with_name("gone"))
    model = vltk.pretrain(codes, arch="dall-e", size="tiny", settings={"width": 32}, **SHORT)
    measured = vltk.export(model, int8=True, workers=1, output=tmp_path / "measured")
    assert "next_code_accuracy" in capsys.readouterr().err
    shutil.rmtree(codes)
    with pytest.raises(VltkError, match="gone"):
        vltk.export(model, int8=True, limit=4, workers=1, output=measured)
    assert figures(measured)["tasks"]
    small = vltk.export(model, int8=True, workers=1)
    assert "were not measured" in capsys.readouterr().err and not figures(small)["tasks"]
    assert len(list(vltk.generate(small, text="a star", count=2, workers=1).glob("0*.png"))) == 2
