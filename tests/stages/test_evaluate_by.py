"""`eval --by`, and what `eval` must not score."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image
from pyarrow import csv

import vltk
from vltk import Artifact, evaluate, fetch, finetune, predict, pretrain, verify
from vltk.cli import main
from vltk.errors import UsageError
from vltk.metrics.scoring import score
from vltk.stages.evaluate import breakdown
from vltk.stages.evaluate.retrieval import SECONDS_A_SCORE
from vltk.stages.evaluate.task import TaskExam
from vltk.stages.hardware import Hardware

QUICK = {"workers": 1, "precision": "fp32"}
TINY = {"size": "tiny", "steps": 3, "batch_size": 4, **QUICK}
NARROW = {"width": 32, "image_size": 32}


@pytest.fixture(scope="module")
def tuned(shapes):
    return finetune(task="vqa+captioning+nlvr2", arch="vilt", data=shapes.dataset, settings=NARROW, **TINY)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Of a list with columns of the user's own."""
    folder, lines = tmp_path_factory.mktemp("own"), []
    for at in range(40):
        Image.new("RGB", (32, 32), (6 * at, 255 - 5 * at, at * at % 255)).save(folder / f"{at}.png")
        own = {
            "country": ["FR", "=NA", None][at % 3],
            "age": at,
            "tags": ["a", "b"][: at % 3],
            "shoe_size": 1,
        }
        for words in ("a picture", "the photo"):
            row = {"file": f"{at}.png", "caption": f"{words} {at}", "split": "val" if at < 30 else "train"}
            lines.append(json.dumps(row | own))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    extra = list(own)
    dataset = fetch(folder, captions=folder / "rows.jsonl", save_additional_columns=extra, workers=1)
    return pretrain(dataset, arch="clip", settings=NARROW | {"text_width": 32}, **TINY)


def read(scores):
    return json.loads((scores / "scores.json").read_text()), pq.read_table(scores / "predictions.parquet")


@pytest.mark.parametrize(
    ("task", "table", "column"),
    [("vqa", "vqa", "question"), ("nlvr2", "nlvr2", "label"), ("captioning", "captions", "key")],
)
def test_a_group_is_scored_as_its_examples_alone_would_be(tuned, shapes, task, table, column):
    report, predictions = read(evaluate(tuned, task=task, by=column, **QUICK))
    rows = Artifact.open(shapes.dataset).table(table).to_pylist()
    schema, found = Artifact.open(shapes.dataset).table(table).schema, report["by"][column]
    for group in found["groups"]:
        own = [
            row
            for row in rows
            if row["split"] == "val" and row.get(column, row["media"][0]) == group["value"]
        ]
        ids = {row["media"][0] if task == "captioning" else row["id"] for row in own}
        given = predictions.filter([one in ids for one in predictions["id"].to_pylist()])
        alone = score(task, type(predictions).from_pylist(own, schema), given).report(task)
        assert (group["scores"], group["intervals"]) == (alone["scores"], alone["protocol"]["intervals"])
    scores = [group["scores"][found["measure"]] for group in found["groups"]]
    assert len(scores) > 1 and scores == sorted(scores)
    assert sum(group["examples"] for group in found["groups"]) == len(predictions)


