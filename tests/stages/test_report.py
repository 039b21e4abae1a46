"""What the pages say. How they look is in tests/reports."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import vltk
from tests.reports.pages import cards, pictures, rows_in, section, text_of
from tests.servers import answer, in_turn, picture, serve
from tests.stages import test_import_features as imported
from vltk.batches.visuals import StoredFeatures
from vltk.errors import UsageError, VltkError
from vltk.media.images import decode_image
from vltk.metrics.scoring import SCORERS
from vltk.stages.report import sharded
from vltk.stages.report.answers import ANSWERS
from vltk.stages.report.overlays import Overlay
from vltk.stages.report.scores import Scores
from vltk.store.artifact import Artifact
from vltk.store.samples import Samples
from vltk.systems.gaze import gaze_of

QUICK = {"workers": 1, "precision": "fp32", "device": "cpu"}
TINY = {"size": "tiny", "batch_size": 4, **QUICK}


@pytest.fixture(scope="module")
def model(shapes):
    return vltk.pretrain(shapes.features, arch="lxmert", steps=3, settings={"width": 16}, **TINY)


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_command_prints_only_the_page_and_needs_no_torch(shapes, workspace):
    before = files_of(shapes.features.parent)
    program = "import sys; sys.modules['torch'] = None; from vltk.cli import main; main()"
    for arguments, piped in ([shapes.dataset], None), ([], f"{shapes.features}\n"):
        command = [sys.executable, "-c", program, "report", *arguments]
        printed = subprocess.run(command, input=piped, stdout=subprocess.PIPE, text=True, check=True).stdout
        page = Path(printed.removesuffix("\n"))
        assert page.parent == workspace.resolve() / "reports" and len(pictures(page.read_text("utf-8"))) > 10
    assert files_of(shapes.features.parent) == before


def test_failures_are_counted_once_by_cause_and_host_and_the_csv_has_no_formula(tmp_path):
    routes = {f"/{number}.jpg": picture(number) for number in range(4)}
    routes |= {"/page.jpg": b"<html>", "/late.jpg": in_turn(answer(503), answer(body=picture(9)))}
    routes |= {"/busy.jpg": answer(503)}
    with serve(routes) as first, serve() as second:
        urls = [first.url + path for path in routes] + [
            f"{second.url}/{n}.jpg?token=secret" for n in range(3)
        ]
        (listing := tmp_path / "list.tsv").write_text(
            "url\tcaption\n" + "\n".join(f"{u}\t=1+1" for u in urls)
        )
        for _ in range(2):  # the second run retries
            dataset = vltk.fetch(listing, allow_private=True, retries=0, workers=1)
    page = vltk.report(dataset, csv=tmp_path / "rows.csv")
    failures, hosts = (
        text_of(section(page, "Failures")),
        [one.url.partition("//")[2] for one in (first, second)],
    )
    counts = Artifact.open(dataset).manifest.counts["failures"]
    assert sorted(counts.values()) == [1, 1, 3] and all(f"{k} {n} " in failures for k, n in counts.items())
    assert f"{hosts[1]} 3 100%" in failures and f"{hosts[0]} 2 29%" in failures
    assert "images 5 captions 5 failed or dropped 5 (50.0%)" in text_of(page) and "secret" not in text_of(
        page
    )
    rows = rows_in(tmp_path / "rows.csv")
    assert {row["url"] for row in rows} == set(urls) and {row["caption"] for row in rows} == {"'=1+1"}


def test_a_gallery_pairs_each_picture_with_its_own_caption(shapes):
    dataset, found = Artifact.open(shapes.dataset), cards(vltk.report(shapes.dataset), "Gallery")
    samples = Samples(dataset, ["jpg"], ["caption"])
    keys = samples.columns["key"].to_pylist()
    assert len(found) == 30
    for card in found:
        at = keys.index(re.search(r"\d{9}", text_of(card))[0])
        assert samples.columns["caption"][at].as_py() in text_of(card)
        original = decode_image(samples.read(np.array([at]))[0]["jpg"])
        assert abs(pictures(card)[0] - original.astype(int)).mean() < 2


def test_of_a_large_dataset_only_some_shards_are_read_and_the_page_says_so(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(sharded, "MOST_ROWS", 30)
    text = text_of(vltk.report(shapes.dataset, csv=tmp_path / "rows.csv"))
    assert re.search(r"come from [23] of the 8 shards", text) and "images 120 captions 600" in text
    assert len(rows_in(tmp_path / "rows.csv")) == 120


@pytest.mark.parametrize("kept", [[], [1, 3]])
def test_an_incomplete_dataset_shows_the_shards_that_it_has(shapes, tmp_path, kept):
    folder = shutil.copytree(shapes.dataset, tmp_path / "dataset")
    dataset = Artifact.open(folder)
    for shard in (shard for shard in dataset.shards if shard.number not in kept):
        shard.delete()
    dataset.manifest.complete, dataset.manifest.revisions, dataset.manifest.counts = False, [], {}
    dataset.manifest.write(folder)
    text = text_of(vltk.report(folder, csv=tmp_path / "rows.csv"))
    assert "This is incomplete" in text and f"images {16 * len(kept)} " in text


def test_a_corpus_shows_its_texts(tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text(
        "".join(f"Line {n} of a plain story.\n" for n in range(20))
    )
    page = vltk.report(vltk.fetch(corpus, text=True, workers=1))
    assert len(cards(page, "Gallery")) == 12 and "plain 20" in text_of(section(page, "Text"))


def test_videos_their_frames_and_codes(videos, pixel_codes):
    assert [len(pictures(card)) for card in cards(vltk.report(videos.dataset), "Gallery")] == [4] * 12
    index = Artifact.open(videos.codes).stored(["key", "rows"]).to_pydict()
    for card in cards(vltk.report(videos.codes), "On the pictures"):
        rows = index["rows"][index["key"].index(re.search(r"\d{9}", text_of(card))[0])]
        assert (card.count("<i style"), card.count('class="box')) == (rows, 4)
    samples = Samples(Artifact.open(pixel_codes), ["codes.npy"])
    for card in cards(vltk.report(pixel_codes), "On the pictures"):
        at = samples.columns["key"].to_pylist().index(re.search(r"\d{9}", text_of(card))[0])
        codes = np.frombuffer(samples.read(np.array([at]))[0]["codes.npy"][-64:], np.int32)
        assert text_of(card).split()[:16] == list(map(str, codes))


def test_features_are_not_drawn_on_other_pictures(shapes, tmp_path):
    features = shutil.copytree(shapes.features, tmp_path / "features")
    assert "which is gone" in text_of(section(vltk.report(features), "On the pictures"))
    vltk.fetch("shapes", limit=120, seed=1, output=tmp_path / "dataset", workers=1)
    page = vltk.report(features)
    assert "has changed" in text_of(page) and not cards(page, "On the pictures")


def test_a_model_s_words_light_the_boxes_that_they_attend_to(shapes, model, tmp_path):
    page = vltk.report(model, csv=tmp_path / "steps.csv")
    assert [row["step"] for row in rows_in(tmp_path / "steps.csv")] == ["1", "2", "3"]
    assert "Learning rate" in text_of(section(page, "Learning"))
    system, features = vltk.load_model(model), StoredFeatures([Artifact.open(shapes.features)])
    dataset = Artifact.open(shapes.dataset)
    held_out = {row["media"][0] for row in dataset.table("captions").to_pylist() if row["split"] == "val"}
    found = cards(page, "Where the words look")
    assert len(found) == 8
    for card in found:
        key, words = re.search(r"\d{9}", text_of(card))[0], re.findall(r">([^<>]+)</label>", card)
        visual = features.load(np.array([features.samples.columns["key"].to_pylist().index(key)]))
        text = system.tokenizer.encode([" ".join(words)], 40)
        weights = gaze_of(system, text, visual).weights[1 : len(words) + 1]
        outlined = np.array(re.findall(r'heaviest"\s*x="(.*?)%" y="(.*?)%"', card), float) / 100
        assert key in held_out and len(text.values) == len(words) + 2
        np.testing.assert_allclose(outlined, visual["boxes"].values[weights.argmax(1), :2], atol=1e-3)


def test_a_figure_that_was_measured_once_is_stated_and_not_plotted(model):
    learning = section(vltk.report(model), "Learning")
    assert "<dt>matching accuracy, held out" in learning and "<figcaption>Matching accuracy" not in learning


def test_retrieval_s_best_and_worst_are_those_of_its_ranks(model):
    scores = vltk.evaluate(model, **QUICK)
    page, table = vltk.report(scores), pq.read_table(scores / "predictions.parquet").to_pylist()
    ranks = [row["rank"] for row in table if row["direction"] == "t2i"]
    for title, rank in (("Best", min(ranks)), ("Worst", max(ranks))):
        assert f"its own: ranked {rank} " in text_of(cards(page, title)[0])
    report = json.loads((scores / "scores.json").read_text())
    low, high = report["protocol"]["intervals"]["t2i_r1"]
    assert f"R@1 {report['scores']['t2i_r1']:.2f} {low:.2f} to {high:.2f}" in text_of(section(page, "Scores"))


def test_a_task_s_examples_add_up_to_its_score_and_its_groups_are_shown(model, tmp_path):
    tuned = vltk.finetune(model, task="entailment", steps=2, batch_size=4, **QUICK)
    scores = vltk.evaluate(tuned, by=["label"], **QUICK)
    page, report = (
        vltk.report(scores, csv=tmp_path / "rows.csv"),
        json.loads((scores / "scores.json").read_text()),
    )
    rows = rows_in(tmp_path / "rows.csv")
    assert all(float(row["accuracy"]) == 100 * (row["prediction"] == row["truth"]) for row in rows)
    assert np.mean([float(row["accuracy"]) for row in rows]) == pytest.approx(
        report["scores"]["accuracy"], abs=0.01
    )
    for title, merit in (("Best", 100), ("Worst", 0)):
        assert (found := cards(page, title)) and all(f"accuracy {merit} " in text_of(card) for card in found)
    for group in report["by"]["label"]["groups"]:
        row = f"{group['value']} {group['examples']} {group['scores']['accuracy']:.2f}"
        assert row in text_of(section(page, "Groups"))


def test_every_task_that_is_scored_can_be_shown():
    assert ANSWERS.keys() == SCORERS.keys()


def test_what_the_first_release_wrote_is_shown(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "store" / "format-1-models.tar.xz", tmp_path, filter="data"
    )
    features = Artifact.open(tmp_path / "finished" / "lxmert").first_input
    [scores] = tmp_path.glob("vltk-out/lxmert-scores-*")
    titles = {features.first_input.path: "Gallery", features.path: "On the pictures", scores: "Worst"}
    assert all(cards(vltk.report(path), title) for path, title in titles.items())
    assert "no attention between words and regions" in text_of(vltk.report(tmp_path / "finished" / "clip"))
    assert cards(vltk.report(tmp_path / "finished" / "vilt"), "Where the words look")


def test_an_unfinished_model_shows_its_curves(shapes, tmp_path):
    with pytest.raises(VltkError):
        vltk.pretrain(
            shapes.dataset, arch="clip", steps=9, stop_after="2steps", output=tmp_path / "model", **TINY
        )
    text = text_of(vltk.report(tmp_path / "model"))
    assert "This is incomplete" in text and "steps 2 " in text and "Contrastive loss" in text


def test_a_split_without_answers_shows_predictions(shapes, tmp_path):
    options = {"steps": 1, "settings": {"width": 16}, **TINY}
    tuned = vltk.finetune(task="vqa", arch="vilt", data=shapes.dataset, **options)
    (tmp_path / "one.jpg").write_bytes(picture())
    (tmp_path / "rows.csv").write_text("image,question\none.jpg,what is <this>?\n")
    page = vltk.report(vltk.evaluate(tuned, data=tmp_path / "rows.csv", **QUICK), csv=tmp_path / "out.csv")
    [card], [row] = cards(page, "Predictions"), rows_in(tmp_path / "out.csv")
    assert f"what is <this>? predicted {row['prediction']} " in text_of(card) and pictures(card)


def test_a_comparison_is_shown_as_compare_shows_it(model, tmp_path):
    runs = [vltk.evaluate(model, best=best, **QUICK) for best in (False, True)]
    comparison = vltk.compare(runs)
    [own] = comparison.glob("*.html")
    assert vltk.report(comparison, csv=tmp_path / "rows.csv").read_bytes() == own.read_bytes()
    assert rows_in(tmp_path / "rows.csv") and '<td class="number"' in section(own, "Scores")


def test_imported_regions_have_their_classes_numbers(tmp_path):
    images = imported.dataset(tmp_path / "tars" / "0.tar", range(4))
    features = vltk.import_features(
        imported.write(tmp_path / "files", "lxmert", [0, 1, 2]) / "features.tsv", data=images, workers=1
    )
    page, first = vltk.report(features), imported.regions(0)
    assert f"class {first['classes'][first['confidences'].argmax()]} " in text_of(page)
    assert len(cards(page, "On the pictures")) == 3 and "failed 1 " in text_of(page)


def test_a_name_that_is_neither_a_page_s_nor_a_folder_s_is_refused(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("report.pdf", "-"):
        with pytest.raises(UsageError, match=r"ends in \.html"):
            vltk.report(shapes.features, output=name)
    assert vltk.report(shapes.features, output="v1.2/").parts[-2:] == ("v1.2", "report.html")


def test_a_file_that_failed_is_named(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (folder / "good.jpg").write_bytes(picture())
    (folder / "bad.jpg").write_text("no picture")
    assert "bad.jpg: " in text_of(section(vltk.report(vltk.fetch(folder, workers=1)), "Failures"))


def test_labels_do_not_cover_each_other_near_the_right_edge():
    boxes = np.array([[0.35, 0.5, 0.5, 0.9], [0.66, 0.5, 0.7, 0.9], [0.62, 0.1, 0.7, 0.3]])
    arrays = {"boxes": boxes, "classes": np.full((3, 1), 0.9)}
    drawn = Overlay({"classes": ["person"]}, [arrays]).boxes(arrays)
    assert [box.label for box in drawn[::-1]] == ["person 90%", "", "person 90%"]


def test_among_many_groups_the_tiny_ones_give_way(model, tmp_path):
    scores = vltk.evaluate(model, **QUICK)
    groups = [
        {"value": f"g{at}" if at else None, "examples": 1 if at % 2 else 10, "scores": {"rsum": at}}
        | {"intervals": {}}
        for at in range(60)
    ]
    subject = Scores(Artifact.open(scores))
    subject._evaluation.report["by"] = {"kind": {"measure": "rsum", "groups": groups}}
    subject.page().write(tmp_path / "page.html")
    text = text_of(section(tmp_path / "page.html", "Groups"))
    assert "(missing) 10 0.00 g2 10" in text and "g38 10 38.00 \u2026 g50" in text and "of 60 groups" in text


def test_it_replaces_only_its_own_files(shapes, tmp_path):
    for name in ("mine.html", "mine.csv"):
        (tmp_path / name).write_text("mine")
    for options in ({"output": "mine.html"}, {"csv": "mine.csv"}, {"csv": "folder"}, {"output": "mine.csv"}):
        with pytest.raises(UsageError):
            vltk.report(shapes.features, **{name: tmp_path / path for name, path in options.items()})
    assert [path.read_text() for path in tmp_path.glob("mine.*")] == ["mine", "mine"]
    made = [
        vltk.report(shapes.features, output=tmp_path, csv=tmp_path / "new.csv").read_bytes() for _ in "12"
    ]
    assert made[0] == made[1] == (tmp_path / "report.html").read_bytes()


def shows_its_examples(model, task, tmp_path, **options):
    scores = vltk.evaluate(model, task=task, **options, **QUICK)
    page = vltk.report(scores, output=tmp_path / f"{task}.html", csv=tmp_path / f"{task}.csv")
    assert rows_in(tmp_path / f"{task}.csv"), task
    for title in ("Best", "Worst"):
        assert (found := cards(page, title)) and (task == "glue" or all(map(pictures, found))), task


@pytest.mark.slow
def test_the_image_tasks(shapes, tmp_path):
    tasks = "vqa gqa nlvr2 vcr choices referring grounding captioning dialogue relationships translation"
    tasks = [*tasks.split(), "classification", "glue", "foils", "multilingual-retrieval"]
    boxes = vltk.extract(
        shapes.dataset, boxes=True, backbone="timm/resnet18.a1_in1k", image_size=32, workers=1
    )
    model = vltk.finetune(task=tasks, arch="uniter", data=boxes, steps=2, settings={"width": 16}, **TINY)
    for task in tasks:
        shows_its_examples(model, task, tmp_path, limit=6)


@pytest.mark.slow
def test_the_video_tasks_and_a_video_s_attention(videos, tmp_path):
    tasks = ["video-qa", "moments", "corpus-moments", "steps", "segmentation", "sentiment", "retrieval"]
    settings = {"width": 16, "max_frames": 8, "matching_weight": 1}
    model = vltk.finetune(task=tasks, arch="hero", data=videos.features, steps=2, settings=settings, **TINY)
    for task in tasks:
        shows_its_examples(model, task, tmp_path, split="train", limit=3)
    assert " s " in text_of(
        cards(vltk.report(model, output=tmp_path / "hero.html"), "Where the words look")[0]
    )


@pytest.mark.slow
def test_navigation_and_painting(world, pixel_codes, tmp_path):
    options = {"steps": 1, "settings": {"width": 16}, **TINY}
    shows_its_examples(
        vltk.finetune(task="navigation", arch="prevalent", data=world, **options), "navigation", tmp_path
    )
    painter, judge = (
        vltk.pretrain(pixel_codes, arch="dall-e", **options),
        {"network": "timm/resnet18.a1_in1k"},
    )
    assert "This is the reverse" in text_of(vltk.report(painter, output=tmp_path / "painter.html"))
    shows_its_examples(painter, "generation", tmp_path, split="train", limit=10, settings=judge)
