"""What a task's score says of itself, so that nobody takes it for more than it is."""

import json

import pyarrow.parquet as pq
import pytest

from tests.sources import published
from vltk import evaluate, export, fetch, finetune, pretrain, score
from vltk.cli.display import show_scores
from vltk.errors import UsageError, VltkError

QUICK = {"workers": 1, "precision": "fp32"}
TINY = {"arch": "vilt", "size": "tiny", "steps": 2, "batch_size": 4, "settings": {"width": 32}, **QUICK}


@pytest.fixture(scope="module")
def model(shapes):
    """It does VCR, dialogue and choices zero-shot."""
    start = pretrain(shapes.dataset, **TINY)
    return finetune(
        start, task="nlvr2+captioning+gqa+vqa+referring+grounding", steps=2, batch_size=4, **QUICK
    )


def report(model, **options):
    return json.loads((evaluate(model, **options, **QUICK) / "scores.json").read_text())


@pytest.mark.parametrize("task", ["nlvr2", "captioning", "gqa"])
def test_score_repeats_eval_with_its_intervals(model, task):
    found, again = report(model, task=task), score(predictions=evaluate(model, task=task, **QUICK))
    assert (found["scores"], found["protocol"]["intervals"]) == (
        again["scores"],
        again["protocol"]["intervals"],
    )
    assert not {"incomplete", "weights_chosen_on", "texts_cut"} & {*found["protocol"], *again["protocol"]}


def test_a_split_that_lacks_photos_says_so_under_its_own_name(model, test_data, capsys):
    dataset = fetch("nlvr2", from_=test_data / "annotations/nlvr2", image_size=32, workers=1)
    scores = evaluate(model, data=dataset, split="val", **QUICK)
    found = json.loads((scores / "scores.json").read_text())
    assert found["protocol"]["split"] == "dev"
    assert f"6,982 examples in dev, not {found['protocol']['examples']}; " in found["protocol"]["incomplete"]
    assert score(predictions=scores)["protocol"]["incomplete"] == found["protocol"]["incomplete"]
    show_scores(found)
    assert "This is not the whole split" in capsys.readouterr().err
    with pytest.raises(VltkError, match="6,982 examples in dev"):
        export(scores)
    row = pq.read_table(scores / "predictions.parquet").to_pylist()[0]
    assert row["paths"] == [f"images/{row['id'][:-2]}-img{side}.png" for side in (0, 1)]


def test_a_row_whose_photo_is_damaged_is_counted(model, tmp_path):
    rows = "image,question,answer\n" + "".join(f"{at}.jpg,What?,red\n" for at in range(3))
    files = {"rows.csv": rows, "0.jpg": published.photo(0), "1.jpg": published.photo(1), "2.jpg": b"torn"}
    found = report(model, task="gqa", data=published.write(tmp_path / "own", files) / "rows.csv")["protocol"]
    assert (found["examples"], found["incomplete"][:24]) == (2, "1 of its 3 files failed ")


def test_a_limit_a_cut_text_and_a_choice_of_weights_are_all_stated(model, shapes):
    found = report(model, task="nlvr2", limit=2, best=True, settings={"max_tokens": 6})["protocol"]
    assert (found["incomplete"], found["weights_chosen_on"]) == ("--limit chose 2 of its images", "val")
    assert found["texts_cut"] > 0 and found["cut_at"] == 6
    assert "weights_chosen_on" in report(model, task="gqa", best=True, data=shapes.dataset)["protocol"]
    assert "weights_chosen_on" not in report(model, task="gqa", best=True, split="train", limit=2)["protocol"]


def test_a_baseline_from_shuffled_images_stays_marked_and_is_not_submitted(model):
    scores = evaluate(model, task="gqa", shuffle_images=True, **QUICK)
    assert score(predictions=scores)["protocol"]["shuffled_images"]
    with pytest.raises(UsageError, match="a baseline from shuffled input"):
        export(scores, partial=True)


def test_a_split_with_secret_captions_is_captioned_and_submitted(model, tmp_path):
    own = published.write(tmp_path / "own", published.textcaps())
    for split in (None, "test"):  # alone, it has no table of captions at all
        dataset = fetch("textcaps", from_=own, split=split, workers=1)
        [file] = export(evaluate(model, task="captioning", data=dataset, split="test", **QUICK)).iterdir()
        assert sorted(row["image_id"] for row in json.loads(file.read_text())) == [
            f"{n:016x}" for n in (7, 8)
        ]


def test_karpathys_captions_are_scored_on_his_test(model, tmp_path):
    own = published.write(tmp_path / "own", published.BUILDERS["flickr30k"]())
    found = report(model, task="captioning", data=fetch("flickr30k", from_=own, workers=1))
    assert found["protocol"]["split"] == "test"


def test_naming_a_models_own_data_scores_the_split_that_it_held_out(tmp_path):
    own = published.write(tmp_path / "own", published.BUILDERS["flickr30k"]())
    dataset = fetch("flickr30k", from_=own, workers=1)
    model = pretrain(dataset, val_split="test", **TINY)
    assert report(model, data=dataset)["protocol"]["split"] == "test"


@pytest.mark.parametrize(
    ("name", "task", "split", "has_scores"),
    [
        ("vqa-v2", "vqa", "test", False),
        ("gqa", "gqa", "test", False),
        ("gqa", "gqa", "testdev", True),
        ("vcr", "vcr", "val", True),
        ("visdial", "dialogue", "test", False),
        ("visdial", "dialogue", "val", True),
        ("visual7w", "choices", "test", True),
        ("visual7w-pointing", "referring", "test", True),
        ("refcoco", "referring", "testA", True),
        ("flickr30k-entities", "grounding", "val", True),
    ],
)
def test_a_published_layout_is_scored_or_submitted(model, name, task, split, has_scores, tmp_path):
    own = published.write(tmp_path / "own", published.BUILDERS[name]())
    dataset = fetch(name, from_=own, split=split, workers=1)
    scores = evaluate(model, task=task, data=dataset, split=split, **QUICK)
    found = json.loads((scores / "scores.json").read_text())["scores"]
    if has_scores:
        assert score(predictions=scores)["scores"] == found != {}
    else:
        [file] = export(scores, partial=True).iterdir()
        ids = pq.read_table(scores / "predictions.parquet")["id"].to_pylist()
        assert not found and ids and all(id_ in file.read_text() for id_ in ids)