@pytest.mark.parametrize("task", ["pretraining", "retrieval"])
def test_a_groups_queries_are_ranked_in_the_whole_gallery(clip, task):
    report, rankings = read(evaluate(clip, task=task, by=["country", "age", "tags", "shoe_size"], **QUICK))
    by = {name: {one["value"]: one for one in own["groups"]} for name, own in report["by"].items()}
    counts = {name: {value: one["examples"] for value, one in own.items()} for name, own in by.items()}
    assert counts["country"] == {"FR": 20, "=NA": 20, None: 20}
    assert counts["tags"] == {"a": 40, "b": 20, None: 20}
    assert counts["age"] == {f"{low} to {low + 5}": 12 for low in range(0, 30, 6)}
    assert by["shoe_size"]["1"]["intervals"] == report["protocol"]["intervals"]

    dataset = Artifact.open(clip).first_input
    keys = {row["key"] for row in dataset.stored(["key", "country"]).to_pylist() if row["country"] == "FR"}
    asking = {
        "i2t": keys,
        "t2i": {row["id"] for row in dataset.table("captions").to_pylist() if row["media"][0] in keys},
    }
    for side, queries in asking.items():
        ranks = [
            row["rank"]
            for row in rankings.to_pylist()
            if row["direction"] == side and row["query"] in queries
        ]
        expected = 100 * sum(rank <= 10 for rank in ranks) / len(ranks)
        assert by["country"]["FR"]["scores"][f"{side}_r10"] == pytest.approx(expected, abs=0.01)


def test_stored_predictions_are_broken_down_without_running_the_model(clip, monkeypatch, tmp_path):
    options = {"task": "retrieval", **QUICK}
    fresh = read(evaluate(clip, by="age:2", **options))[0]
    scores = evaluate(clip, output=tmp_path / "scores", **options)
    monkeypatch.setattr("vltk.systems.dual.base.DualEncoder.encode_text", None)
    command = [
        "eval",
        str(clip),
        "--task=retrieval",
        "--precision=fp32",
        "--workers=1",
        f"-o{scores}",
        "--json",
    ]
    first = CliRunner().invoke(main, [*command, "--by=age:2"], catch_exceptions=False)
    assert json.loads(first.stdout) == fresh and "0 to 14" in first.stderr
    second = CliRunner().invoke(main, [*command, "--by=country", "--by=key"], catch_exceptions=False)
    assert list(json.loads(second.stdout)["by"]) == ["country", "key"]
    assert "(missing)" in second.stderr and "worst and best, of 30 groups" in second.stderr
    assert list(read(scores)[0]["by"]) == ["age:2", "country", "key"] and not verify(scores)


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("contry", r"did you mean 'country'.*caption, .*index\.caption.*shoe_size"),
        ("jpg_offset", "Unknown column"),
        ("country:3", "country holds 'FR'"),
        ("age:1", "2 ranges or more"),
        ("id", "makes 60 groups, and the most is 50"),
    ],
)
def test_a_wrong_column_is_refused_before_the_model_runs(clip, monkeypatch, by, message):
    monkeypatch.setattr(breakdown, "MOST_GROUPS", 50)
    monkeypatch.setattr("vltk.systems.dual.base.DualEncoder.encode_text", None)
    with pytest.raises(UsageError, match=message):
        evaluate(clip, task="retrieval", by=by, **QUICK)


def test_the_estimate_grows_with_the_gallery(clip, monkeypatch):
    estimates = []
    monkeypatch.setattr(Hardware, "seconds", lambda *arguments: 0)
    monkeypatch.setattr(TaskExam, "flops", lambda exam: 0)
    monkeypatch.setattr("vltk.stages.evaluate.announce", lambda *_, seconds, **__: estimates.append(seconds))
    for task, gallery in (("retrieval", 3), ("retrieval", None), ("pretraining", None)):
        evaluate(clip, task=task, gallery=gallery, dry_run=True, **QUICK)
    assert estimates[2] == estimates[1] == pytest.approx(10 * estimates[0])
    assert estimates[1] > 2 * 60 * 30 * SECONDS_A_SCORE


def test_a_head_that_was_never_trained_gives_no_score(tuned, shapes, tmp_path):
    further = finetune(tuned, task="gqa", steps=1, **QUICK)
    for model, task in ((tuned, "retrieval"), (tuned, "pretraining"), (further, "choices")):
        with pytest.raises(UsageError, match=f"{task} would use a head that has learned nothing"):
            evaluate(model, task=task, **QUICK)
    Image.new("RGB", (32, 32)).save(tmp_path / "photo.png")
    with pytest.raises(UsageError, match="has learned nothing"):
        predict(tuned, tmp_path / "photo.png", task="retrieval", text="a star", **QUICK)
    taught = finetune(further, task="retrieval", steps=1, **QUICK)
    assert read(evaluate(taught, task="foils", **QUICK))[0]["protocol"]["zero_shot"]


@pytest.fixture
def questions(tmp_path):
    """Two to a photo, which differ in their other columns. `width` is also a name of the index's."""
    rows = []
    for at in range(24):
        Image.new("RGB", (32, 32), (10 * at, 0, 99)).save(tmp_path / f"{at // 2}.png")
        own = {
            "Asked by": ["child", "adult", None][at % 3],
            "width": at,
            "age": f"{at},5",
            "private": "a secret",
        }
        rows.append({"image": f"{at // 2}.png", "question": f"what is {at}?", "answer": "red"} | own)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "rows.csv")
    return tmp_path


def sizes_by(scores, column):
    return {one["value"]: one["examples"] for one in read(scores)[0]["by"][column]["groups"]}


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_any_column_of_a_file_of_rows_makes_groups(tuned, questions, name):
    by = ["asked_by", "age:2", "width:2", "index.width"]
    scores = evaluate(tuned, task="vqa", data=questions / name, by=by, **QUICK)
    assert sizes_by(scores, "asked_by") == {"child": 8, "adult": 8, None: 8}
    assert sizes_by(scores, "width:2") == {"0 to 11": 12, "12 to 23": 12}
    assert sizes_by(scores, "age:2") == {"0.5 to 11.5": 12, "12.5 to 23.5": 12}
    assert sizes_by(scores, "index.width") == {"32": 24}


def test_the_rows_that_a_model_was_tuned_on_are_grouped_without_running_it_again(tuned, questions, capsys):
    rows = pq.read_table(questions / "rows.parquet").append_column("picture", [[bytes(400)] * 24])
    rows = rows.append_column("split", [["train"] * 12 + ["val"] * 12])
    pq.write_table(rows.append_column("", [range(24)]), questions / "rows.parquet")
    model = finetune(tuned, task="vqa", data=questions / "rows.parquet", steps=1, batch_size=4, **QUICK)
    scores = evaluate(model, **QUICK)
    capsys.readouterr()
    assert evaluate(model, by="Asked by", **QUICK) == scores
    assert evaluate(model, data=questions / "rows.parquet", by="age:2", **QUICK) == scores
    assert capsys.readouterr().err.count("the model is not run again") == 2
    assert sizes_by(scores, "Asked by") == {"child": 4, "adult": 4, None: 4}
    assert "a secret" not in vltk.report(scores).read_text()
    with pytest.raises(UsageError, match="private"):
        evaluate(model, by="privat", **QUICK)
    with pytest.raises(UsageError, match="picture"):
        evaluate(model, by="picture", **QUICK)


def test_fetch_keeps_only_the_columns_asked_for_and_they_pass_through_every_stage(tuned, shapes, questions):
    fetched = fetch(questions / "rows.csv", task="vqa", save_additional_columns="Asked by", workers=1)
    kept = vltk.filter_dataset(fetched, duplicates="exact", workers=1)
    assert Artifact.open(kept).table("qa")["extra"][:3].to_pylist() == [
        [("Asked by", one)] for one in ("child", "adult", None)
    ]
    model = finetune(tuned, task="vqa", data=[kept, shapes.dataset], steps=2, batch_size=4, **QUICK)
    scores = evaluate(model, data=kept, split="train", by="Asked by", **QUICK)
    assert set(sizes_by(scores, "Asked by")) == {"child", "adult", None}
    assert vltk.report(scores).exists() and not verify(kept)
    with pytest.raises(UsageError, match="private"):
        evaluate(model, data=kept, split="train", by="private", **QUICK)
